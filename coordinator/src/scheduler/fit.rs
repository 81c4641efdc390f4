//! Whether one device can run a job, and the fastest way that it can.

use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;
use coord_job::settings;
use coord_model::resources::Memory;
use coord_proto::v1::{Capability, Precision, PrecisionCheck, Vendor};
use coord_proto::worker::MemoryPlan;
use coord_step::Pace;

use super::pace::pace;
use super::plan_cache::{BaseSetup, PlanCost, PlanCosts};
use super::{Demand, Offer};

/// How much larger rocBLAS's and hipBLASLt's workspaces are than cuBLAS's, for the stream that captures graphs.
const AMD_CAPTURE_BYTES: u64 = 192 << 20;

/// Latent pixels in a pass beyond which a device gets no faster: one 512-pixel image (CPU) or eight (GPU).
const SATURATION: (u64, u64) = (4096, 8 * 4096);
/// Each fallback reloads the model, so one that streams must need at most this fraction of the memory of the one before.
const STREAMED_FALLBACK: f64 = 0.85;

#[derive(Clone, Debug)]
pub struct Fit {
    pub precision: Precision,
    /// The plan to start with, then fallbacks that need ever less memory. Never empty.
    pub memory_plans: Vec<MemoryPlan>,
    /// The predicted peak memory under the first plan.
    pub bytes: u64,
    /// All that the first plan needs, without the device's runtime.
    pub memory: Memory,
    pub pace: Pace,
}

#[derive(Debug, thiserror::Error)]
pub enum FitError {
    #[error("the job's `{0}` leaves it out")]
    Excluded(&'static str),
    #[error("it is rented for another job")]
    RentedForAnother,
    #[error("it has failed this job before")]
    FailedBefore,
    #[error("it is quarantined; `coord agents` says why")]
    Quarantined,
    #[error("it failed its self-test in {0}")]
    Precision(&'static str),
    #[error("{0}")]
    Memory(Shortfall),
}

/// The least memory that a job needs on one device, or on its host.
#[derive(Debug)]
pub struct Shortfall {
    pub needed: u64,
    pub usable: u64,
    is_of_host: bool,
    /// The bytes on the device and on the host of a smaller plan, which the host has no room for.
    with_larger_host: Option<(u64, u64)>,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place = if self.is_of_host { " of host memory" } else { "" };
        write!(formatter, "it needs {}{place} and has {}", ByteSize(self.needed), ByteSize(self.usable))?;
        self.with_larger_host.map_or(Ok(()), |(needed, host)| {
            write!(formatter, " (with {} of host memory it would need {})", ByteSize(host), ByteSize(needed))
        })
    }
}

/// Checks that the job fits at all, which is much cheaper than choosing a plan with [`fit`].
pub(super) fn check_fit<'a>(
    demand: &Demand,
    info: &'a Offer,
) -> Result<(&'a PrecisionCheck, Arc<PlanCosts>), FitError> {
    check_constraints(demand, info)?;
    let check = precision(demand, info)?;
    let costs = demand.plan_cache.costs(base_setup(demand, info, check));
    let (usable, runtime_bytes) = (info.device.usable_bytes, info.runtime_bytes());
    let mut fitting = costs.least.iter().filter(|(bytes, _)| runtime_bytes.saturating_add(*bytes) <= usable);
    let usable_host = info.usable_host_bytes();
    Err(FitError::Memory(match fitting.next_back() {
        Some(&(_, needed)) if needed <= usable_host => return Ok((check, costs)),
        Some(&(_, needed)) => {
            Shortfall { needed, usable: usable_host, is_of_host: true, with_larger_host: None }
        }
        None => {
            let mut plans =
                costs.least.iter().map(|&(bytes, host)| (runtime_bytes.saturating_add(bytes), host));
            let smallest = plans.clone().next().unwrap_or_default();
            let needed = plans.find(|&(_, host)| host <= usable_host).unwrap_or(smallest).0;
            let with_larger_host = Some(smallest).filter(|smallest| smallest.0 < needed / 10 * 9);
            Shortfall { needed, usable, is_of_host: false, with_larger_host }
        }
    }))
}

pub fn fit(demand: &Demand, info: &Offer) -> Result<Fit, FitError> {
    let (check, costs) = check_fit(demand, info)?;
    let slowdown = info.slowdowns.get(&demand.speed_key).copied().unwrap_or(1.0) / info.device.duty;
    let unknown = Capability::default();
    let capability = info.device.capability.as_ref().unwrap_or(&unknown);
    let pace_of = |cost| pace(demand, info, capability, check, cost).slowed(slowdown);
    let bytes_of = |cost: &PlanCost| info.runtime_bytes().saturating_add(cost.memory.device);
    let suits_host = |cost: &&PlanCost| cost.host_bytes <= info.usable_host_bytes();
    let fitting =
        costs.all.iter().filter(suits_host).filter(|cost| bytes_of(cost) <= info.device.usable_bytes);
    let mut ranked = Vec::from_iter(fitting.map(|cost| (pace_of(cost).seconds(demand.batch), cost)));
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.memory.device.cmp(&b.1.memory.device)));

    let first = ranked[0].1;
    let (mut memory_plans, mut least) = (vec![first.plan], first.memory.device);
    for (_, cost) in ranked {
        let bound =
            if cost.plan.streamed_percent > 0 { (STREAMED_FALLBACK * least as f64) as u64 } else { least };
        if cost.memory.device < bound {
            least = cost.memory.device;
            memory_plans.push(cost.plan);
        }
    }
    // The plan with the most savings is the last fallback, for what the prediction misses, such as fp16 falling
    // back to fp32.
    let smallest = costs.all.iter().rev().filter(suits_host).min_by_key(|cost| cost.memory.device);
    let last = [smallest, costs.all.last().filter(suits_host)].into_iter().flatten().map(|cost| cost.plan);
    for plan in last {
        if !memory_plans.contains(&plan) {
            memory_plans.push(plan);
        }
    }
    // Graphs get only memory that is left over, and are the first thing to go if memory runs out.
    let workspaces = if info.device.vendor() == Vendor::Amd { AMD_CAPTURE_BYTES } else { 0 };
    let with_graphs = bytes_of(first).saturating_add(first.memory.graphs + workspaces);
    let has_graphs =
        capability.graphs && first.plan.suits_graphs() && with_graphs <= info.device.usable_bytes;
    if has_graphs {
        memory_plans.insert(0, MemoryPlan { graphs: true, ..first.plan });
    }
    Ok(Fit {
        precision: check.precision(),
        memory_plans,
        bytes: if has_graphs { with_graphs } else { bytes_of(first) },
        memory: first.memory,
        pace: pace_of(first),
    })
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
    } else if info.rented_for.is_some() && info.rented_for != demand.history.renting_job {
        Err(FitError::RentedForAnother)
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
        is_fp16: check.precision() == Precision::Fp16,
        fused_attention: check.fused_attention,
        is_host: info.is_cpu(),
        is_shared: demand.may_be_shared(),
        blockwise_batch: u32::from(demand.may_update_blockwise()) * demand.batch * demand.images_per_slot,
        micro_batch: useful.min(demand.batch * demand.images_per_slot),
        ..Default::default()
    }
}
