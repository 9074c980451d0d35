//! Whether a server is set up to be followed.

use freshet_api::{Result, source::Problem};

use crate::connection::Server;

/// Each variable with the value that it needs, and what goes wrong without.
const NEEDED: [(&str, &str, &str); 4] = [
    ("binlog_format", "ROW", "the log has statements in place of rows"),
    ("binlog_row_image", "FULL", "the log leaves columns out"),
    ("binlog_row_metadata", "FULL", "the log does not name its columns"),
    ("binlog_row_value_options", "", "the log leaves parts of JSON values out"),
];

pub async fn problems(server: &Server) -> Result<Vec<Problem>> {
    let names = NEEDED
        .map(|(name, ..)| name)
        .into_iter()
        .chain(["log_bin", "gtid_mode", "log_slave_updates", "gtid_slave_pos"])
        .collect::<Vec<_>>();
    let (variables, mut problems) = (server.variables(&names).await?, Vec::new());
    if variables.get("binlog_row_metadata").is_none() {
        let version = variables.get("version").unwrap_or_default();
        return Ok(vec![Problem::fatal(
            format!("version {version} is too old"),
            "upgrade to MySQL 8.0 or MariaDB 10.5",
        )]);
    }
    if variables.get("log_bin") != Some("ON") {
        problems.push(Problem::fatal("log_bin is OFF", "restart with --log-bin"));
    }
    for (name, needed, harm) in NEEDED {
        if let Some(value) = variables.get(name).filter(|value| *value != needed) {
            let fix = match variables.is_mariadb() {
                true => format!("SET GLOBAL {name} = '{needed}'; -- and the same in its configuration"),
                false => format!("SET PERSIST {name} = '{needed}';"),
            };
            problems.push(Problem::fatal(format!("{name} is {value}, so {harm}"), fix));
        }
    }
    if variables.get("gtid_mode").is_some_and(|mode| mode != "ON") {
        let what = "the server has no GTIDs, so a failover will take a new snapshot";
        problems.push(Problem::warning(what, "restart it with --gtid-mode=ON --enforce-gtid-consistency=ON"));
    }
    // MariaDB has it off by default, and shows by a position that it has replicated.
    if variables.get("log_slave_updates") == Some("OFF") && variables.get("gtid_slave_pos") != Some("") {
        let what = "the log lacks what the server replicates from another";
        problems.push(Problem::warning(what, "if it is a replica, restart it with --log-slave-updates"));
    }
    let grants = server.ask("SHOW GRANTS").await?.concat();
    let global: Vec<_> = grants.iter().filter_map(|grant| Some(grant.split_once(" ON *.* ")?.0)).collect();
    let has = |names: &[&str]| {
        global.iter().any(|grant| ["ALL PRIVILEGES"].iter().chain(names).any(|name| grant.contains(name)))
    };
    let lacking = [
        ("REPLICATION SLAVE", has(&["REPLICATION SLAVE", "REPLICATION REPLICA"])),
        ("REPLICATION CLIENT", has(&["REPLICATION CLIENT", "BINLOG MONITOR", "SUPER"])),
    ];
    let lacking = lacking
        .into_iter()
        .filter_map(|(name, is_granted)| (!is_granted).then_some(name))
        .collect::<Vec<_>>()
        .join(", ");
    if !lacking.is_empty() {
        let account = server.ask("SELECT CURRENT_USER()").await?.concat().concat().replace('\'', "''");
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        problems.push(Problem::fatal(
            format!("the account lacks {lacking}"),
            format!("GRANT {lacking} ON *.* TO '{user}'@'{host}';"),
        ));
    }
    Ok(problems)
}
