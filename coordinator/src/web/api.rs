//! The dashboard's JSON API. It is internal; programs use gRPC or `--json`.

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use coord_blobs::{Blob, read_out};
use coord_proto::v1;
use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};

use super::WebState;
use crate::access::Caller;
use crate::json;

const MAX_JOBS: usize = 200;
const MAX_POINTS: usize = 600;
const LOG_LINES: u64 = 40;

type Outcome<T> = Result<T, (StatusCode, String)>;

fn failed(error: impl std::fmt::Display) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
}

fn missing() -> (StatusCode, String) {
    (StatusCode::NOT_FOUND, "There is no such job or file.".into())
}

pub(super) async fn overview(
    State(state): State<WebState>,
    Extension(caller): Extension<Caller>,
) -> Json<Value> {
    let mut jobs = state.cluster.jobs.statuses();
    let rank = |job: &v1::Job| (job.state().is_at_rest(), job.state() == v1::JobState::Queued);
    // Running jobs come first, then the queue in its order, then paused and ended jobs from the newest.
    jobs.sort_by_key(|job| {
        (rank(job), if job.state().is_at_rest() { u64::MAX - job.submitted_at } else { 0 })
    });
    Json(json!({
        "user": *caller.name,
        "agents": Value::from_iter(state.cluster.fleet.agents().iter().map(json::agent)),
        "jobs": Value::from_iter(jobs.iter().take(MAX_JOBS).map(json::job)),
        "more_jobs": jobs.len().saturating_sub(MAX_JOBS),
    }))
}

/// Downsamples the losses to each window's last step and mean.
fn curve(loss: &[f32]) -> Vec<(usize, f32)> {
    let width = loss.len().div_ceil(MAX_POINTS).max(1);
    let point = |(at, window): (usize, &[f32])| {
        let known = Vec::from_iter(window.iter().copied().filter(|loss| loss.is_finite()));
        (!known.is_empty())
            .then(|| (at * width + window.len(), known.iter().sum::<f32>() / known.len() as f32))
    };
    loss.chunks(width).enumerate().filter_map(point).collect()
}

pub(super) async fn job(State(state): State<WebState>, Path(id): Path<String>) -> Outcome<Json<Value>> {
    let job = state.cluster.jobs.find(&id, "").ok_or_else(missing)?;
    let status = job.status();
    let file = |file: &v1::ResultFile| {
        let blob = file.blob.clone().unwrap_or_default();
        json!({"path": file.path, "step": file.step, "size": blob.size, "sha256": blob.sha256, "validation_loss": file.validation_loss})
    };
    let mut value = json::job_with_files(&status);
    value["files"] = status.files.iter().map(file).collect();
    value["curve"] = json!(curve(&job.loss_history().await.map_err(failed)?.loss));
    value["log"] = job
        .log_from(status.log_lines.saturating_sub(LOG_LINES))
        .await
        .map_err(failed)?
        .iter()
        .map(json::log_line)
        .collect();
    Ok(Json(value))
}

pub(super) async fn file(
    State(state): State<WebState>,
    Extension(caller): Extension<Caller>,
    Path((id, path)): Path<(String, String)>,
) -> Outcome<Response> {
    let files = state.cluster.jobs.find(&id, "").ok_or_else(missing)?.status().files;
    let blob = files
        .iter()
        .find(|file| file.path == path)
        .and_then(|file| Blob::from_wire(file.blob.as_ref()).ok())
        .ok_or_else(missing)?;
    state.cluster.blobs.fetch(&blob).await.map_err(failed)?;
    let pieces = read_out(state.cluster.blobs.folder().clone(), blob, 0).await.map_err(failed)?;
    // The file comes from an agent and is untrusted, so only a PNG is shown inline.
    let (kind, disposition) = if path.ends_with(".png") {
        ("image/png", "inline")
    } else {
        ("application/octet-stream", "attachment")
    };
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_DISPOSITION, disposition),
        (header::CACHE_CONTROL, "private, max-age=3600"),
    ];
    let body =
        Body::from_stream(pieces.map_ok(|piece| piece.data).take_until(caller.revoked.cancelled_owned()));
    Ok((headers, [(header::CONTENT_LENGTH, blob.size)], body).into_response())
}

pub(super) async fn metrics(State(WebState { cluster, .. }): State<WebState>) -> Outcome<Response> {
    let text = cluster.metrics.render(&cluster.jobs.statuses(), &cluster.fleet.agents()).map_err(failed)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response())
}
