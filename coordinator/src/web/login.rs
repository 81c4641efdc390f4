//! Signing in. A browser exchanges a token for a session cookie, which is valid only for the dashboard.

use std::collections::VecDeque;
use std::sync::Mutex;

use axum::Form;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use coord_blobs::Digest;
use coord_proto::Token;

use super::WebState;
use crate::access::{Caller, Role, new_secret};
use crate::lock;

const COOKIE: &str = "coord_session";
/// A page of another origin cannot add a header to a request unless the server allows it, which this one never does.
const OWN_PAGE_HEADER: &str = "x-coord-page";
const MAX_SESSIONS: usize = 1024;

/// Each cookie's hash and its caller, the newest first.
#[derive(Default)]
pub(super) struct Sessions(Mutex<VecDeque<(Digest, Caller)>>);

fn session(headers: &HeaderMap) -> Option<Digest> {
    let cookies = headers
        .get_all(header::COOKIE)
        .into_iter()
        .filter_map(|line| line.to_str().ok())
        .flat_map(|line| line.split(';'));
    cookies.filter_map(|cookie| cookie.trim().strip_prefix(COOKIE)?.strip_prefix('=')).next().map(Digest::of)
}

fn refusal(status: StatusCode, problem: &'static str) -> Response {
    (status, Html(include_str!("assets/login.html").replace("{problem}", problem))).into_response()
}

impl WebState {
    /// Accepts a whole token, or only its secret.
    fn caller(&self, text: &str) -> Option<Caller> {
        self.cluster.secrets.caller(&text.parse().map_or(text.trim().to_owned(), |token: Token| token.secret))
    }
}

/// The response that refuses a caller, or `None` if they may enter.
fn refusal_for(caller: Option<&Caller>, if_unknown: &'static str) -> Option<Response> {
    match caller.filter(|caller| !caller.revoked.is_cancelled()) {
        None => Some(refusal(StatusCode::UNAUTHORIZED, if_unknown)),
        Some(caller) if !matches!(caller.role, Role::Admin | Role::User) => {
            Some(refusal(StatusCode::FORBIDDEN, "That is an agent's token. Use a user's or the admin's."))
        }
        Some(_) => None,
    }
}

fn forged() -> Response {
    (StatusCode::FORBIDDEN, "That request did not come from the dashboard's own page.").into_response()
}

/// The forms for signing in and out cannot add a header, so this relies on the browser's word.
pub(super) async fn refuse_other_sites(request: Request, next: Next) -> Response {
    let site = request.headers().get("sec-fetch-site");
    if !request.method().is_safe() && site.is_some_and(|site| site != "same-origin" && site != "none") {
        return forged();
    }
    next.run(request).await
}

pub(super) async fn require(State(state): State<WebState>, mut request: Request, next: Next) -> Response {
    let bearer = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let by_cookie =
        |hash| lock(&state.sessions.0).iter().find(|(own, _)| *own == hash).map(|(_, caller)| caller.clone());
    // A browser sends the cookie with a request from another port of this host, too.
    if bearer.is_none() && !request.method().is_safe() && !request.headers().contains_key(OWN_PAGE_HEADER) {
        return forged();
    }
    // As with gRPC's blobs, the store's size limits uploads.
    let is_upload = request.uri().path().starts_with("/api/draft/uploads/");
    let caller = bearer.map_or_else(|| by_cookie(session(request.headers())?), |text| state.caller(text));
    match (refusal_for(caller.as_ref(), ""), caller) {
        (None, Some(caller)) if is_upload || caller.is_within_rate() => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        (refusal, _) => refusal.unwrap_or_else(|| {
            (StatusCode::TOO_MANY_REQUESTS, "This token has made too many calls; wait a few seconds.")
                .into_response()
        }),
    }
}

pub(super) async fn sign_in(
    State(state): State<WebState>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Response {
    let caller = fields.first().and_then(|(_, token)| state.caller(token));
    start_session(&state, caller, "The coordinator does not know that token.", "./")
}

pub(super) async fn follow_link(State(state): State<WebState>, Path(code): Path<String>) -> Response {
    match state.cluster.sign_in_codes.redeem(&code) {
        // The browser may be signed in from the link's first use.
        None => Redirect::to("../").into_response(),
        caller => start_session(&state, caller, "That link's token has been revoked.", "../"),
    }
}

fn start_session(state: &WebState, caller: Option<Caller>, if_unknown: &'static str, home: &str) -> Response {
    if let Some(refusal) = refusal_for(caller.as_ref(), if_unknown) {
        return refusal;
    }
    let (secret, mut sessions) = (new_secret(), lock(&state.sessions.0));
    caller.into_iter().for_each(|caller| sessions.push_front((Digest::of(&secret), caller)));
    sessions.truncate(MAX_SESSIONS);
    let cookie = format!(
        "{COOKIE}={secret}; Path=/; HttpOnly; SameSite=Strict{}",
        if state.is_encrypted { "; Secure" } else { "" }
    );
    ([(header::SET_COOKIE, cookie)], Redirect::to(home)).into_response()
}

pub(super) async fn sign_out(State(state): State<WebState>, headers: HeaderMap) -> Redirect {
    let leaving = session(&headers);
    lock(&state.sessions.0).retain(|(own, _)| Some(*own) != leaving);
    Redirect::to("./")
}
