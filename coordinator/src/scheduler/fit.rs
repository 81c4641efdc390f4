//! Whether one device can run a job, and the fastest way that it can.

use std::sync::Arc;

use bytesize::ByteSize;
use coord_job::settings;
use coord_proto::v1::{Precision, PrecisionCheck, Vendor};
use coord_proto::worker::MemoryPlan;
use coord_step::Pace;

use super::plan_cache::{BaseSetup, PlanCost, PlanCosts};
use super::{Demand, Offer};

/// Latent pixels in a pass beyond which a device gets no faster: one 512-pixel image (CPU) or eight (GPU).
const SATURATION: (u64, u64) = (4096, 8 * 4096);

#[derive(Clone, Debug)]
pub struct Fit {
    pub precision: Precision,
    /// The plan to start with, then fallbacks that need ever less memory. Never empty.
    pub memory_plans: Vec<MemoryPlan>,
    /// The predicted peak memory under the first plan.
    pub bytes: u64,
    pub pace: Pace,
}

#[derive(Debug, thiserror::Error)]
pub enum FitError {
    #[error("the job's `{0}` leaves it out")]
    Excluded(&'static str),
    #[error("it has failed this job before")]
    FailedBefore,
    #[error("it is quarantined; `coord agents` says why")]
    Quarantined,
    #[error("it failed its self-test in {0}")]
    Precision(&'static str),
    #[error("the job needs {} there, and it has {}", ByteSize(*needed), ByteSize(*usable))]
    Memory { needed: u64, usable: u64 },
}

struct TimedPlan {
    plan: MemoryPlan,
    bytes: u64,
    pace: Pace,
    seconds: f64,
}

/// Checks that the job fits at all, which is much cheaper than choosing a plan with [`fit`].
pub(super) fn check_fit<'a>(
    demand: &Demand,
    info: &'a Offer,
) -> Result<(&'a PrecisionCheck, Arc<PlanCosts>), FitError> {
    check_constraints(demand, info)?;
    let check = precision(demand, info)?;
    let costs = demand.plan_cache.costs(base_setup(demand, info, check));
    let (needed, usable) = (info.runtime_bytes().saturating_add(costs.least_bytes), info.device.usable_bytes);
    if needed <= usable { Ok((check, costs)) } else { Err(FitError::Memory { needed, usable }) }
}

pub fn fit(demand: &Demand, info: &Offer) -> Result<Fit, FitError> {
    let (check, costs) = check_fit(demand, info)?;
    let slowdown = info.slowdowns.get(&demand.speed_key).copied().unwrap_or(1.0) / info.device.duty;
    let mut ranked: Vec<_> =
        costs.all.iter().map(|cost| timed_plan(demand, info, check, cost, slowdown)).collect();
    ranked.sort_by(|a, b| a.seconds.total_cmp(&b.seconds).then(a.bytes.cmp(&b.bytes)));

    let first = ranked.iter().position(|option| option.bytes <= info.device.usable_bytes).unwrap_or_default();
    let TimedPlan { plan, bytes, pace, .. } = ranked[first];
    let (mut memory_plans, mut least) = (vec![plan], bytes);
    for option in &ranked[first..] {
        if option.bytes < least {
            least = option.bytes;
            memory_plans.push(option.plan);
        }
    }
    // The plan with every saving is the last fallback, for what the prediction misses, such as fp16 falling
    // back to fp32.
    memory_plans.extend(
        costs.all.last().map(|cost| cost.plan).filter(|smallest| memory_plans.last() != Some(smallest)),
    );
    Ok(Fit { precision: check.precision(), memory_plans, bytes, pace })
}

fn check_constraints(demand: &Demand, info: &Offer) -> Result<(), FitError> {
    let wanted = &demand.cluster;
    let is_its_vendor = |vendor: &settings::Vendor| match vendor {
        settings::Vendor::Nvidia => info.device.vendor() == Vendor::Nvidia,
        settings::Vendor::Amd => info.device.vendor() == Vendor::Amd,
        settings::Vendor::Cpu => info.is_cpu(),
    };
    if !info.device.set_aside.is_empty() {
        Err(FitError::Quarantined)
    } else if demand.history.excluded.contains(&info.key) {
        Err(FitError::FailedBefore)
    } else if !wanted.vendors.is_empty() && !wanted.vendors.iter().any(is_its_vendor) {
        Err(FitError::Excluded("vendors"))
    } else if !wanted.agents.is_empty() && !wanted.agents.contains(&info.key.agent) {
        Err(FitError::Excluded("agents"))
    } else if wanted.min_memory.is_some_and(|least| info.device.usable_bytes < least.0) {
        Err(FitError::Excluded("min_memory"))
    } else {
        Ok(())
    }
}

/// Under `auto` a GPU takes bf16, which cannot overflow, unless it is much slower there than in
/// fp16. It takes neither if they are much slower than fp32. Among those that are fast enough, one with
/// fused attention comes first: cards that emulate bf16 have no fused kernel for it. A CPU keeps to fp32.
pub(super) fn precision<'a>(demand: &Demand, info: &'a Offer) -> Result<&'a PrecisionCheck, FitError> {
    let working = |precision: Precision| {
        let mut checks = info.device.capability.iter().flat_map(|capability| capability.working());
        checks.find(|check| check.precision() == precision).ok_or(FitError::Precision(precision.name()))
    };
    match demand.precision {
        settings::Precision::Bf16 => working(Precision::Bf16),
        settings::Precision::Fp16 => working(Precision::Fp16),
        settings::Precision::Auto if !info.is_cpu() => {
            let checks = [Precision::Bf16, Precision::Fp16, Precision::Fp32].map(working);
            let fastest = checks.iter().flatten().map(|check| check.flops).fold(0.0, f64::max);
            checks
                .into_iter()
                .flatten()
                .filter(|check| check.flops >= 0.7 * fastest)
                .min_by_key(|check| !check.fused_attention)
                .ok_or(FitError::Precision("fp32"))
        }
        settings::Precision::Auto | settings::Precision::Fp32 => working(Precision::Fp32),
    }
}

