//! Positions in the binary log: by GTID where the server has them, which outlast a failover, and otherwise by file.

use std::{collections::BTreeMap, fmt, sync::Arc};

use freshet_api::{
    Error, Result,
    source::{Lag, TableName},
};
use freshet_database::{LogPosition, RESNAPSHOT};
use serde::{Deserialize, Serialize};

use crate::connection::Server;

/// For each server's id, with its tag if it has one, the first and last number of each run of its transactions.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct GtidSet(BTreeMap<Arc<str>, Vec<[u64; 2]>>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Gtids(GtidSet),
    /// MariaDB's: for each domain, the server and the number of its last transaction.
    Domains(BTreeMap<u32, [u64; 2]>),
    File {
        server: Arc<str>,
        name: Arc<str>,
        offset: u64,
    },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub place: Place,
    /// The XA transactions that are prepared here, each with the tables that it changes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prepared: BTreeMap<String, Vec<TableName>>,
}

fn unreadable(text: &str) -> Error {
    Error::new(format!("the server gives a position that cannot be read: `{text}`"))
}

impl GtidSet {
    /// Also reads those that are in progress, each of which has its thread after a `#`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut set = Self::default();
        for one in text.split(',').map(str::trim).filter(|one| !one.is_empty()) {
            let (server, parts) = one.split_once(':').ok_or_else(|| unreadable(one))?;
            let mut source = server.to_lowercase();
            for part in parts.split(':').filter_map(|part| part.split('#').next()) {
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                match (first.parse(), last.parse()) {
                    (Ok(first), Ok(last)) => set.add(&source, [first, last]),
                    _ => source = format!("{server}:{part}").to_lowercase(),
                }
            }
        }
        Ok(set)
    }

    pub fn add(&mut self, source: &str, run: [u64; 2]) {
        let Some(runs) = self.0.get_mut(source) else { return drop(self.0.insert(source.into(), vec![run])) };
        runs.insert(runs.partition_point(|other| other[0] < run[0]), run);
        runs.dedup_by(|next, kept| {
            let joins = next[0] <= kept[1].saturating_add(1);
            kept[1] = if joins { kept[1].max(next[1]) } else { kept[1] };
            joins
        });
    }

    fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|(source, runs)| {
            let own = self.0.get(source).map_or(&[][..], Vec::as_slice);
            runs.iter().all(|run| own.iter().any(|own| own[0] <= run[0] && run[1] <= own[1]))
        })
    }

    fn count(&self) -> u64 {
        self.0.values().flatten().map(|[first, last]| last - first + 1).sum()
    }

    /// As MySQL writes each.
    pub fn sources(&self) -> impl Iterator<Item = String> {
        let run =
            |[first, last]: &[u64; 2]| if first == last { format!(":{first}") } else { format!(":{first}-{last}") };
        self.0.iter().map(move |(source, runs)| format!("{source}{}", runs.iter().map(run).collect::<String>()))
    }
}

impl Place {
    pub fn of_domains(text: &str) -> Result<Self> {
        let domain = |one: &str| match one.trim().split('-').map(str::parse).collect::<Result<Vec<u64>, _>>().as_deref()
        {
            Ok(&[domain, server, number]) => Ok((domain as u32, [server, number])),
            _ => Err(unreadable(one)),
        };
        text.split(',').filter(|one| !one.is_empty()).map(domain).collect::<Result<_>>().map(Self::Domains)
    }
}

impl From<Place> for Position {
    fn from(place: Place) -> Self {
        Self { place, prepared: BTreeMap::new() }
    }
}

fn file_number(name: &str) -> u64 {
    name.rsplit('.').next().and_then(|number| number.parse().ok()).unwrap_or_default()
}

impl LogPosition for Position {
    fn covers(&self, other: &Self) -> bool {
        match (&self.place, &other.place) {
            (Place::Gtids(own), Place::Gtids(other)) => own.covers(other),
            (Place::Domains(own), Place::Domains(other)) => {
                other.iter().all(|(domain, [_, last])| own.get(domain).is_some_and(|[_, own]| own >= last))
            }
            (Place::File { name, offset, .. }, Place::File { name: other, offset: at, .. }) => {
                (file_number(name), offset) >= (file_number(other), at)
            }
            _ => false,
        }
    }

    fn is_linear(&self) -> bool {
        matches!(self.place, Place::File { .. })
    }

