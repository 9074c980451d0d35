//! The HTTP port: probes, metrics, the API and the console.

mod console;
mod guard;
mod metrics;
mod monitor;
mod sql;

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use freshet_api::Error;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::net::TcpStream;

use super::{
    door::{Door, Guest, HANDSHAKE, Stream},
    service::Service,
};

const PROBES: [&str; 2] = ["/healthz", "/readyz"];

type Shared = State<Arc<Service>>;

struct Refusal(StatusCode, Error);

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(
            if error.is_transient() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::INTERNAL_SERVER_ERROR },
            error,
        )
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, json(serde_json::json!({"error": self.1.to_string()}))).into_response()
    }
}

fn json(body: impl ToString) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

async fn readiness(State(service): Shared) -> (StatusCode, &'static str) {
    if service.is_ready() { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "not ready\n") }
}

fn routes(service: &Arc<Service>) -> Router {
    let refusal =
        |status, message| Refusal(status, Error::new(message).hint("/api/v1/openapi.json lists what there is"));
    Router::new()
        .route("/", get(async || console::page()))
        .route(PROBES[0], get(async || "ok\n"))
        .route(PROBES[1], get(readiness))
        .route("/metrics", get(metrics::scrape))
        .route("/api/v1/sql", post(sql::execute))
        .route("/api/v1/pipelines", get(monitor::pipelines))
        .route("/api/v1/dynamic-tables", get(monitor::dynamic_tables))
        .route("/api/v1/files", get(monitor::files))
        .route("/api/v1/openapi.json", get(async || json(include_str!("openapi.json"))))
        .fallback(async move || refusal(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async move || {
            refusal(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method")
        })
        .layer(axum::middleware::from_fn_with_state(Arc::clone(service), guard::check))
        .with_state(Arc::clone(service))
}

pub(super) async fn serve(door: Door, service: Arc<Service>) {
    let routes = routes(&service);
    door.admit(&service, |stream, guest| visit(stream, guest, Arc::clone(&service), routes.clone())).await;
}

async fn visit(stream: TcpStream, guest: Arc<Guest>, service: Arc<Service>, routes: Router) {
    let stream: Box<dyn Stream> = match &service.tls {
        Some(tls) => match tokio::time::timeout(HANDSHAKE, tls.accept(stream)).await {
            Ok(Ok(stream)) => stream,
            _ => return,
        },
        None => Box::new(stream),
    };
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE).max_buf_size(64 << 10);
    let routes = TowerToHyperService::new(routes.layer(Extension(guest)));
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), routes));
    if service.closing.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
