//! Caches the cost of each memory plan for a workload. Thousands of jobs and devices share a few setups.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use coord_model::ModelSpec;
use coord_model::resources::{Arithmetic, Memory, ResourceEstimator, Setup, Workload};
use coord_proto::worker::MemoryPlan;

use crate::lock;

/// A device's setup with the largest micro-batch and no memory savings, which decides every plan's cost.
pub(super) type BaseSetup = Setup;

/// The share of the weights that is streamed rises in steps of this many percent.
const STREAMED_STEP: usize = 5;

/// Every combination of the memory savings that do not change results. The last has all of them.
#[derive(Debug)]
pub(super) struct PlanCosts {
    pub all: Vec<PlanCost>,
    /// The bytes on the device and on the host of each plan that no other undercuts in both, by rising device bytes.
    pub least: Vec<(u64, u64)>,
}

#[derive(Debug)]
pub(super) struct PlanCost {
    pub plan: MemoryPlan,
    pub work: Arithmetic,
    /// The bytes that a pass reads and writes to decode its weights.
    pub decoding_traffic: f64,
    pub memory: Memory,
    /// The host memory of a GPU's trainer that works alone. A CPU is slow enough to stream from a disk.
    pub host_bytes: u64,
}

/// A device's setup and its free bytes there and on its host, and the advice on making the job fit.
type CachedProposal = ((BaseSetup, u64, u64), String);

#[derive(Debug)]
pub struct PlanCache {
    pub estimator: ResourceEstimator,
    costs: Mutex<HashMap<BaseSetup, Arc<PlanCosts>>>,
    pub(super) last_proposal: Mutex<Option<CachedProposal>>,
}

impl PlanCache {
    pub fn new(spec: Arc<dyn ModelSpec>, workload: Workload) -> Self {
        Self {
            estimator: ResourceEstimator::new(spec, workload),
            costs: Mutex::default(),
            last_proposal: Mutex::default(),
        }
    }

    pub(super) fn costs(&self, base_setup: BaseSetup) -> Arc<PlanCosts> {
        lock(&self.costs).entry(base_setup).or_insert_with(|| Arc::new(self.compute(base_setup))).clone()
    }

    fn compute(&self, base_setup: BaseSetup) -> PlanCosts {
        let (estimator, mut all) = (&self.estimator, Vec::new());
        for resident in combinations(base_setup) {
            let work = estimator.arithmetic(&resident);
            let mut add = |setup: Setup, activations| {
                let memory = estimator.memory(&setup, &activations);
                let host_bytes = if setup.is_host { 0 } else { memory.host + memory.streamed };
                let decoding_traffic = estimator.decoding_traffic(&setup);
                all.push(PlanCost {
                    plan: as_plan(&setup, &memory),
                    work,
                    decoding_traffic,
                    memory,
                    host_bytes,
                });
            };
            add(resident, estimator.activations(&resident));
            if resident.narrow_weights && estimator.has_frozen_weights() {
                let activations = estimator.activations(&Setup { streamed_percent: 100, ..resident });
                for streamed_percent in (0..=100).step_by(STREAMED_STEP).skip(1) {
                    add(Setup { streamed_percent, ..resident }, activations);
                }
            }
        }
        let mut least = Vec::from_iter(all.iter().map(|cost| (cost.memory.device, cost.host_bytes)));
        least.sort_unstable();
        least.dedup_by(|later, earlier| later.1 >= earlier.1);
        PlanCosts { all, least }
    }
}

/// Every setup that streams nothing.
fn combinations(base: BaseSetup) -> impl Iterator<Item = Setup> {
    let micro_batches =
        std::iter::successors(Some(base.micro_batch), |&size| (size > 1).then(|| size.div_ceil(2)));
    let setups_for = move |micro_batch| {
        (0..128).map(move |bits| Setup {
            micro_batch,
            gradient_checkpointing: bits & 1 != 0,
            narrow_weights: bits & 2 != 0,
            chunked_attention: bits & 4 != 0,
            host_optimizer: bits & 8 != 0,
            unload_to_decode: bits & 16 != 0,
            offloaded_activations: bits & 32 != 0,
            blockwise_update: bits & 64 != 0,
            ..base
        })
    };
    micro_batches.flat_map(setups_for).filter(|setup| {
        (!setup.offloaded_activations || setup.gradient_checkpointing && !setup.is_host)
            && (!setup.blockwise_update || setup.gradient_checkpointing && setup.blockwise_batch > 0)
    })
}

fn as_plan(setup: &Setup, memory: &Memory) -> MemoryPlan {
    MemoryPlan {
        micro_batch: setup.micro_batch,
        gradient_checkpointing: setup.gradient_checkpointing,
        narrow_weights: setup.narrow_weights,
        chunked_attention: setup.chunked_attention,
        host_optimizer: setup.host_optimizer,
        unload_to_decode: setup.unload_to_decode,
        streamed_percent: setup.streamed_percent,
        offloaded_activations: setup.offloaded_activations,
        blockwise_update: setup.blockwise_update,
        stream_buffer_bytes: memory.stream_buffer,
        resident_text_bytes: memory.resident_text,
        graphs: false,
    }
}
