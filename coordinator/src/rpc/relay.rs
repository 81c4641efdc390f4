//! Joins two trainers' streams. What passes through is their own TLS session.

use std::collections::HashMap;
use std::sync::Mutex;

use coord_blobs::Digest;
use coord_proto::worker::PipeData;
use coord_proto::worker::relay_server::Relay;
use futures::StreamExt;
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, Streaming};

use super::{RpcResult, Stream};
use crate::access::Caller;
use crate::lock;

/// The end that came first: its stream, and where it waits for the other's.
struct Waiting {
    stream: Streaming<PipeData>,
    partner: oneshot::Sender<Streaming<PipeData>>,
}

/// A link's name is paired with its ticket, so that two jobs can never meet.
#[derive(Default)]
pub struct RelayService(Mutex<HashMap<(Digest, String), Waiting>>);

#[tonic::async_trait]
impl Relay for RelayService {
    type PipeStream = Stream<PipeData>;

    async fn pipe(&self, request: Request<Streaming<PipeData>>) -> RpcResult<Self::PipeStream> {
        let ticket = Caller::of(&request)?.hash;
        let mut stream = request.into_inner();
        let link = (ticket, stream.message().await?.unwrap_or_default().link);

        let (partner, paired) = oneshot::channel();
        {
            let mut waiting = lock(&self.0);
            waiting.retain(|_, first| !first.partner.is_closed());
            if let Some(first) = waiting.remove(&link) {
                // If it has just hung up, its stream ends at once and says so.
                let _ = first.partner.send(stream);
                return Ok(Response::new(first.stream.boxed()));
            }
            waiting.insert(link, Waiting { stream, partner });
        }
        let theirs = paired.await.map_err(|_| Status::unavailable("the relay is closing"))?;
        Ok(Response::new(theirs.boxed()))
    }
}
