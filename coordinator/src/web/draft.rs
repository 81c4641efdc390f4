//! The requests of the page for a new job. Each concerns the caller's own draft.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequestParts, Path};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use coord_proto::v1::RentRequest;
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;

use super::WebState;
use super::error::{Outcome, WebError};
use crate::access::Caller;
use crate::drafts::{Activity, CaptionRequest, Chunk, Draft, Edits};
use crate::status::internal;

pub(super) struct OwnDraft(Arc<Draft>);

impl FromRequestParts<WebState> for OwnDraft {
    type Rejection = WebError;

    async fn from_request_parts(parts: &mut Parts, state: &WebState) -> Outcome<Self> {
        let caller =
            parts.extensions.get::<Caller>().ok_or_else(|| Status::permission_denied("sign in first"))?;
        Ok(Self(state.drafts.of(&caller.name).await?))
    }
}

/// Runs a change in its own task, so that a reload cannot end it between the store and the memory.
async fn detached<T: Send + 'static>(
    change: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Outcome<Json<T>> {
    Ok(Json(tokio::spawn(change).await.map_err(|error| internal(error.into()))??))
}

pub(super) async fn view(OwnDraft(draft): OwnDraft) -> Outcome<Json<Value>> {
    Ok(Json(draft.view().await?))
}

pub(super) async fn edit(OwnDraft(draft): OwnDraft, Json(edits): Json<Edits>) -> Outcome<Json<()>> {
    detached(async move { draft.edit(edits).await }).await
}

pub(super) async fn upload(
    OwnDraft(draft): OwnDraft,
    Path(chunk): Path<Chunk>,
    bytes: Bytes,
) -> Outcome<Json<u64>> {
    detached(draft.receive(chunk, bytes)).await
}

/// The page adds the image's hash to the address, so the browser may keep it.
pub(super) async fn thumbnail(
    OwnDraft(draft): OwnDraft,
    Path(path): Path<String>,
) -> Outcome<impl IntoResponse> {
    let headers = [(header::CONTENT_TYPE, "image/jpeg"), (header::CACHE_CONTROL, "private, max-age=86400")];
    Ok((headers, draft.thumbnail(&path).await?))
}

pub(super) async fn activity(OwnDraft(draft): OwnDraft) -> Json<Activity> {
    Json(draft.activity())
}

pub(super) async fn stop(OwnDraft(draft): OwnDraft) -> Json<Activity> {
    draft.stop();
    Json(draft.activity())
}

pub(super) async fn generate_captions(
    OwnDraft(draft): OwnDraft,
    Extension(caller): Extension<Caller>,
    Json(request): Json<CaptionRequest>,
) -> Outcome<Json<Activity>> {
    draft.generate_captions(request, &caller)?;
    Ok(Json(draft.activity()))
}

pub(super) async fn start(OwnDraft(draft): OwnDraft, Extension(caller): Extension<Caller>) -> Json<Activity> {
    draft.start(caller, None);
    Json(draft.activity())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Renting {
    deadline_seconds: Option<f64>,
    no_spot: bool,
}

impl From<Renting> for RentRequest {
    fn from(Renting { deadline_seconds, no_spot }: Renting) -> Self {
        Self { deadline_seconds, no_spot }
    }
}

pub(super) async fn offers(
    OwnDraft(draft): OwnDraft,
    Extension(caller): Extension<Caller>,
    Json(rent): Json<Renting>,
) -> Outcome<Json<Value>> {
    Ok(Json(crate::json::rent_plan(&draft.offers(rent.into(), &caller).await?)))
}

pub(super) async fn start_renting(
    OwnDraft(draft): OwnDraft,
    Extension(caller): Extension<Caller>,
    Json(rent): Json<Renting>,
) -> Json<Activity> {
    draft.start(caller, Some(rent.into()));
    Json(draft.activity())
}
