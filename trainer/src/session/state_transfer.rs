//! Brings a joining worker up to date. A donor sends its state and then each step's reduced gradient to the follower,
//! and keeps training meanwhile.

use anyhow::{Context, Result, bail};
use coord_collective::{CollectiveError, TransferReceiver};
use coord_proto::worker::{TransferHeader, fault};
use coord_step::{Stamp, ToLeader, Transfer, Work};
use prost::Message;
use prost::bytes::Bytes;
use tch::{Device, Kind, Tensor};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::reducer::block_on_unless;
use super::{Session, loaded};
use crate::gradient_check::{mismatch, reference};
use crate::job::DeviceError;
use crate::local_sgd::LocalSgd;
use crate::state::ReducedGrad;
use crate::torch::with_host_bytes;

/// A donor that is this far ahead of a follower waits for it, as it must anyway once the follower is a member.
const BACKLOG_BYTES: usize = 256 << 20;
/// An upper bound on the state's size: bytes per parameter, and bytes for the tensor names.
const STATE_BYTES: (usize, usize) = (16, 32 << 20);
const NO_REDUCER: &str = "a job for one worker cannot have a follower";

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
    /// Closes the transfers that the leader has ended.
    pub(super) fn close_finished_transfers(&mut self, work: &Work) {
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

        let reducer = self.reducer.as_ref().context(NO_REDUCER)?;
        let capacity = BACKLOG_BYTES / (4 * engine.state.parameters.grad.numel()).max(1);
        let (frames, mut queued) = mpsc::channel(capacity.clamp(2, 4096));
        let connecting = reducer.group.mesh.feed_to(transfer);
        let send = async move {
            let (mut sender, mut next) = (connecting.await?, Some((first.0, Bytes::from(first.1))));
            while let Some((header, body)) = next {
                sender.send(&header.encode_to_vec(), &body).await?;
                drop(body);
                next = queued.recv().await;
            }
            Ok::<_, CollectiveError>(())
        };
        let sending = reducer.runtime.spawn(async move {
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

    pub(super) fn send_to_followers(&mut self, stamp: Stamp, reduced: &ReducedGrad) -> Result<()> {
        let Some(reducer) = self.reducer.as_ref().filter(|_| !self.transfers.outgoing.is_empty()) else {
            return Ok(());
        };
        let body = with_host_bytes(&mut reduced.values.to_device(Device::Cpu), |bytes| {
            Bytes::copy_from_slice(bytes)
        })?;
        for Outgoing { transfer, frames, .. } in &self.transfers.outgoing {
            let frame = (
                TransferHeader { state: Some(stamp.into()), reference: None, norm: reduced.norm },
                body.clone(),
            );
            let cancelled =
                self.commands.until_superseded(&mut self.member, |member| member.is_feeding(*transfer));
            // A send error is ignored, because a broken transfer has already been reported.
            block_on_unless(&reducer.runtime, frames.send(frame), cancelled);
        }
        Ok(())
    }

    pub(super) fn follow(&mut self, transfer: Transfer) -> Result<()> {
        let (reducer, engine) = (self.reducer.as_mut().context(NO_REDUCER)?, loaded(&mut self.engine)?);
        let count = engine.state.parameters.grad.numel();
        let (open, mesh) = (self.transfers.incoming.take(), &reducer.group.mesh);
        let receive = async {
            let mut receiver = match open {
                Some((_, receiver)) => receiver,
                None => mesh.feed_from(transfer).await?,
            };
            let frame = receiver.receive(count * STATE_BYTES.0 + STATE_BYTES.1).await?;
            Ok::<_, CollectiveError>((receiver, frame))
        };
        let cancelled = self
            .commands
            .until_superseded(&mut self.member, |member| member.work() == Work::Follow(transfer));
        let (receiver, [header, body]) = match block_on_unless(&reducer.runtime, receive, cancelled) {
            None => return Ok(()),
            Some(Ok(received)) => received,
            Some(Err(error)) => {
                self.reporter.send_to_leader(self.member.follow_failed(error.to_string()));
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
                self.local.take().map(|old| LocalSgd::new(old.cadence, &engine.state.parameters.values));
            let own = reference(engine)?;
            if let Some(cause) = mismatch(theirs, own) {
                bail!(DeviceError(fault::Kind::Miscomputed, cause));
            }
        } else {
            let values = Tensor::f_from_data_size(&body, &[count as i64], Kind::Float)?;
            self.apply_reduced(state.step, ReducedGrad::new(values, header.norm))?;
        }
        self.reporter.send_to_leader(self.member.followed(state));
        Ok(())
    }
}
