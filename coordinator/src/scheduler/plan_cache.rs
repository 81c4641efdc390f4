//! Caches the cost of each memory plan for a workload. Thousands of jobs and devices share a few setups.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use coord_model::ModelSpec;
use coord_model::resources::{Arithmetic, ResourceEstimator, Setup, Workload};
use coord_proto::worker::MemoryPlan;

use crate::lock;

/// A device's setup with the largest micro-batch and no memory savings, which decides every plan's cost.
pub(super) type BaseSetup = Setup;

/// Every combination of the memory savings that do not change results. The last has all of them.
#[derive(Debug)]
pub(super) struct PlanCosts {
    pub all: Vec<PlanCost>,
    pub least_bytes: u64,
}

#[derive(Debug)]
pub(super) struct PlanCost {
    pub plan: MemoryPlan,
    pub work: Arithmetic,
    pub bytes: u64,
}

/// A device's setup and free bytes, and the settings that would make the job fit there.
type CachedProposal = ((BaseSetup, u64), Option<String>);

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
        let cost = |plan: MemoryPlan| {
            let MemoryPlan {
                micro_batch,
                gradient_checkpointing,
                narrow_weights,
                chunked_attention,
                host_optimizer,
                unload_to_decode,
            } = plan;
            let setup = Setup {
                micro_batch,
                gradient_checkpointing,
                narrow_weights,
                chunked_attention,
                host_optimizer,
                unload_to_decode,
                ..base_setup
            };
            PlanCost {
                plan,
                work: self.estimator.arithmetic(&setup),
                bytes: self.estimator.peak_bytes(&setup),
            }
        };
        let compute = || {
            let all: Vec<_> = combinations(base_setup.micro_batch).map(cost).collect();
            Arc::new(PlanCosts { least_bytes: all.iter().map(|cost| cost.bytes).min().unwrap_or(0), all })
        };
        lock(&self.costs).entry(base_setup).or_insert_with(compute).clone()
    }
}

fn combinations(largest_micro_batch: u32) -> impl Iterator<Item = MemoryPlan> {
    let micro_batches =
        std::iter::successors(Some(largest_micro_batch), |&size| (size > 1).then(|| size.div_ceil(2)));
    let plans_for = |micro_batch| {
        (0..32).map(move |bits| MemoryPlan {
            micro_batch,
            gradient_checkpointing: bits & 1 != 0,
            narrow_weights: bits & 2 != 0,
            chunked_attention: bits & 4 != 0,
            host_optimizer: bits & 8 != 0,
            unload_to_decode: bits & 16 != 0,
        })
    };
    // Without gradient checkpointing, the backward pass would keep every upcast weight.
    micro_batches.flat_map(plans_for).filter(|plan| plan.gradient_checkpointing || !plan.narrow_weights)
}
