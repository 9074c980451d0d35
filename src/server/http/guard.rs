//! Keeps out other web sites, names that merely resolve to this machine, and those without the password.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Extension,
    extract::{Request, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{AUTHORIZATION, CACHE_CONTROL, HOST, ORIGIN, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS},
        uri::Authority,
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use freshet_api::Error;
use subtle::ConstantTimeEq;

use super::{PROBES, Refusal, Shared, console};
use crate::server::door::Guest;

pub async fn check(
    State(service): Shared,
    Extension(guest): Extension<Arc<Guest>>,
    request: Request,
    next: Next,
) -> Response {
    guest.touch();
    let (headers, path) = (request.headers(), request.uri().path());
    let is_allowed =
        PROBES.contains(&path) || service.password.as_ref().is_none_or(|password| has_token(headers, password));
    let mut response = match check_origin(headers, guest.local.ip(), &service.hosts) {
        Err(error) => Refusal(StatusCode::FORBIDDEN, error).into_response(),
        Ok(()) if is_allowed => next.run(request).await,
        Ok(()) => {
            let error = Error::new("the password is missing or wrong")
                .hint("send `Authorization: Bearer` with the daemon's FRESHET_PASSWORD");
            // The console has no data in it, and asks for the password.
            let body =
                if path == "/" { console::page() } else { Refusal(StatusCode::UNAUTHORIZED, error).into_response() };
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], body).into_response()
        }
    };
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn has_token(headers: &HeaderMap, password: &str) -> bool {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("Bearer ".len()));
    given.is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case(b"Bearer ") && token.ct_eq(password.as_bytes()).into()
    })
}

fn check_origin(headers: &HeaderMap, local: IpAddr, names: &[String]) -> Result<(), Error> {
    let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    let host = text(HOST.as_str()).unwrap_or_default();
    let is_ours = |authority: Authority| {
        let name = authority.host().trim_matches(['[', ']']);
        let is_address = name.parse::<IpAddr>().is_ok_and(|own| own.is_loopback() || own == local.to_canonical());
        is_address || names.iter().map(String::as_str).chain(["localhost"]).any(|own| own.eq_ignore_ascii_case(name))
    };
    if host.contains('@') || !host.parse().is_ok_and(is_ours) {
        return Err(Error::new("the request's Host is not this daemon")
            .hint("use its address, or start it with --allow-host for that name"));
    }
    // The scheme may differ behind a proxy that ends TLS.
    let is_same = |origin: &str| origin.split_once("://").is_some_and(|(_, own)| own.eq_ignore_ascii_case(host));
    let is_embedded = matches!(text("sec-fetch-site"), Some("cross-site" | "same-site"))
        && text("sec-fetch-dest") != Some("document");
    if is_embedded || !text(ORIGIN.as_str()).is_none_or(is_same) {
        return Err(Error::new("the request comes from another web origin").hint("use the daemon's own console"));
    }
    Ok(())
}
