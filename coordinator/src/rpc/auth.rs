//! Middleware that authorizes every gRPC call, and ends a call whose token is revoked while it runs.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use futures::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyStream, StreamBody};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::metadata::MetadataMap;

use crate::access::{Caller, Role, Secrets, allowed_roles};
use crate::cluster::Cluster;

fn revoked() -> Status {
    Status::unauthenticated("this token has been revoked; ask the cluster's admin for another")
}

fn check_role(caller: &Caller, service: &str, method: &str) -> Result<(), Status> {
    let roles = allowed_roles(service, method);
    let (own, usual) = (caller.role.name(), roles[0].name());
    let or_user = if roles.contains(&Role::User) { " or user" } else { "" };
    roles.contains(&caller.role).then_some(()).ok_or_else(|| {
        Status::permission_denied(format!(
            "this token's role is {own}, and this call needs the role {usual}{or_user}; use {usual}.token"
        ))
    })
}

/// The request with which the dashboard makes `call`, such as `Jobs/Pause`, if the caller's role allows that.
pub fn local_request<T>(caller: Caller, call: &str, message: T) -> Result<tonic::Request<T>, Status> {
    let (service, method) = call.split_once('/').unwrap_or_default();
    check_role(&caller, &format!("coord.v1.{service}"), method)?;
    let mut request = tonic::Request::new(message);
    request.extensions_mut().insert(caller);
    Ok(request)
}

fn check_access(secrets: &Secrets, request: &Request) -> Result<Caller, Status> {
    let (service, method) = request.uri().path().trim_start_matches('/').split_once('/').unwrap_or_default();
    let caller = secrets.caller(coord_proto::bearer(&MetadataMap::from_headers(request.headers().clone()))).ok_or_else(|| {
        Status::unauthenticated("the coordinator does not know this token, or has revoked it; copy admin.token or agent.token from its data folder")
    })?;
    check_role(&caller, service, method)?;
    if service != "coord.v1.Blobs" && !caller.is_within_rate() {
        Err(Status::resource_exhausted("this token has made too many calls; wait a few seconds"))
    } else {
        Ok(caller)
    }
}

pub async fn authorize(State(cluster): State<Arc<Cluster>>, mut request: Request, next: Next) -> Response {
    let access = check_access(&cluster.secrets, &request);
    cluster.metrics.count_call(access.as_ref().map_or_else(Status::code, |_| tonic::Code::Ok));
    let revocation = match access {
        Ok(caller) => request.extensions_mut().insert(caller.clone()).unwrap_or(caller).revoked,
        Err(status) => return status.into_http(),
    };
    let is_own_revocation = request.uri().path().ends_with("/RevokeToken");
    if is_own_revocation {
        // A caller who revokes their own token must still get the response.
        return next.run(request).await;
    }
    let request =
        request.map(|body| end_on_revocation(body, revocation.clone(), || Err(axum::Error::new(revoked()))));
    let Some(response) = revocation.run_until_cancelled(next.run(request)).await else {
        return revoked().into_http();
    };
    if response.headers().contains_key(Status::GRPC_STATUS) {
        // This is a trailers-only response, and the client expects its headers to end the stream.
        return response;
    }
    let trailers = || {
        let mut headers = Default::default();
        revoked().add_header(&mut headers).map(|()| Frame::trailers(headers)).map_err(axum::Error::new)
    };
    response.map(|body| end_on_revocation(body, revocation, trailers))
}

type FrameResult = Result<Frame<axum::body::Bytes>, axum::Error>;

fn end_on_revocation(body: Body, revocation: CancellationToken, last: fn() -> FrameResult) -> Body {
    let frames = BodyStream::new(body).take_until(revocation.clone().cancelled_owned());
    let ending =
        stream::once(async move { revocation.is_cancelled().then(last) }).filter_map(std::future::ready);
    Body::new(StreamBody::new(frames.chain(ending)))
}
