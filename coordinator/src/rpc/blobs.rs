//! The `Blobs` service. An agent may read only the blobs that its trainers' commands have needed.

use coord_blobs::{Blob, BlobService, Pieces};
use coord_proto::v1::blobs_server::Blobs;
use coord_proto::v1::{GetRequest, PutRequest, PutResponse, StatRequest, StatResponse};
use tonic::{Request, Status, Streaming};

use super::{RpcResult, Service};
use crate::access::{Caller, Role};

#[tonic::async_trait]
impl Blobs for Service {
    type GetStream = Pieces;

    async fn stat(&self, request: Request<StatRequest>) -> RpcResult<StatResponse> {
        BlobService(self.0.clone()).stat(request).await
    }

    async fn put(&self, request: Request<Streaming<PutRequest>>) -> RpcResult<PutResponse> {
        BlobService(self.0.clone()).put(request).await
    }

    async fn get(&self, request: Request<GetRequest>) -> RpcResult<Pieces> {
        let (caller, blob) = (Caller::of(&request)?, Blob::from_wire(request.get_ref().blob.as_ref())?);
        if caller.role == Role::Agent && !self.0.fleet.may_read(&caller.hash, &blob.sha256) {
            return Err(Status::permission_denied(
                "an agent may read only the files of the jobs that it works on",
            ));
        }
        BlobService(self.0.clone()).get(request).await
    }
}
