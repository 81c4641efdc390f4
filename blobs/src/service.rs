use std::io::ErrorKind;

use coord_proto::v1::blobs_server::Blobs;
use coord_proto::v1::{
    BlobStatus, GetRequest, GetResponse, PutRequest, PutResponse, StatRequest, StatResponse,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use crate::chunks::chunks;
use crate::folder::at;
use crate::{Blob, BlobFolder, FolderError};

/// Serves a folder. Whoever mounts it decides who may call it.
pub struct BlobService(pub BlobFolder);

impl From<FolderError> for Status {
    fn from(error: FolderError) -> Self {
        let message = format!("on the coordinator: {error}");
        match error {
            FolderError::Mismatch(_) => Self::data_loss(message),
            FolderError::Gap { .. } => Self::aborted(message),
            FolderError::Io { cause, .. } => match cause.kind() {
                ErrorKind::StorageFull => Self::resource_exhausted(message),
                ErrorKind::NotFound => Self::not_found(message),
                _ => Self::internal(message),
            },
        }
    }
}

#[tonic::async_trait]
impl Blobs for BlobService {
    type GetStream = BoxStream<'static, Result<GetResponse, Status>>;

    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        let status = |blob| {
            let blob = Blob::try_from(blob)?;
            Ok(BlobStatus { complete: self.0.contains(&blob), received: self.0.received(&blob) })
        };
        let statuses = request.get_ref().blobs.iter().map(status).collect::<Result<_, Status>>()?;
        Ok(Response::new(StatResponse { statuses }))
    }

    async fn put(&self, request: Request<Streaming<PutRequest>>) -> Result<Response<PutResponse>, Status> {
        let mut stream = request.into_inner();
        let first = stream.message().await?.unwrap_or_default();
        if let Some(mut incoming) = self.0.receive(&Blob::from_wire(first.blob.as_ref())?).await? {
            incoming.write(first.offset, &first.data).await?;
            while let Some(chunk) = stream.message().await? {
                incoming.write(chunk.offset, &chunk.data).await?;
            }
            incoming.finish().await?;
        }
        Ok(Response::new(PutResponse {}))
    }

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<Self::GetStream>, Status> {
        let request = request.into_inner();
        let path = self.0.path(&Blob::from_wire(request.blob.as_ref())?);
        let chunks = chunks(&path, request.offset).await.map_err(at(&path))?;
        let responses =
            chunks.map_ok(|data| GetResponse { data }).map_err(move |error| at(&path)(error).into());
        Ok(Response::new(responses.boxed()))
    }
}