pub(super) fn base_setup(demand: &Demand, info: &Offer, check: &PrecisionCheck) -> BaseSetup {
    let saturation = if info.is_cpu() { SATURATION.0 } else { SATURATION.1 };
    let useful = (saturation / demand.plan_cache.estimator.latent_pixels().max(1)).max(1) as u32;
    BaseSetup {
        compute_bytes: if check.precision() == Precision::Fp32 { 4 } else { 2 },
        fused_attention: check.fused_attention,
        is_host: info.is_cpu(),
        is_shared: demand.may_be_shared(),
        micro_batch: useful.min(demand.batch * demand.images_per_slot),
        ..Default::default()
    }
}

fn timed_plan(
    demand: &Demand,
    info: &Offer,
    check: &PrecisionCheck,
    cost: &PlanCost,
    slowdown: f64,
) -> TimedPlan {
    let PlanCost { plan, ref work, bytes } = *cost;
    let seconds_per_operation = info.device.capability.as_ref().map_or(0.0, |own| own.seconds_per_operation);
    let passes_per_slot = demand.images_per_slot.div_ceil(plan.micro_batch);
    let pace = Pace {
        seconds_per_slot: f64::from(demand.images_per_slot) * work.flops_per_image
            / (work.efficiency * check.flops),
        seconds_per_pass: f64::from(passes_per_slot) * work.operations_per_pass * seconds_per_operation,
        slots_per_pass: (plan.micro_batch / demand.images_per_slot).max(1),
    };
    // Each saving copies data, which the FLOP count leaves out. These fractions of the time keep any from
    // being free.
    let overheads = [
        (plan.narrow_weights, 0.03),
        (plan.host_optimizer, 0.02),
        (plan.unload_to_decode, 0.01),
        (plan.chunked_attention, 0.01),
    ];
    let overhead: f64 = overheads.into_iter().filter_map(|(on, overhead)| on.then_some(overhead)).sum();
    let pace = pace.slowed((1.0 + overhead) * slowdown);
    let bytes = info.runtime_bytes().saturating_add(bytes);
    TimedPlan { plan, bytes, pace, seconds: pace.seconds(demand.batch) }
}
