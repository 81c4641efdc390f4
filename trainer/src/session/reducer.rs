//! Reduces this worker's sum with the others'.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coord_collective::{Collective, CollectiveError, Device, LIBRARY_VARIABLE, Library, Mesh, Route};
use coord_proto::v1::Vendor;
use coord_proto::worker::report::Body as Report;
use coord_proto::worker::{Open, Peer};
use coord_step::{Epoch, MemberId, Stamp, Term};
use tch::{Kind, Tensor};
use tokio::runtime::Runtime;

use super::pipes::Reporter;
use crate::state::{ReducedGrad, norm};
use crate::torch::{ReduceBuffers, host_buffer, host_floats};
use crate::vendor_library;
use crate::watchdog::waiting;

/// `None` if it was abandoned.
pub type ReduceOutcome = Option<Result<(), CollectiveError>>;

pub struct Reducer {
    pub group: ProcessGroup,
    /// After the ties, so that a library has let go of it when it is dropped.
    buffers: Option<ReduceBuffers>,
    /// In host memory, and empty until it is first needed.
    pub output: Tensor,
    /// The last total's, if its group has agreed on one. Unlike cards would each sum it in another order.
    norm: Option<f64>,
    pub runtime: Runtime,
}

/// This worker's links to the others.
pub struct ProcessGroup {
    pub mesh: Mesh,
    routes: Vec<Route>,
    formed: Option<((Term, Epoch), Collective)>,
    is_compressed: bool,
    vendor: Vendor,
    library: Option<Arc<Library>>,
    /// A group that its library has failed, and how. One that has lost a rank differs from the next.
    failed: Option<(Vec<u32>, Option<String>)>,
    reporter: Reporter,
}

fn epoch(stamp: Stamp) -> (Term, Epoch) {
    (stamp.term, stamp.epoch)
}

impl Reducer {
    /// `None` for a job that will never have a second worker.
    pub fn open(
        open: &Open,
        is_compressed: bool,
        vendor: Vendor,
        reporter: Reporter,
    ) -> Result<Option<Self>> {
        let Some(ticket) = &open.ticket else { return Ok(None) };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let mesh = runtime.block_on(Mesh::listen(
            MemberId(open.member),
            ticket,
            open.loopback_only,
            open.relay_token.parse().ok(),
        ))?;
        let group = ProcessGroup {
            mesh,
            routes: Vec::new(),
            formed: None,
            is_compressed,
            vendor,
            library: None,
            failed: None,
            reporter,
        };
        Ok(Some(Self { group, buffers: None, output: Tensor::new(), norm: None, runtime }))
    }

    pub fn prepare_output(&mut self, like: &Tensor) {
        prepare(&mut self.output, like);
    }

    /// Allocates what [`Self::reduce`] cannot do without.
    pub fn prepare(&mut self, stamp: Stamp, grad: Tensor) {
        let Self { group, buffers, .. } = self;
        if group.formed.take_if(|(formed, _)| *formed != epoch(stamp)).is_some() || group.formed.is_none() {
            *buffers = None;
        }
        let is_grouped = group.route(stamp).is_ok_and(|route| !route.group.is_empty());
        buffers.get_or_insert_with(|| ReduceBuffers::new(grad, is_grouped));
    }

    /// Works out the total, unless `superseded` ends first. It stays on the card if one NCCL or RCCL group is the
    /// whole job and the card has room for it.
    pub fn reduce(&mut self, stamp: Stamp, superseded: impl Future<Output = ()>) -> Result<ReduceOutcome> {
        let Self { group, buffers, output, norm: agreed_norm, runtime } = self;
        let buffers = buffers.as_mut().context("the exchange was not prepared")?;
        let reduce = group.with_collective(stamp, async |collective| {
            if collective.is_one_group() && buffers.reserve_output() {
                collective.all_reduce_on_device(buffers).await?;
            } else {
                prepare(output, buffers.values());
                let values = host_floats(output)
                    .map_err(|_| CollectiveError::Protocol("its total is no fp32 buffer"))?;
                collective.all_reduce(stamp.step.0.into(), buffers, values).await?;
            }
            let output_norm = || {
                norm(buffers.device_output().unwrap_or(output))
                    .map_or(f64::NAN, |norm| norm.double_value(&[]))
            };
            *agreed_norm =
                if collective.is_one_group() { Some(collective.share(output_norm).await?) } else { None };
            Ok(())
        });
        let reduced = block_on_unless(runtime, reduce, superseded);
        // The collectives share a stream with the training, and only a new process gets a new one.
        ensure!(
            !group.library.as_ref().is_some_and(|library| library.has_stuck_abort())
                || matches!(buffers.is_idle(), Ok(true)),
            "{} could not abort a reduction, which now blocks the card; set {LIBRARY_VARIABLE}=off if this recurs",
            group.library_name()
        );
        if !matches!(reduced, Some(Ok(()))) {
            self.release_output();
        }
        Ok(reduced)
    }

