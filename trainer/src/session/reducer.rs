//! All-reduces this worker's gradient with those of the other members.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use coord_collective::{Collective, CollectiveError, Device, LIBRARY_VARIABLE, Library, Mesh, Route};
use coord_proto::v1::Vendor;
use coord_proto::worker::report::Body as Report;
use coord_proto::worker::{Open, Peer};
use coord_step::{Epoch, MemberId, Stamp, Term};
use tch::{Kind, Tensor};
use tokio::runtime::Runtime;

use super::early_reduce::EarlyReduce;
use super::pipes::Reporter;
use crate::buckets::{Bucket, buckets};
use crate::parameters::Parameters;
use crate::state::{ReducedGrad, norm};
use crate::torch::{ReduceBuffers, host_buffer, host_floats};
use crate::vendor_library;
use crate::watchdog::waiting;

/// The sum of all members' losses. `None` if the all-reduce was cancelled.
pub type ReduceOutcome = Option<Result<f64, CollectiveError>>;

pub struct Reducer {
    /// While there is one, it has the group's collective and the use of `output`.
    pub early: Option<EarlyReduce>,
    pub group: ProcessGroup,
    /// Declared after `group`, so that NCCL or RCCL has stopped using the buffers when they are dropped.
    buffers: Option<ReduceBuffers>,
    /// The all-reduce output in host memory. It is allocated on first use.
    pub output: Tensor,
    /// The last output's norm, if the group shared one. Different GPUs would each sum it in another order.
    norm: Option<f64>,
    pub runtime: Runtime,
}

