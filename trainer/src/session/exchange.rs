//! Reduces this worker's sum with the others'.

use anyhow::Result;
use coord_collective::{CollectiveError, Mesh, Ring, Route};
use coord_proto::worker::{Open, Peer};
use coord_step::{Epoch, MemberId, Stamp, Term};
use tch::{Device, Kind, Tensor};
use tokio::runtime::Runtime;

use crate::torch::with_host_floats;
use crate::watchdog::{timed, waiting};

pub enum Reduced {
    /// With the way to the next member, if a new ring was formed for it.
    Total(Option<Route>),
    Failed(CollectiveError),
    Abandoned,
}

pub struct Exchange {
    pub mesh: Mesh,
    ring: Option<((Term, Epoch), Ring)>,
    /// In host memory, and empty until it is first needed.
    pub total: Tensor,
    pub runtime: Runtime,
}

impl Exchange {
    /// `None` for a job that will never have a second worker.
    pub fn open(open: &Open) -> Result<Option<Self>> {
        let Some(ticket) = &open.ticket else { return Ok(None) };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listening =
            Mesh::listen(MemberId(open.member), ticket, open.loopback_only, open.relay_token.parse().ok());
        Ok(Some(Self { mesh: runtime.block_on(listening)?, ring: None, total: Tensor::new(), runtime }))
    }

    pub fn introduce(&mut self, peer: &Peer) {
        let addresses = peer.addresses.iter().filter_map(|address| address.parse().ok());
        self.mesh.introduce(MemberId(peer.member), addresses.collect());
    }

    /// Fills `total`, unless `superseded` ends first.
    pub fn reduce(
        &mut self,
        stamp: Stamp,
        members: &[MemberId],
        sum: &Tensor,
        superseded: impl Future<Output = ()>,
    ) -> Result<Reduced> {
        let Self { mesh, ring, total, runtime } = self;
        if !total.defined() {
            *total = Tensor::zeros(sum.size(), (Kind::Float, Device::Cpu));
        }
        let mut reduce = async |own: &[f32], total: &mut [f32]| {
            // Taken out, so that a ring which fails or is abandoned half-way is closed.
            let epoch = (stamp.term, stamp.epoch);
            let (mut current, route) = match ring.take().filter(|(formed, _)| *formed == epoch) {
                Some((_, current)) => (current, None),
                None => mesh.ring(stamp, members).await.map(|(new, route)| (new, Some(route)))?,
            };
            current.all_reduce(stamp.step.0.into(), own, total).await?;
            *ring = Some((epoch, current));
            Ok(route)
        };
        with_host_floats(&mut timed("copy", || sum.to_device(Device::Cpu)), |own| {
            with_host_floats(total, |total| match wait_unless(runtime, reduce(own, total), superseded) {
                Some(outcome) => outcome.map_or_else(Reduced::Failed, Reduced::Total),
                None => Reduced::Abandoned,
            })
        })?
    }
}

/// Waits for something of a peer's, unless `superseded` ends first.
pub fn wait_unless<T>(
    runtime: &Runtime,
    work: impl Future<Output = T>,
    superseded: impl Future<Output = ()>,
) -> Option<T> {
    let race = async {
        tokio::select! { outcome = work => Some(outcome), () = superseded => None }
    };
    waiting(|| runtime.block_on(race))
}
