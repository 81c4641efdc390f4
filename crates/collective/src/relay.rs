//! A byte stream to another trainer through the coordinator.

use std::io;

use coord_proto::worker::PipeData;
use coord_proto::{Token, connect, explain};
use futures::{StreamExt, TryStreamExt, future, stream};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{CollectiveError, Stream};

const PIECE_BYTES: usize = 256 << 10;

/// Opens a stream through the relay. Returns once the other end has asked for the same `link`.
pub(crate) async fn pipe(token: &Token, link: String) -> Result<Stream, CollectiveError> {
    let connection = connect(token).await.map_err(|error| CollectiveError::Relay(error.to_string()))?;
    let (written, writer) = tokio::io::duplex(PIECE_BYTES);
    let pieces = ReaderStream::with_capacity(written, PIECE_BYTES)
        .take_while(|piece| future::ready(piece.is_ok()))
        .map(|piece| PipeData { link: String::new(), data: piece.unwrap_or_default() });
    let requests = stream::iter([PipeData { link, ..Default::default() }]).chain(pieces);

    let responses =
        connection.relay().pipe(requests).await.map_err(|s| CollectiveError::Relay(explain(&s)))?;
    let pieces = responses.into_inner().map_ok(|piece| piece.data).map_err(|s| io::Error::other(explain(&s)));
    Ok(Box::new(tokio::io::join(StreamReader::new(pieces), writer)))
}
