//! The `Relay` service, which joins the streams of two trainers that cannot reach each other. It carries
//! their own TLS session.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use coord_proto::worker::PipeData;
use coord_proto::worker::relay_server::Relay;
use futures::StreamExt;
use tokio::sync::oneshot;
use tonic::{Request, Response, Status, Streaming};

use super::{RpcResult, Stream};
use crate::access::Caller;
use crate::lock;

/// The trainer that connected first: its stream, and the channel on which it gets the other's.
struct Waiting {
    stream: Streaming<PipeData>,
    partner: oneshot::Sender<Streaming<PipeData>>,
}

/// Links are keyed by job as well as by name, so trainers of different jobs are never joined.
#[derive(Default)]
pub struct RelayService(Mutex<HashMap<(Arc<str>, String), Waiting>>);

#[tonic::async_trait]
impl Relay for RelayService {
    type PipeStream = Stream<PipeData>;

    async fn pipe(&self, request: Request<Streaming<PipeData>>) -> RpcResult<Self::PipeStream> {
        let job = Caller::of(&request)?.name;
        let mut stream = request.into_inner();
        let link = (job, stream.message().await?.unwrap_or_default().link);

        let (partner, paired) = oneshot::channel();
        {
            let mut waiting = lock(&self.0);
            waiting.retain(|_, first| !first.partner.is_closed());
            if let Some(first) = waiting.remove(&link) {
                // If the first trainer has just disconnected, its stream ends at once, which tells the
                // second.
                let _ = first.partner.send(stream);
                return Ok(Response::new(first.stream.boxed()));
            }
            waiting.insert(link, Waiting { stream, partner });
        }
        let theirs = paired.await.map_err(|_| Status::unavailable("the relay is closing"))?;
        Ok(Response::new(theirs.boxed()))
    }
}
