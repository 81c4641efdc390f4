//! Both ends of a feed: a donor sends its state and then each step's total, and goes on meanwhile.

use anyhow::{Context, Result, bail};
use coord_collective::{CollectiveError, TransferReceiver};
use coord_proto::worker::{TransferHeader, fault};
use coord_step::{Stamp, ToLeader, Transfer, Work};
use prost::Message;
use prost::bytes::Bytes;
use tch::{Device, Kind, Tensor};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::exchange::wait_unless;
use super::{Session, loaded};
use crate::audit::{discrepancy, reference};
use crate::job::DeviceError;
use crate::local::Local;
use crate::state::Total;
use crate::torch::with_host_bytes;

/// A donor that is this far ahead of a follower waits for it, as it will have to once that has entered.
const BACKLOG_BYTES: usize = 256 << 20;
/// The state is at most this many bytes for each parameter, and its names.
const STATE_BYTES: (usize, usize) = (16, 32 << 20);
const ALONE: &str = "a job for one worker cannot have a follower";

#[derive(Default)]
pub struct Transfers {
    outgoing: Vec<Outgoing>,
    incoming: Option<(Transfer, TransferReceiver)>,
}

struct Outgoing {
    transfer: Transfer,
    frames: mpsc::Sender<(TransferHeader, Bytes)>,
    _sending: AbortOnDropHandle<()>,
}

impl Session {
    /// Closes the feeds that the leader has done with.
    pub(super) fn prune_feeds(&mut self, work: &Work) {
        self.transfers.outgoing.retain(|outgoing| self.member.is_feeding(outgoing.transfer));
        self.transfers.incoming.take_if(|(transfer, _)| *work != Work::Follow(*transfer));
    }

    pub(super) fn start_transfer(&mut self, transfer: Transfer, state: Stamp) -> Result<()> {
        let (engine, reporter) = (loaded(&mut self.engine)?, self.reporter.clone());
        let reference = Some(reference(engine)?);
        let first = (
            TransferHeader { state: Some(state.into()), reference, norm: None },
            self.tasks.snapshot(engine)?,
        );

        let exchange = self.exchange.as_ref().context(ALONE)?;
        let room = BACKLOG_BYTES / (4 * engine.state.parameters.sum.numel()).max(1);
        let (frames, mut queued) = mpsc::channel(room.clamp(2, 4096));
        let dialling = exchange.group.mesh.feed_to(transfer);
        let send = async move {
            let (mut sender, mut next) = (dialling.await?, Some((first.0, Bytes::from(first.1))));
            while let Some((header, body)) = next {
                sender.send(&header.encode_to_vec(), &body).await?;
                drop(body);
                next = queued.recv().await;
            }
            Ok::<_, CollectiveError>(())
        };
        let sending = exchange.runtime.spawn(async move {
            if let Err(error) = send.await {
                reporter
                    .send(ToLeader::TransferBroken { link: transfer.link, reason: error.to_string() }.into());
            }
        });
        self.transfers.outgoing.push(Outgoing {
            transfer,
            frames,
            _sending: AbortOnDropHandle::new(sending),
        });
        self.member.fed(transfer);
        Ok(())
    }

    pub(super) fn feed_total(&mut self, stamp: Stamp, total: &Total) -> Result<()> {
        let Some(exchange) = self.exchange.as_ref().filter(|_| !self.transfers.outgoing.is_empty()) else {
            return Ok(());
        };
        let body =
            with_host_bytes(&mut total.values.to_device(Device::Cpu), |bytes| Bytes::copy_from_slice(bytes))?;
        for Outgoing { transfer, frames, .. } in &self.transfers.outgoing {
            let frame = (
                TransferHeader { state: Some(stamp.into()), reference: None, norm: total.norm },
                body.clone(),
            );
            let unwanted = self.orders.superseded(&mut self.member, |member| member.is_feeding(*transfer));
            // A feed that has broken has said so already.
            wait_unless(&exchange.runtime, frames.send(frame), unwanted);
        }
        Ok(())
    }

    pub(super) fn follow(&mut self, transfer: Transfer) -> Result<()> {
        let (exchange, engine) = (self.exchange.as_mut().context(ALONE)?, loaded(&mut self.engine)?);
        let count = engine.state.parameters.sum.numel();
        let (open, mesh) = (self.transfers.incoming.take(), &exchange.group.mesh);
        let receive = async {
            let mut receiver = match open {
                Some((_, receiver)) => receiver,
                None => mesh.feed_from(transfer).await?,
            };
            let frame = receiver.receive(count * STATE_BYTES.0 + STATE_BYTES.1).await?;
            Ok::<_, CollectiveError>((receiver, frame))
        };
        let unwanted =
            self.orders.superseded(&mut self.member, |member| member.work() == Work::Follow(transfer));
        let (receiver, [header, body]) = match wait_unless(&exchange.runtime, receive, unwanted) {
            None => return Ok(()),
            Some(Ok(received)) => received,
            Some(Err(error)) => {
                self.reporter.tell_leader(self.member.follow_failed(error.to_string()));
                return Ok(());
            }
        };
        self.transfers.incoming = Some((transfer, receiver));

        let header = TransferHeader::decode(&header[..])?;
        let state = Stamp::from(header.state.unwrap_or_default());
        if let Some(theirs) = header.reference {
            engine.state.restore(std::io::Cursor::new(&body))?;
            drop(body);
            self.local =
                self.local.take().map(|old| Local::new(old.cadence, &engine.state.parameters.values));
            let own = reference(engine)?;
            if let Some(cause) = discrepancy(theirs, own) {
                bail!(DeviceError(fault::Kind::Miscomputed, cause));
            }
        } else {
            let values = Tensor::f_from_data_size(&body, &[count as i64], Kind::Float)?;
            self.take_total(state.step, Total::new(values, header.norm))?;
        }
        self.reporter.tell_leader(self.member.followed(state));
        Ok(())
    }
}
