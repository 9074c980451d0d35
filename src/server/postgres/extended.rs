//! The extended protocol: prepared statements, their parameters, and portals that give their rows a few at a time.

use std::collections::HashMap;

use arrow::datatypes::Fields;
use bytes::Bytes;
use freshet_api::Error;
use pgwire::{
    api::Type,
    messages::{
        PgWireBackendMessage as Reply, PgWireFrontendMessage as Request,
        data::{NoData, ParameterDescription},
        extendedquery::{
            Bind, BindComplete, CloseComplete, Parse, ParseComplete, PortalSuspended, TARGET_TYPE_BYTE_STATEMENT,
        },
        response::EmptyQueryResponse,
    },
};

use super::{
    answer::Answer,
    arguments,
    chores::Chore,
    commands::Command,
    connection::Connection,
    failure::{Failure, Fallible, NO_PORTAL, NO_STATEMENT, OVER_LIMIT, PROTOCOL, RETYPED, UNSUPPORTED},
    values::{Form, postgres_type},
};
use crate::{
    Script,
    server::{
        parameters::{self, Parameter, ParameterType, Role},
        service::LARGEST_MESSAGE,
    },
    sql::tokens,
};

const MOST_STATEMENTS: usize = 1000;
const MOST_PORTALS: usize = 32;

#[derive(Default)]
pub struct Extended {
    statements: HashMap<String, Prepared>,
    portals: HashMap<String, Portal>,
}

struct Prepared {
    text: String,
    /// `UNKNOWN` where the client has left it open.
    types: Vec<Type>,
    /// The types of its columns as the client was last told them, which it goes on decoding by.
    told: Option<Vec<Type>>,
}

struct Portal {
    statement: String,
    text: String,
    formats: Vec<i16>,
    answer: Option<Answer>,
}

impl Extended {
    pub fn close_portals(&mut self) {
        self.portals.clear();
    }

    /// `None` is all statements.
    pub fn forget(&mut self, statement: Option<&str>) {
        self.statements.retain(|name, _| statement.is_some_and(|own| own != name));
    }

    fn statement(&mut self, name: &str) -> Fallible<&mut Prepared> {
        let missing =
            || Failure::new(NO_STATEMENT, Error::new(format!("the prepared statement `{name}` does not exist")));
        self.statements.get_mut(name).ok_or_else(missing)
    }

    fn take_portal(&mut self, name: &str) -> Fallible<Portal> {
        self.portals
            .remove(name)
            .ok_or_else(|| Failure::new(NO_PORTAL, Error::new(format!("the portal `{name}` does not exist"))))
    }

    fn make_room(&self, is_full: bool, size: usize) -> Fallible {
        let statements = self.statements.iter().map(|(name, own)| name.len() + own.text.len() + 16 * own.types.len());
        let held: usize = statements.chain(self.portals.iter().map(|(name, own)| name.len() + own.text.len())).sum();
        if !is_full && held + size <= 2 * LARGEST_MESSAGE {
            return Ok(());
        }
        Err(Failure::new(
            OVER_LIMIT,
            Error::new("the connection holds too many prepared statements or portals").hint("close some"),
        ))
    }

    fn parse(&mut self, Parse { name, query, type_oids, .. }: Parse) -> Fallible {
        let name = name.unwrap_or_default();
        self.statements.remove(&name);
        self.make_room(self.statements.len() >= MOST_STATEMENTS, name.len() + query.len())?;
        let count =
            parameters::slots(&query).iter().map(|slot| slot.number).max().unwrap_or_default().max(type_oids.len());
        let types =
            (0..count).map(|index| type_oids.get(index).copied().and_then(Type::from_oid).unwrap_or(Type::UNKNOWN));
        self.statements.insert(name, Prepared { text: query, types: types.collect(), told: None });
        Ok(())
    }

