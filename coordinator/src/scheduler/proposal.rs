//! The mildest changes to a job's settings that would make it fit on a device. They are proposed, never applied.

use std::sync::Arc;

use coord_job::settings::{Cluster, Count, FrozenWeights, SyncMode, Workers};
use coord_model::resources::{OptimizerSize, Workload};

use super::fit::{base_setup, check_fit, precision};
use super::{Demand, Offer, PlanCache};
use crate::lock;

/// What a proposal can change of a job.
#[derive(Clone, PartialEq)]
struct Draft {
    workload: Workload,
    cluster: Cluster,
}

/// A line for job.toml, and its effect. It has none where it does not apply.
type Change = (&'static str, fn(&mut Draft));

const ONE_WORKER: &str = "workers = 1";

/// The mildest first. int8 is as small as fp8 and closer to the original, so fp8 is not among them.
const CHANGES: [Change; 8] = [
    (ONE_WORKER, |draft| {
        if draft.workload.trainable.is_full() && draft.cluster.workers == Workers::Auto {
            draft.cluster.workers = Workers::Exactly(Count::of::<1>());
        }
    }),
    ("tiled_vae = true", |draft| draft.workload.tiled_vae = true),
    ("frozen_weights = \"fp16\"", |Draft { workload, .. }| {
        if workload.weight_bits.blocks.max(workload.weight_bits.text_encoder) > 16.0 {
            round(workload, FrozenWeights::Fp16, &[FrozenWeights::Saved]);
        }
    }),
    ("optimizer = \"adamw8bit\"", |draft| {
        if draft.workload.optimizer != OptimizerSize::Factored {
            draft.workload.optimizer = OptimizerSize::BytesPerParameter(2);
        }
    }),
    ("trained_weights = \"bf16\"", |draft| {
        if draft.workload.trainable.is_full() && draft.cluster.sync != SyncMode::Local {
            draft.workload.parameter_bytes = 2;
        }
    }),
    ("frozen_weights = \"int8\"", |Draft { workload, .. }| {
        round(
            workload,
            FrozenWeights::Int8,
            &[FrozenWeights::Saved, FrozenWeights::Fp16, FrozenWeights::Bf16],
        )
    }),
    ("frozen_weights = \"nf4\"", |draft| draft.workload.frozen_weights = FrozenWeights::Nf4),
    ("optimizer = \"adafactor\"", |draft| draft.workload.optimizer = OptimizerSize::Factored),
];

fn round(workload: &mut Workload, rounding: FrozenWeights, milder: &[FrozenWeights]) {
    if milder.contains(&workload.frozen_weights) {
        workload.frozen_weights = rounding;
    }
}

pub(super) fn cached_proposal(demand: &Demand, info: &Offer) -> Option<String> {
    let room = info.device.usable_bytes.saturating_sub(info.runtime_bytes());
    let question = (base_setup(demand, info, precision(demand, info).ok()?), room, info.usable_host_bytes());
    let mut last = lock(&demand.plan_cache.last_proposal);
    last.take_if(|(asked, _)| *asked != question);
    Some(last.get_or_insert_with(|| (question, proposal(demand, info))).1.clone())
}

/// The mildest changes that would fit, at the highest resolution where any would. If none would, it says how near they come.
fn proposal(demand: &Demand, info: &Offer) -> String {
    let estimator = &demand.plan_cache.estimator;
    let asked = estimator.workload.size;
    let original = Draft { workload: estimator.workload.clone(), cluster: demand.cluster.clone() };
    let check = |size, changes: &[&Change]| {
        let mut draft = original.clone();
        draft.workload.size = size;
        // Samples are generated at the training resolution unless they have a size of their own.
        draft.workload.generated_size =
            draft.workload.generated_size.map(|own| if own == asked { size } else { own });
        changes.iter().for_each(|(_, change)| change(&mut draft));
        let plan_cache = Arc::new(PlanCache::new(estimator.spec.clone(), draft.workload));
        check_fit(&Demand { plan_cache, cluster: draft.cluster, ..demand.clone() }, info).map(drop)
    };
    let has_effect = |(_, change): &&Change| {
        let mut draft = original.clone();
        change(&mut draft);
        draft != original
    };
    let mut changes = Vec::from_iter(CHANGES.iter().filter(has_effect));
    let smaller = |eighths: u32| [asked.0, asked.1].map(|side| (side * eighths / 8 / 64 * 64).max(64)).into();
    let mut sizes = [asked, smaller(7), smaller(6), smaller(5), smaller(4)].into_iter();
    let mut least = String::new();
    let Some(size) =
        sizes.find(|&size| check(size, &changes).map_err(|error| least = error.to_string()).is_ok())
    else {
        return format!(
            "No setting would make it fit: with every one that saves memory, and half the resolution, {least}. Free more \
             memory, raise any --memory or --ram, or use a larger device"
        );
    };
    // Leaves out each change that the others make unnecessary, the harshest first.
    for position in (0..changes.len()).rev() {
        let removed = changes.remove(position);
        if check(size, &changes).is_err() {
            changes.insert(position, removed);
        }
    }
    let mut lines =
        Vec::from_iter(changes.iter().map(|(line, _)| line.to_string()).filter(|line| line != ONE_WORKER));
    let one_worker = (lines.len() < changes.len()).then(|| format!("{ONE_WORKER} under [cluster]"));
    lines.extend((size != asked).then(|| format!("resolution = [{}, {}]", size.0, size.1)));
    let under_train = (!lines.is_empty()).then(|| format!("{} under [train]", lines.join(" and ")));
    format!("It would fit with {}", Vec::from_iter(under_train.into_iter().chain(one_worker)).join(", and "))
}
