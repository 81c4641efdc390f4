use std::io::{self, SeekFrom};
use std::path::Path;

use futures::Stream;
use tokio::io::AsyncSeekExt;
use tokio_util::bytes::Bytes;
use tokio_util::io::ReaderStream;

use crate::CHUNK_BYTES;

/// Reads a file from `offset` on, in chunks that each fit a gRPC message.
pub(crate) async fn chunks(
    path: &Path,
    offset: u64,
) -> io::Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
    let mut file = tokio::fs::File::open(path).await?;
    file.seek(SeekFrom::Start(offset)).await?;
    Ok(ReaderStream::with_capacity(file, CHUNK_BYTES))
}