    fn bind(&mut self, request: Bind, types: &[Type]) -> Fallible {
        let Bind {
            portal_name, statement_name, parameter_format_codes, parameters, result_column_format_codes, ..
        } = request;
        let (name, statement) = (portal_name.unwrap_or_default(), statement_name.unwrap_or_default());
        let Prepared { text, .. } = self.statement(&statement)?;
        if parameters.len() != types.len() {
            let message = format!("the statement has {} parameters, and {} are bound", types.len(), parameters.len());
            return Err(Failure::new(PROTOCOL, Error::new(message)));
        }
        let decode = |index: usize| {
            arguments::decode(
                &types[index],
                parameters[index].as_deref(),
                form(&parameter_format_codes, index) == Form::Binary,
            )
        };
        let text = parameters::bind(text, &(0..types.len()).map(decode).collect::<Fallible<Vec<_>>>()?)?;
        self.portals.remove(&name);
        self.make_room(self.portals.len() >= MOST_PORTALS, name.len() + text.len())?;
        self.portals.insert(name, Portal { statement, text, formats: result_column_format_codes, answer: None });
        Ok(())
    }

    fn tell(&mut self, statement: &str, columns: &Fields) {
        self.statements.get_mut(statement).into_iter().for_each(|own| own.told = Some(types_of(columns)));
    }
}

/// One format stands for all.
fn form(formats: &[i16], index: usize) -> Form {
    if formats.get(if formats.len() == 1 { 0 } else { index }) == Some(&1) { Form::Binary } else { Form::Text }
}

fn types_of(columns: &Fields) -> Vec<Type> {
    columns.iter().map(|column| postgres_type(column.data_type()).0).collect()
}

