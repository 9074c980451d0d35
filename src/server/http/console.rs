//! The web console: one page with its style and scripts inside, so that it loads before the password is known.

use axum::{
    http::header::CONTENT_SECURITY_POLICY,
    response::{Html, IntoResponse, Response},
};

const PAGE: &str = include_str!("console/index.html");
const STYLE: &str = include_str!("console/style.css");
const SCRIPT: &str = concat!(
    include_str!("console/dom.js"),
    include_str!("console/api.js"),
    include_str!("console/chart.js"),
    include_str!("console/lineage.js"),
    include_str!("console/pipelines.js"),
    include_str!("console/dynamic-tables.js"),
    include_str!("console/editor.js"),
    include_str!("console/main.js"),
);

pub fn page() -> Response {
    let nonce = uuid::Uuid::new_v4().simple();
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
    );
    let page = PAGE.replacen("<!-- style -->", &format!(r#"<style nonce="{nonce}">{STYLE}</style>"#), 1).replacen(
        "<!-- script -->",
        &format!(r#"<script type="module" nonce="{nonce}">{SCRIPT}</script>"#),
        1,
    );
    ([(CONTENT_SECURITY_POLICY, policy)], Html(page)).into_response()
}