    fn lag_behind(&self, head: &Self) -> Lag {
        let count = |place: &Place| match place {
            Place::Gtids(set) => set.count(),
            Place::Domains(domains) => domains.values().map(|[_, number]| number).sum(),
            // The sizes of the files between are not known, and the usual one is 1 GiB.
            Place::File { name, offset, .. } => (file_number(name) << 30) + offset,
        };
        let behind = count(&head.place).saturating_sub(count(&self.place));
        if self.is_linear() { Lag::Bytes(behind) } else { Lag::Records(behind) }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = match &self.place {
            Place::Gtids(set) => set.sources().collect(),
            Place::Domains(all) => {
                all.iter().map(|(domain, [server, last])| format!("{domain}-{server}-{last}")).collect()
            }
            Place::File { name, offset, .. } => vec![format!("{name}:{offset}")],
        };
        out.write_str(&parts.join(","))
    }
}

async fn value(server: &Server, sql: &str) -> Result<String> {
    Ok(server.ask(sql).await?.concat().join(","))
}

pub async fn head(server: &Server) -> Result<Position> {
    let variables = server.variables(&["gtid_mode", "server_uuid"]).await?;
    if variables.is_mariadb() {
        return Place::of_domains(&value(server, "SELECT @@GLOBAL.gtid_binlog_pos").await?).map(Position::from);
    } else if variables.get("gtid_mode") == Some("ON") {
        return Ok(Place::Gtids(GtidSet::parse(&value(server, "SELECT @@GLOBAL.gtid_executed").await?)?).into());
    }
    let is_old =
        variables.get("version").is_some_and(|version| version.starts_with("8.0") || version.starts_with("8.1."));
    match &server.ask(if is_old { "SHOW MASTER STATUS" } else { "SHOW BINARY LOG STATUS" }).await?.concat()[..] {
        [name, offset, ..] => {
            let (server, offset) =
                (variables.get("server_uuid").unwrap_or_default(), offset.parse().map_err(|_| unreadable(offset))?);
            Ok(Place::File { server: server.into(), name: name.as_str().into(), offset }.into())
        }
        _ => Err(Error::new("the server writes no binary log").hint("start it with --log-bin")),
    }
}

/// Also has the transactions that are being committed, which a snapshot may see before the server counts them.
pub async fn frontier(server: &Server) -> Result<Position> {
    let mut head = head(server).await?;
    if let Place::Gtids(set) = &mut head.place {
        *set = GtidSet::parse(&value(server, "SELECT @@GLOBAL.gtid_owned, @@GLOBAL.gtid_executed").await?)?;
    }
    Ok(head)
}

pub async fn check(server: &Server, position: &Position) -> Result<()> {
    let (head, address) = (frontier(server).await?, server.settings.address());
    let files =
        || async { Ok::<_, Error>(server.ask("SHOW BINARY LOGS").await?.into_iter().map(|row| row[0].clone())) };
    let first: Position = match (&position.place, &head.place) {
        (Place::File { server: own, .. }, Place::File { server: other, .. }) if own != other => {
            let message =
                format!("MySQL at `{address}` is another server than the one whose log was read, and has no GTIDs");
            return Err(Error::new(message).hint(RESNAPSHOT));
        }
        _ if !head.covers(position) => {
            let message = format!("the log of MySQL at `{address}` ends at `{head}`, and has no `{position}`");
            return Err(
                Error::new(message).hint(format!("if it is a replica, let it catch up; otherwise {RESNAPSHOT}"))
            );
        }
        (Place::Gtids(_), _) => {
            Place::Gtids(GtidSet::parse(&value(server, "SELECT @@GLOBAL.gtid_purged").await?)?).into()
        }
        (Place::Domains(_), _) => {
            let first = crate::connection::text_literal(&files().await?.next().unwrap_or_default());
            Place::of_domains(&value(server, &format!("SELECT BINLOG_GTID_POS({first}, 4)")).await?)?.into()
        }
        (Place::File { server, .. }, _) => Place::File {
            server: Arc::clone(server),
            name: files().await?.next().unwrap_or_default().into(),
            offset: 0,
        }
        .into(),
    };
    if position.covers(&first) {
        return Ok(());
    }
    Err(Error::new(format!(
        "MySQL at `{address}` has purged its binary log from `{position}` to `{first}`, which was not read yet"
    ))
    .hint(RESNAPSHOT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sets_join_their_runs_and_keep_tags_apart() {
        let set = GtidSet::parse("A:7#41:5#40,\nA:1-4:tag:2, b:3").unwrap();
        assert_eq!(set.sources().collect::<Vec<_>>(), ["a:1-5:7", "a:tag:2", "b:3"]);
        assert!(set.covers(&GtidSet::parse("a:2-5").unwrap()) && !set.covers(&GtidSet::parse("a:5-7").unwrap()));
    }
}