impl Connection<'_> {
    pub(super) async fn take_extended(&mut self, request: Request) -> Fallible {
        let reply = match request {
            Request::Parse(request) => {
                self.extended.parse(request).map(|()| Reply::ParseComplete(ParseComplete::new()))?
            }
            Request::Bind(request) => self.bind(request).await.map(|()| Reply::BindComplete(BindComplete::new()))?,
            Request::Describe(request) if request.target_type == TARGET_TYPE_BYTE_STATEMENT => {
                return self.describe_statement(&request.name.unwrap_or_default()).await;
            }
            Request::Describe(request) => return self.describe_portal(request.name.unwrap_or_default()).await,
            Request::Execute(request) => return self.execute(request.name.unwrap_or_default(), request.max_rows).await,
            Request::Close(request) => {
                match (request.target_type, request.name.unwrap_or_default()) {
                    (TARGET_TYPE_BYTE_STATEMENT, name) => self.extended.forget(Some(&name)),
                    (_, name) => drop(self.extended.portals.remove(&name)),
                }
                Reply::CloseComplete(CloseComplete::new())
            }
            _ => return Err(Failure::malformed("a message is out of place")),
        };
        self.line.wire.queue(reply)
    }

    fn only_command(&self, script: &Script) -> Fallible<Option<Command>> {
        let Some((end, command)) = self.command(script, 0)? else { return Ok(None) };
        if tokens(script.text(), end).any(|token| !token.is(";")) {
            return Err(Failure::new(
                "42601",
                Error::new("a prepared statement cannot hold several statements").hint("send each by itself"),
            ));
        }
        Ok(Some(command))
    }

    /// The columns of a statement, without changing anything. One that has been planned for that comes with its answer.
    async fn columns_of(&mut self, text: &str) -> Fallible<(Option<Fields>, Option<Answer>)> {
        if !self.open_set.is_empty() || self.is_part_of_set(text) {
            return Ok((None, None));
        }
        let script = self.script(text);
        let command = match self.only_command(&script)? {
            Some(Command::Own(_, own)) if !own.only_returns_rows() || own.fixed_columns()?.is_some() => {
                return Ok((own.fixed_columns()?, None));
            }
            Some(command @ (Command::Own(..) | Command::Catalog(_) | Command::Chore(Chore::Show(_)))) => command,
            _ => return Ok((None, None)),
        };
        let answer = self.perform(&script, command).await?;
        Ok((answer.columns.clone(), Some(answer)))
    }

    async fn infer_types(&mut self, text: &str, types: &mut [Type]) -> Fallible {
        if types.contains(&Type::UNKNOWN) {
            let inferring = arguments::infer_types(self.session.clone(), self.script(text), types.to_vec());
            types.clone_from_slice(&self.line.attend(self.line.service.compute(inferring)).await?);
        }
        Ok(())
    }

    async fn bind(&mut self, request: Bind) -> Fallible {
        let prepared = self.extended.statement(request.statement_name.as_deref().unwrap_or_default())?;
        let mut types = prepared.types.clone();
        let is_unsure = |(own, value): (&Type, &Option<Bytes>)| {
            *own == Type::UNKNOWN && value.as_deref().is_some_and(arguments::has_offset)
        };
        let unsure: Vec<_> = types.iter().zip(&request.parameters).map(is_unsure).collect();
        if unsure.contains(&true) {
            let (text, mut inferred) = (prepared.text.clone(), types.clone());
            self.start_clock();
            self.infer_types(&text, &mut inferred).await?;
            types
                .iter_mut()
                .zip(inferred)
                .zip(unsure)
                .filter(|(_, is_unsure)| *is_unsure)
                .for_each(|((own, found), _)| *own = found);
        }
        self.extended.bind(request, &types)
    }

    async fn describe_statement(&mut self, name: &str) -> Fallible {
        let prepared = self.extended.statement(name)?;
        let (text, mut types) = (prepared.text.clone(), prepared.types.clone());
        self.start_clock();
        self.infer_types(&text, &mut types).await?;
        let stand_in = |own: &Type| match arguments::parameter_type(own)? {
            ParameterType::Text => Ok(Parameter(ParameterType::Named("STRING"), None)),
            other => Ok(Parameter(other, None)),
        };
        let mut stand_ins = types.iter().map(stand_in).collect::<Fallible<Vec<_>>>()?;
        for slot in parameters::slots(&text).iter().filter(|slot| matches!(slot.role, Role::Value | Role::Setting)) {
            stand_ins[slot.number - 1] = Parameter(ParameterType::Text, Some("1".into()));
        }
        let (columns, _) = self.columns_of(&parameters::bind(&text, &stand_ins)?).await?;
        self.line
            .wire
            .queue(Reply::ParameterDescription(ParameterDescription::new(types.iter().map(Type::oid).collect())))?;
        self.extended.statement(name)?.types = types;
        self.tell_columns(name, columns, &[])
    }

    async fn describe_portal(&mut self, name: String) -> Fallible {
        let mut portal = self.extended.take_portal(&name)?;
        self.start_clock();
        let mut columns = portal.answer.as_ref().and_then(|answer| answer.columns.clone());
        if portal.answer.is_none() {
            (columns, portal.answer) = self.columns_of(&portal.text).await?;
        }
        self.tell_columns(&portal.statement, columns, &portal.formats)?;
        self.extended.portals.insert(name, portal);
        Ok(())
    }

    fn tell_columns(&mut self, statement: &str, columns: Option<Fields>, formats: &[i16]) -> Fallible {
        let Some(columns) = columns else { return self.line.wire.queue(Reply::NoData(NoData::new())) };
        self.extended.tell(statement, &columns);
        self.describe(&columns, &|index| form(formats, index))
    }

    async fn execute(&mut self, name: String, max_rows: i32) -> Fallible {
        let mut portal = self.extended.take_portal(&name)?;
        self.start_clock();
        let mut answer = match portal.answer.take() {
            Some(answer) => answer,
            None => {
                let Some(script) = self.gather(&portal.text)? else { return self.complete("BEGIN") };
                let Some(command) = self.only_command(&script)? else {
                    return self.line.wire.queue(Reply::EmptyQueryResponse(EmptyQueryResponse::new()));
                };
                let answer = self.perform(&script, command).await?;
                let told = self.extended.statements.get(&portal.statement).and_then(|own| own.told.as_ref());
                if told.zip(answer.columns.as_ref()).is_some_and(|(told, columns)| *told != types_of(columns)) {
                    return Err(Failure::new(UNSUPPORTED, Error::new(RETYPED).hint("prepare it again")));
                }
                answer
            }
        };
        let limit = usize::try_from(max_rows).ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        if !self.send(&mut answer, &|index| form(&portal.formats, index), limit).await? {
            self.line.wire.queue(Reply::PortalSuspended(PortalSuspended::new()))?;
        }
        self.extended.portals.insert(name, Portal { answer: Some(answer), ..portal });
        Ok(())
    }
}
