//! The dashboard and the metrics. The pages load nothing from other origins, and their JSON API is internal; programs use
//! gRPC or `--json`.

mod actions;
mod api;
mod draft;
mod error;
mod login;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, header};
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{get, post, put};
use login::Sessions;

use crate::cluster::Cluster;
use crate::drafts::{CHUNK_BYTES, Drafts};
use crate::tokens::TokenFiles;

const SECURITY_HEADERS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
];
const SCRIPTS: [(&str, &str); 13] = [
    ("/app.js", include_str!("assets/app.js")),
    ("/chart.js", include_str!("assets/chart.js")),
    ("/compare.js", include_str!("assets/compare.js")),
    ("/draft.js", include_str!("assets/draft.js")),
    ("/images.js", include_str!("assets/images.js")),
    ("/job.js", include_str!("assets/job.js")),
    ("/jobs.js", include_str!("assets/jobs.js")),
    ("/machines.js", include_str!("assets/machines.js")),
    ("/parts.js", include_str!("assets/parts.js")),
    ("/renting.js", include_str!("assets/renting.js")),
    ("/server.js", include_str!("assets/server.js")),
    ("/settings.js", include_str!("assets/settings.js")),
    ("/uploads.js", include_str!("assets/uploads.js")),
];

#[derive(Clone)]
struct WebState {
    cluster: Arc<Cluster>,
    tokens: TokenFiles,
    drafts: Arc<Drafts>,
    sessions: Arc<Sessions>,
    is_encrypted: bool,
}

pub fn router(tokens: TokenFiles, drafts: Arc<Drafts>, is_encrypted: bool) -> Router {
    let state =
        WebState { cluster: tokens.cluster.clone(), tokens, drafts, sessions: Arc::default(), is_encrypted };
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, format!("text/{kind}; charset=utf-8"))], text))
    };
    SCRIPTS
        .into_iter()
        .fold(Router::new(), |router, (path, text)| router.route(path, asset("javascript", text)))
        .route("/", asset("html", include_str!("assets/index.html")))
        .route("/api/overview", get(api::overview))
        .route("/api/schema", get(async || axum::Json(coord_job::schema())))
        .route("/api/jobs/{id}", get(api::job))
        .route("/api/jobs/{id}/settings", get(api::settings))
        .route("/api/jobs/{id}/files/{*path}", get(api::file))
        .route("/api/actions", post(actions::perform))
        .route("/api/tokens", get(api::tokens))
        .route("/api/draft", get(draft::view).patch(draft::edit))
        .route("/api/draft/activity", get(draft::activity).delete(draft::stop))
        .route("/api/draft/captions", post(draft::generate_captions))
        .route("/api/draft/start", post(draft::start))
        .route("/api/draft/rent", post(draft::start_renting))
        .route("/api/draft/offers", post(draft::offers))
        .route("/api/draft/thumbnails/{*path}", get(draft::thumbnail))
        .route("/api/draft/uploads/{version}/{size}/{offset}/{*path}", put(draft::upload))
        .route("/metrics", get(api::metrics))
        .layer(DefaultBodyLimit::max(CHUNK_BYTES))
        .route_layer(from_fn_with_state(state.clone(), login::require))
        // Only signing in and its stylesheet need no token.
        .route("/login", post(login::sign_in))
        .route("/login/{code}", get(login::follow_link))
        .route("/logout", post(login::sign_out))
        .route("/style.css", asset("css", include_str!("assets/style.css")))
        .layer(DefaultBodyLimit::max(16 << 10))
        .layer(from_fn(login::refuse_other_sites))
        .layer(map_response(add_security_headers))
        .with_state(state)
}

async fn add_security_headers(mut response: Response) -> Response {
    let headers = response.headers_mut();
    for (name, value) in SECURITY_HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response
}
