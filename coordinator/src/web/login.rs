//! Signing in. A browser exchanges a token for a session cookie, which is valid only for the dashboard.

use std::collections::VecDeque;
use std::sync::Mutex;

use axum::Form;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{Html, IntoResponse, Redirect, Response};
use coord_blobs::Digest;
use coord_proto::Token;

use super::WebState;
use crate::access::{Caller, Role, new_secret};
use crate::lock;

const COOKIE: &str = "coord_session";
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

pub(super) async fn require(State(state): State<WebState>, mut request: Request, next: Next) -> Response {
    let bearer = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let by_cookie =
        |hash| lock(&state.sessions.0).iter().find(|(own, _)| *own == hash).map(|(_, caller)| caller.clone());
    let caller = bearer.map_or_else(|| by_cookie(session(request.headers())?), |text| state.caller(text));
    match (refusal_for(caller.as_ref(), ""), caller) {
        (None, Some(caller)) if caller.is_within_rate() => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        (refusal, _) => refusal.unwrap_or_else(|| StatusCode::TOO_MANY_REQUESTS.into_response()),
    }
}

pub(super) async fn sign_in(
    State(state): State<WebState>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Response {
    let caller = fields.first().and_then(|(_, token)| state.caller(token));
    if let Some(refusal) = refusal_for(caller.as_ref(), "The coordinator does not know that token.") {
        return refusal;
    }
    let (secret, mut sessions) = (new_secret(), lock(&state.sessions.0));
    caller.into_iter().for_each(|caller| sessions.push_front((Digest::of(&secret), caller)));
    sessions.truncate(MAX_SESSIONS);
    let cookie = format!(
        "{COOKIE}={secret}; Path=/; HttpOnly; SameSite=Strict{}",
        if state.is_encrypted { "; Secure" } else { "" }
    );
    ([(header::SET_COOKIE, cookie)], Redirect::to("./")).into_response()
}

pub(super) async fn sign_out(State(state): State<WebState>, headers: HeaderMap) -> Redirect {
    let leaving = session(&headers);
    lock(&state.sessions.0).retain(|(own, _)| Some(*own) != leaving);
    Redirect::to("./")
}
