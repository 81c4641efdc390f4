//! A workload's needs, with the answers kept: thousands of jobs and devices ask the same few questions.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use coord_model::resources::{Arithmetic, ResourceEstimator, Setup, Workload};
use coord_proto::worker::MemoryPlan;

use crate::lock;

/// What tells one device from another, as far as needs go: its setup with the largest micro-batch
/// and no savers.
pub(super) type Basis = Setup;

/// Every combination of the savers that leave the mathematics alone, ending with all of them.
#[derive(Debug)]
pub(super) struct Ways {
    pub all: Vec<Way>,
    pub least_bytes: u64,
}

#[derive(Debug)]
pub(super) struct Way {
    pub savers: MemoryPlan,
    pub work: Arithmetic,
    pub bytes: u64,
}

/// A device with so many bytes of room, and the settings that would make the job fit there.
type Proposed = ((Basis, u64), Option<String>);

#[derive(Debug)]
pub struct Reckoning {
    pub needs: ResourceEstimator,
    ways: Mutex<HashMap<Basis, Arc<Ways>>>,
    pub(super) last_proposal: Mutex<Option<Proposed>>,
}

impl Reckoning {
    pub fn new(workload: Workload) -> Self {
        Self {
            needs: ResourceEstimator::new(workload),
            ways: Mutex::default(),
            last_proposal: Mutex::default(),
        }
    }

    pub(super) fn ways(&self, basis: Basis) -> Arc<Ways> {
        let way = |savers: MemoryPlan| {
            let MemoryPlan {
                micro_batch,
                gradient_checkpointing,
                narrow_weights,
                chunked_attention,
                host_optimizer,
                unload_to_decode,
            } = savers;
            let setup = Setup {
                micro_batch,
                gradient_checkpointing,
                narrow_weights,
                chunked_attention,
                host_optimizer,
                unload_to_decode,
                ..basis
            };
            Way { savers, work: self.needs.arithmetic(&setup), bytes: self.needs.peak_bytes(&setup) }
        };
        let reckon = || {
            let all: Vec<_> = combinations(basis.micro_batch).map(way).collect();
            Arc::new(Ways { least_bytes: all.iter().map(|way| way.bytes).min().unwrap_or(0), all })
        };
        lock(&self.ways).entry(basis).or_insert_with(reckon).clone()
    }
}

fn combinations(largest_micro_batch: u32) -> impl Iterator<Item = MemoryPlan> {
    let micro_batches =
        std::iter::successors(Some(largest_micro_batch), |&size| (size > 1).then(|| size.div_ceil(2)));
    let with_savers = |micro_batch| {
        (0..32).map(move |bits| MemoryPlan {
            micro_batch,
            gradient_checkpointing: bits & 1 != 0,
            narrow_weights: bits & 2 != 0,
            chunked_attention: bits & 4 != 0,
            host_optimizer: bits & 8 != 0,
            unload_to_decode: bits & 16 != 0,
        })
    };
    // Without recomputing, the backward pass would keep every widened weight.
    micro_batches
        .flat_map(with_savers)
        .filter(|savers| savers.gradient_checkpointing || !savers.narrow_weights)
}
