//! The server of the `Blobs` gRPC service.

use std::io::ErrorKind;
use std::sync::Arc;

use coord_proto::v1::blobs_server::Blobs;
use coord_proto::v1::{
    BlobStatus, GetRequest, GetResponse, PutRequest, PutResponse, StatRequest, StatResponse,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use sha2::{Digest as _, Sha256};
use tonic::{Request, Response, Status, Streaming};

use crate::chunks::chunks;
use crate::error::io_error;
use crate::{Blob, BlobFolder, BlobStore, Digest, FolderError};

/// The owner of a store, which knows what blobs are still needed.
#[tonic::async_trait]
pub trait Keeper: Send + Sync + 'static {
    fn blobs(&self) -> &BlobStore;
    /// Calls [`BlobStore::collect`] with the blobs that must stay.
    async fn make_room(&self, bytes: u64) -> Result<(), Status>;

    /// Reserves space for a new blob, and evicts others if it must.
    async fn reserve(&self, bytes: u64) -> Result<(), Status> {
        if self.blobs().try_reserve(bytes).await.is_ok() { Ok(()) } else { self.make_room(bytes).await }
    }
}

pub type Pieces = BoxStream<'static, Result<GetResponse, Status>>;

/// Serves a store. It does no authorisation, which is up to the server that mounts it.
pub struct BlobService(pub Arc<dyn Keeper>);

impl From<FolderError> for Status {
    fn from(error: FolderError) -> Self {
        let message = format!("on the coordinator: {error}");
        match error {
            FolderError::Mismatch(_) => Self::data_loss(message),
            FolderError::Gap { .. } => Self::aborted(message),
            FolderError::Missing(_) => Self::not_found(message),
            FolderError::Archive { .. } => Self::unavailable(message),
            error if error.is_full() => Self::resource_exhausted(message),
            FolderError::Io { cause, .. } if cause.kind() == ErrorKind::NotFound => Self::not_found(message),
            _ => Self::internal(message),
        }
    }
}

#[tonic::async_trait]
impl Blobs for BlobService {
    type GetStream = Pieces;

    async fn stat(&self, request: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        let store = self.0.blobs();
        let status = |blob| {
            let blob = Blob::try_from(blob)?;
            Ok(BlobStatus { complete: store.contains(&blob), received: store.folder().received(&blob) })
        };
        let statuses = request.get_ref().blobs.iter().map(status).collect::<Result<_, Status>>()?;
        Ok(Response::new(StatResponse { statuses }))
    }

    async fn put(&self, request: Request<Streaming<PutRequest>>) -> Result<Response<PutResponse>, Status> {
        let mut stream = request.into_inner();
        let first = stream.message().await?.unwrap_or_default();
        let (store, blob) = (self.0.blobs(), Blob::from_wire(first.blob.as_ref())?);
        if !store.contains(&blob) {
            self.0.reserve(blob.size).await?;
        }
        if let Some(mut incoming) = store.folder().receive(&blob).await? {
            incoming.write(first.offset, &first.data).await?;
            while let Some(chunk) = stream.message().await? {
                incoming.write(chunk.offset, &chunk.data).await?;
            }
            incoming.finish().await?;
        }
        store.persist(&blob).await?;
        Ok(Response::new(PutResponse {}))
    }

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<Self::GetStream>, Status> {
        let GetRequest { blob, offset } = request.into_inner();
        let (store, blob) = (self.0.blobs(), Blob::from_wire(blob.as_ref())?);
        store.fetch(&blob).await?;
        Ok(Response::new(read_out(store.folder().clone(), blob, offset).await?))
    }
}

/// Streams a blob from `offset` on. One that is read from its start is verified too.
pub async fn read_out(folder: BlobFolder, blob: Blob, offset: u64) -> Result<Pieces, FolderError> {
    let path = folder.path(&blob);
    let chunks = chunks(&path, offset).await.map_err(io_error(&path))?.boxed();
    // A file that is corrupt on this disk is removed, so that it is uploaded or fetched again.
    let checked = stream::try_unfold((chunks, Sha256::new()), move |(mut chunks, mut hasher)| {
        let folder = folder.clone();
        async move {
            match chunks.try_next().await.map_err(io_error(&folder.path(&blob)))? {
                Some(data) => {
                    hasher.update(&data);
                    Ok(Some((GetResponse { data }, (chunks, hasher))))
                }
                None if offset > 0 || Digest(hasher.finalize().into()) == blob.sha256 => Ok(None),
                None => folder.remove(&blob).and(Err(FolderError::Mismatch(blob.sha256))),
            }
        }
    });
    Ok(checked.err_into().boxed())
}