    /// The result of the last reduction.
    pub fn take_output(&mut self) -> ReducedGrad {
        let on_device = self.buffers.as_mut().and_then(ReduceBuffers::take_output);
        ReducedGrad::new(on_device.unwrap_or_else(|| self.output.shallow_clone()), self.norm.take())
    }

    /// Gives a total that will not be applied back to the card.
    pub fn release_output(&mut self) {
        drop(self.take_output());
    }
}

/// Pinned if `like` is on a card, since every value goes from there and back in each step.
fn prepare(output: &mut Tensor, like: &Tensor) {
    if !output.defined() {
        *output = host_buffer(like.numel() as i64, Kind::Float, like.device()).zero_();
    }
}

impl ProcessGroup {
    pub fn add_peer(&mut self, peer: &Peer) {
        let addresses = peer.addresses.iter().filter_map(|address| address.parse().ok());
        self.mesh.introduce(MemberId(peer.member), addresses.collect());
    }

    fn library_name(&self) -> &'static str {
        if self.vendor == Vendor::Amd { "RCCL" } else { "NCCL" }
    }

    pub fn add_route(&mut self, route: Route) {
        self.routes.push(route);
    }

    fn route(&mut self, stamp: Stamp) -> Result<Route, CollectiveError> {
        let of = |route: &Route| epoch(route.stamp.unwrap_or_default().into());
        self.routes.retain(|route| of(route) >= epoch(stamp));
        self.routes
            .iter()
            .find(|route| of(route) == epoch(stamp))
            .cloned()
            .ok_or(CollectiveError::Protocol("no route was given"))
    }

    /// Runs a reduction through the collective of the stamp's epoch.
    pub async fn with_collective(
        &mut self,
        stamp: Stamp,
        reduce: impl AsyncFnOnce(&mut Collective) -> Result<(), CollectiveError>,
    ) -> Result<(), CollectiveError> {
        let route = self.route(stamp)?;
        let run = async {
            // Taken out, so that one which fails or is abandoned half-way is closed.
            let mut collective = match self.formed.take().filter(|(formed, _)| *formed == epoch(stamp)) {
                Some((_, collective)) => collective,
                None => self.form(&route).await?,
            };
            reduce(&mut collective).await.map(|()| collective)
        };
        let outcome = run.await;
        if let Err(CollectiveError::Library(cause)) = &outcome {
            self.failed = Some((route.group, Some(cause.to_string())));
        }
        self.formed = Some((epoch(stamp), outcome?));
        Ok(())
    }

    async fn form(&mut self, route: &Route) -> Result<Collective, CollectiveError> {
        self.failed.take_if(|(group, _)| *group != route.group);
        if !route.group.is_empty() && self.library.is_none() && self.failed.is_none() {
            match vendor_library::open(self.vendor).map_or(Err("it is turned off".into()), |(_, opened)| {
                opened.map_err(|error| error.to_string())
            }) {
                Ok(library) => self.library = Some(library.into()),
                Err(cause) => self.failed = Some((route.group.clone(), Some(cause))),
            }
        }
        let library = self.library.clone().filter(|_| self.failed.is_none());
        let (collective, relayed) = Collective::form(&self.mesh, route, self.is_compressed, library).await?;
        // Only now is it clear that the cause was no lost rank.
        if let Some(cause) = self.failed.as_mut().and_then(|(_, cause)| cause.take()) {
            let name = self.library_name();
            self.reporter
                .send(Report::Warning(format!("{name} failed ({cause}); its group goes on over streams")));
        }
        relayed.into_iter().for_each(|peer| self.reporter.send(Report::Relayed(peer.0)));
        Ok(collective)
    }
}

/// Waits for something of a peer's, unless `superseded` ends first.
pub fn block_on_unless<T>(
    runtime: &Runtime,
    work: impl Future<Output = T>,
    superseded: impl Future<Output = ()>,
) -> Option<T> {
    let race = async {
        tokio::select! { outcome = work => Some(outcome), () = superseded => None }
    };
    waiting(|| runtime.block_on(race))
}