/// This worker's connections to the other members.
pub struct ProcessGroup {
    pub mesh: Mesh,
    routes: Vec<Route>,
    formed: Option<((Term, Epoch), Collective)>,
    is_compressed: bool,
    vendor: Vendor,
    library: Option<Arc<Library>>,
    /// The ranks of a group in which NCCL or RCCL failed, and the cause. The library is retried once the ranks change.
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
        Ok(Some(Self { early: None, group, buffers: None, output: Tensor::new(), norm: None, runtime }))
    }

    pub fn prepare_output(&mut self, like: &Tensor) {
        prepare(&mut self.output, like);
    }

    pub fn has_buckets(&mut self, stamp: Stamp) -> bool {
        self.group.bucket_count(stamp) > 1
    }

    /// Begins the step's all-reduce before its last pass, if the members are connected. The route must have buckets.
    pub fn start_early(&mut self, stamp: Stamp, parameters: &Parameters) {
        let count = self.group.bucket_count(stamp);
        if let Some((_, collective)) = self.group.formed.take_if(|(formed, _)| *formed == epoch(stamp)) {
            let tensors = [&parameters.grad, &self.output].map(Tensor::shallow_clone);
            self.early = Some(EarlyReduce::start(
                &self.runtime,
                collective,
                stamp,
                buckets(parameters, count),
                tensors,
            ));
        }
    }

    /// Allocates the buffers that [`Self::reduce`] needs.
    pub fn prepare(&mut self, stamp: Stamp, grad: Tensor) {
        if self.early.is_some() {
            return;
        }
        let Self { group, buffers, .. } = self;
        if group.formed.take_if(|(formed, _)| *formed != epoch(stamp)).is_some() || group.formed.is_none() {
            *buffers = None;
        }
        let is_grouped = group.route(stamp).is_ok_and(|route| !route.group.is_empty());
        buffers.get_or_insert_with(|| ReduceBuffers::new(grad, is_grouped));
    }

    /// Runs the all-reduce, unless `superseded` completes first. The output stays on the GPU if one NCCL or RCCL group
    /// is the whole job and the GPU has room for it.
    pub fn reduce(
        &mut self,
        stamp: Stamp,
        loss: f64,
        parameters: &Parameters,
        superseded: impl Future<Output = ()>,
    ) -> Result<ReduceOutcome> {
        let Self { early, group, buffers, output, norm: agreed_norm, runtime } = self;
        if let Some(mut early) = early.take() {
            let has_ended = block_on_unless(runtime, early.send_rest(loss), superseded).is_some();
            let outcome = early.outcome().filter(|_| has_ended);
            let keep = |collective| *group.formed.insert((epoch(stamp), collective)).1.loss();
            return Ok(outcome.map(|ended| ended.map(keep)));
        }
        let count = group.bucket_count(stamp);
        let buffers = buffers.as_mut().context("the all-reduce was not prepared")?;
        let reduce = group.with_collective(stamp, loss, async |collective| {
            if collective.is_one_group() && buffers.reserve_output() {
                collective.all_reduce_on_device(buffers).await?;
            } else {
                prepare(output, buffers.values());
                let values = host_floats(output)
                    .map_err(|_| CollectiveError::Protocol("its output is not an fp32 buffer"))?;
                if count > 1 {
                    buffers.copy_sum(values);
                    for (number, Bucket { values: range, .. }) in
                        buckets(parameters, count).into_iter().enumerate()
                    {
                        let part = &mut values[range.start as usize..range.end as usize];
                        collective.all_reduce_bucket(stamp.step.0.into(), number, part, loss).await?;
                    }
                } else {
                    collective.all_reduce(stamp.step.0.into(), buffers, values).await?;
                }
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
        // The collectives share a CUDA stream with training, and only a new process gets a new one.
        ensure!(
            !group.library.as_ref().is_some_and(|library| library.has_stuck_abort())
                || matches!(buffers.is_idle(), Ok(true)),
            "{} could not abort a reduction, which now blocks the GPU; set {LIBRARY_VARIABLE}=off if this recurs",
            group.library_name()
        );
        if !matches!(reduced, Some(Ok(_))) {
            self.release_output();
        }
        Ok(reduced)
    }

    /// The result of the last reduction.
    pub fn take_output(&mut self) -> ReducedGrad {
        let on_device = self.buffers.as_mut().and_then(ReduceBuffers::take_output);
        ReducedGrad::new(on_device.unwrap_or_else(|| self.output.shallow_clone()), self.norm.take())
    }

    /// Frees the GPU memory of an output that will not be applied.
    pub fn release_output(&mut self) {
        drop(self.take_output());
    }
}

/// Allocates `output`. It is pinned if `like` is on a GPU, since every value is copied both ways in each step.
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

    fn bucket_count(&mut self, stamp: Stamp) -> u32 {
        self.route(stamp).map_or(1, |route| route.buckets)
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

    /// Runs `reduce` with the collective of the stamp's epoch, which is formed if need be. Returns the summed loss.
    pub async fn with_collective(
        &mut self,
        stamp: Stamp,
        loss: f64,
        reduce: impl AsyncFnOnce(&mut Collective) -> Result<(), CollectiveError>,
    ) -> Result<f64, CollectiveError> {
        let route = self.route(stamp)?;
        let run = async {
            // Take the collective out, so that it is closed if it fails or is cancelled half-way.
            let mut collective = match self.formed.take().filter(|(formed, _)| *formed == epoch(stamp)) {
                Some((_, collective)) => collective,
                None => self.form(&route).await?,
            };
            *collective.loss() = loss;
            reduce(&mut collective).await.map(|()| collective)
        };
        let outcome = run.await;
        if let Err(CollectiveError::Library(cause)) = &outcome {
            self.failed = Some((route.group, Some(cause.to_string())));
        }
        Ok(*self.formed.insert((epoch(stamp), outcome?)).1.loss())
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
        // Warn only now, when it is clear that the cause was not a lost rank.
        if let Some(cause) = self.failed.as_mut().and_then(|(_, cause)| cause.take()) {
            let name = self.library_name();
            self.reporter
                .send(Report::Warning(format!("{name} failed ({cause}); its group goes on over streams")));
        }
        relayed.into_iter().for_each(|peer| self.reporter.send(Report::Relayed(peer.0)));
        Ok(collective)
    }
}

/// Blocks on `work`, which depends on a peer. Returns `None` if `superseded` completes first.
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
