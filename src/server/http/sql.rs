//! `POST /api/v1/sql`. Each request is a session of its own.

use std::sync::Arc;

use axum::{Extension, body::Body, extract::State, http::StatusCode, response::Response};
use freshet_api::{Error, Result, options::units::show_size, types::render::Renderer};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{Refusal, Shared, json};
use crate::{
    Rows, Script,
    server::{
        door::Guest,
        notices::Notices,
        parameters::{self, Parameter, ParameterType},
        service::{LARGEST_MESSAGE, Service},
    },
};

/// An answer is held whole, since its status depends on its last row.
const LARGEST_ANSWER: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    sql: String,
    #[serde(default)]
    parameters: Vec<Box<RawValue>>,
    max_rows: Option<usize>,
}

async fn read(body: Body) -> Result<Request, Refusal> {
    let bad = |cause: &dyn std::fmt::Display| {
        Refusal(
            StatusCode::BAD_REQUEST,
            Error::new(format!("cannot read the request: {cause}")).hint(r#"send JSON, as in {"sql": "SELECT 1"}"#),
        )
    };
    let (mut parts, mut bytes, mut size) = (body.into_data_stream(), Vec::new(), 0);
    // A client that is cut off while it sends would not see the answer, so a body is read on for a while.
    while size < 8 * LARGEST_MESSAGE
        && let Some(part) = parts.next().await
    {
        let part = part.map_err(|cause| bad(&cause))?;
        size += part.len();
        if size <= LARGEST_MESSAGE {
            bytes.extend_from_slice(&part);
        }
    }
    if size > LARGEST_MESSAGE {
        let error = Error::new(format!("a request may have {} at most", show_size(LARGEST_MESSAGE)));
        return Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, error.hint("send fewer statements at a time")));
    }
    // The cause could quote the statement, and with it a password.
    serde_json::from_slice(&bytes).map_err(|cause| match cause.to_string() {
        text if text.contains('"') => {
            bad(&format_args!("the value at line {}, column {} has the wrong type", cause.line(), cause.column()))
        }
        text => bad(&text),
    })
}

fn parameter(json: &RawValue) -> Result<Parameter> {
    let text = Some(json.get().to_owned());
    Ok(match serde_json::from_str(json.get()) {
        Ok(Value::Null) => Parameter(ParameterType::Text, None),
        Ok(Value::String(text)) => Parameter(ParameterType::Text, Some(text)),
        Ok(Value::Bool(_)) => Parameter(ParameterType::Named("BOOLEAN"), text),
        Ok(Value::Number(number)) if number.is_i64() => Parameter(ParameterType::Named("BIGINT"), text),
        Ok(Value::Number(_)) if !json.get().contains(['.', 'e', 'E']) => Parameter(ParameterType::Decimal, text),
        Ok(Value::Number(_)) => Parameter(ParameterType::Named("DOUBLE"), text),
        _ => return Err(Error::new("a parameter must be a string, a number, a boolean or null")),
    })
}

pub async fn execute(
    State(service): Shared,
    Extension(guest): Extension<Arc<Guest>>,
    body: Body,
) -> Result<Response, Refusal> {
    let request = read(body).await?;
    let unavailable = |error| Refusal(StatusCode::SERVICE_UNAVAILABLE, error);
    let _seat = service.http_seats.try_acquire().map_err(|_| unavailable(service.too_many("requests")))?;
    let (_busy, answer) = (guest.busy(), service.closed.run_until_cancelled(answer(&service, request)));
    match answer.await.ok_or_else(|| unavailable(Error::new("Freshet is stopping")))? {
        Ok(body) => Ok(json(body)),
        Err(error) if error.is_transient() => Err(unavailable(error)),
        Err(error) => Err(Refusal(StatusCode::BAD_REQUEST, error)),
    }
}

async fn answer(service: &Service, Request { sql, parameters, max_rows }: Request) -> Result<String> {
    let parameters = parameters.iter().map(|own| parameter(own)).collect::<Result<Vec<_>>>()?;
    let script =
        Script::new("<query>", &if parameters.is_empty() { sql } else { parameters::bind(&sql, &parameters)? });
    let (mut session, notices, mut rows, mut at) = (service.client_session(), Notices::default(), None, 0);
    loop {
        let next = notices.within(|| session.parse(&script, at))?;
        let Some((span, statement)) = next else { break };
        // A query may still fail, and then the script stops.
        while service.fetch(&mut rows, &notices).await?.is_some() {}
        rows = service.run(&mut session, &script, (span, statement), &notices).await?.rows;
        at = span.end;
    }
    let columns = Value::from(rows.as_ref().map(Rows::columns).unwrap_or_default());
    let (mut body, mut count, mut is_truncated) = (format!(r#"{{"columns":{columns},"rows":["#), 0, false);
    while !is_truncated && let Some(batch) = service.fetch(&mut rows, &notices).await? {
        let taken = batch.num_rows().min(max_rows.unwrap_or(usize::MAX) - count);
        append_rows(&batch.slice(0, taken), &mut body)?;
        (count, is_truncated) = (count + taken, taken < batch.num_rows());
    }
    body.truncate(body.trim_end_matches(',').len());
    body += if is_truncated { r#"],"truncated":true"# } else { "]" };
    let warnings: Vec<_> =
        notices.take().into_iter().filter(|notice| notice.is_warning).map(|notice| notice.text).collect();
    if !warnings.is_empty() {
        body += &format!(r#","warnings":{}"#, Value::from(warnings));
    }
    Ok(body + "}")
}

/// Each with a comma after it.
fn append_rows(rows: &arrow::array::RecordBatch, body: &mut String) -> Result<()> {
    let renderers = rows.columns().iter().map(|column| Renderer::new(column)).collect::<Result<Vec<_>, _>>()?;
    for row in 0..rows.num_rows() {
        body.push('[');
        for (index, renderer) in renderers.iter().enumerate() {
            body.extend((index > 0).then_some(','));
            renderer.json(row, body)?;
        }
        body.push_str("],");
        if body.len() > LARGEST_ANSWER {
            return Err(Error::new(format!("the result has more than {}", show_size(LARGEST_ANSWER)))
                .hint("give a LIMIT or max_rows, or use the Postgres protocol, which streams"));
        }
    }
    Ok(())
}
