//! The dashboard and the metrics. The pages are read-only, and load nothing from other origins.

mod api;
mod login;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{get, post};
use login::Sessions;

use crate::cluster::Cluster;

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'";

#[derive(Clone)]
struct WebState {
    cluster: Arc<Cluster>,
    sessions: Arc<Sessions>,
    is_encrypted: bool,
}

pub fn router(cluster: Arc<Cluster>, is_encrypted: bool) -> Router {
    let state = WebState { cluster, sessions: Arc::default(), is_encrypted };
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))], text))
    };
    Router::new()
        .route("/", asset("html", include_str!("assets/index.html")))
        .route("/app.js", asset("javascript", include_str!("assets/app.js")))
        .route("/job.js", asset("javascript", include_str!("assets/job.js")))
        .route("/parts.js", asset("javascript", include_str!("assets/parts.js")))
        .route("/api/overview", get(api::overview))
        .route("/api/jobs/{id}", get(api::job))
        .route("/api/jobs/{id}/files/{*path}", get(api::file))
        .route("/metrics", get(api::metrics))
        .route_layer(from_fn_with_state(state.clone(), login::require))
        // Only the sign-in form and its stylesheet are served without a token.
        .route("/login", post(login::sign_in))
        .route("/logout", post(login::sign_out))
        .route("/style.css", asset("css", include_str!("assets/style.css")))
        .layer(DefaultBodyLimit::max(16 << 10))
        .layer(map_response(add_security_headers))
        .with_state(state)
}

async fn add_security_headers(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(CONTENT_SECURITY_POLICY));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response
}
