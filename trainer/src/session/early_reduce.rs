//! An all-reduce that begins during the backward pass. A thread reduces each bucket once it has been copied to the host.
//!
//! The last bucket is sent only when the member has checked its gradient and is told to reduce. Until then no member can
//! complete the all-reduce, so abandoning it is an ordinary failed exchange, after which the leader begins a new epoch.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use coord_collective::{Collective, CollectiveError};
use coord_step::Stamp;
use tch::Tensor;
use tokio::runtime::Runtime;
use tokio::sync::mpsc::unbounded_channel;
use tokio_util::sync::CancellationToken;

use crate::buckets::Bucket;
use crate::engine::Overlap;
use crate::torch::{Event, Stream, catch_panic, host_floats};

/// A bucket's part of the output, the end of its copy from a GPU, and the loss scale that is still on it.
type Copied = (Tensor, Option<Event>, f64);

pub struct EarlyReduce {
    pub stamp: Stamp,
    pub overlap: Overlap,
    sent: Rc<Cell<usize>>,
    /// The member's loss, which is known by the time of the last bucket.
    loss: Arc<OnceLock<f64>>,
    /// Cancelled by the thread when it ends, and by the session to end it.
    ended: CancellationToken,
    thread: Option<JoinHandle<Option<Result<Collective, CollectiveError>>>>,
}

async fn reduce_bucket(
    collective: &mut Collective,
    stamp: Stamp,
    number: usize,
    (mut values, copied, scale): Copied,
    loss: f64,
) -> Result<(), CollectiveError> {
    let arrived = catch_panic(|| {
        copied.iter().for_each(Event::synchronize);
        Ok(())
    });
    let values = arrived
        .and_then(|()| host_floats(&mut values))
        .map_err(|_| CollectiveError::Protocol("its gradient could not be copied to the host"))?;
    if scale != 1.0 {
        values.iter_mut().for_each(|value| *value *= scale.recip() as f32);
    }
    collective.all_reduce_bucket(stamp.step.0.into(), number, values, loss).await
}

impl EarlyReduce {
    /// Nothing else may use `output` until this has been finished or dropped.
    pub fn start(
        runtime: &Runtime,
        mut collective: Collective,
        stamp: Stamp,
        buckets: Vec<Bucket>,
        [grad, output]: [Tensor; 2],
    ) -> Self {
        let ((sender, mut copies), ended) = (unbounded_channel(), CancellationToken::new());
        let (runtime, count, token) = (runtime.handle().clone(), buckets.len(), ended.clone());
        let loss = Arc::new(OnceLock::new());
        let known = loss.clone();
        let thread = thread::spawn(move || {
            let _end = token.clone().drop_guard();
            runtime.block_on(token.run_until_cancelled(async {
                for number in 0..count {
                    let copied =
                        copies.recv().await.ok_or(CollectiveError::Protocol("a bucket is missing"))?;
                    reduce_bucket(
                        &mut collective,
                        stamp,
                        number,
                        copied,
                        known.get().copied().unwrap_or(0.0),
                    )
                    .await?;
                }
                Ok(collective)
            }))
        });
        let sent = Rc::new(Cell::new(0));
        let counter = sent.clone();
        let send = move |Bucket { values, .. }: &Bucket, scale| {
            let [from, mut to] = [&grad, &output].map(|flat| flat.slice(0, values.start, values.end, 1));
            let copied = if from.device().is_cuda() {
                Stream::compute().copy(&to, &from);
                Some(Stream::compute().record())
            } else {
                to.copy_(&from);
                None
            };
            counter.set(counter.get() + 1);
            // If the thread has failed, `outcome` says why.
            let _ = sender.send((to, copied, scale));
        };
        Self {
            stamp,
            overlap: Overlap { buckets, send: Rc::new(send) },
            sent,
            loss,
            ended,
            thread: Some(thread),
        }
    }

    /// Sends the buckets that are left, which must have no loss scale on them, and waits for the thread's end.
    pub fn send_rest(&self, loss: f64) -> impl Future<Output = ()> {
        self.loss.get_or_init(|| loss);
        self.overlap.buckets[self.sent.get()..].iter().for_each(|bucket| (self.overlap.send)(bucket, 1.0));
        self.ended.cancelled()
    }

    /// Ends the all-reduce. Returns `None` if it was still running.
    pub fn outcome(&mut self) -> Option<Result<Collective, CollectiveError>> {
        self.ended.cancel();
        self.thread.take()?.join().unwrap_or(Some(Err(CollectiveError::Protocol("its thread panicked"))))
    }
}

impl Drop for EarlyReduce {
    fn drop(&mut self) {
        self.outcome();
    }
}
