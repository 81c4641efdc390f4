//! Whether one device can run a job, and the fastest way that it can.

use std::sync::Arc;

use bytesize::ByteSize;
use coord_job::settings;
use coord_proto::v1::{Precision, PrecisionCheck, Vendor};
use coord_proto::worker::MemoryPlan;
use coord_step::Pace;

use super::reckoning::{Basis, Way, Ways};
use super::{Demand, Offer};

/// Latents in a pass beyond which a device gets no faster: one 512-pixel image, or eight.
const SATURATION: (u64, u64) = (4096, 8 * 4096);
/// The part of the self-test's speed that whole networks reach on a CPU and on a GPU, before any has been
/// measured. A GPU's matrix units wait for the norms and activations, which only move memory.
const EFFICIENCY: (f64, f64) = (0.7, 0.35);

#[derive(Clone, Debug)]
pub struct Fit {
    pub precision: Precision,
    /// The savers to start with, then ever thriftier ones. Never empty.
    pub memory_plans: Vec<MemoryPlan>,
    /// The predicted peak with the first of them.
    pub bytes: u64,
    pub pace: Pace,
}

#[derive(Debug, thiserror::Error)]
pub enum Misfit {
    #[error("the job's `{0}` leaves it out")]
    Excluded(&'static str),
    #[error("it has failed this job before")]
    Shunned,
    #[error("it is set aside; `coord agents` says why")]
    Quarantine,
    #[error("it failed its self-test in {0}")]
    Precision(&'static str),
    #[error("the job needs {} there, and it has {}", ByteSize(*needed), ByteSize(*usable))]
    Memory { needed: u64, usable: u64 },
}

struct Rung {
    savers: MemoryPlan,
    bytes: u64,
    pace: Pace,
    seconds: f64,
}

/// Whether the job fits at all, which is far quicker to tell than how.
pub(super) fn suits<'a>(
    demand: &Demand,
    offer: &'a Offer,
) -> Result<(&'a PrecisionCheck, Arc<Ways>), Misfit> {
    admit(demand, offer)?;
    let check = precision(demand, offer)?;
    let ways = demand.reckoning.ways(basis(demand, offer, check));
    let (needed, usable) =
        (offer.runtime_bytes().saturating_add(ways.least_bytes), offer.device.usable_bytes);
    if needed <= usable { Ok((check, ways)) } else { Err(Misfit::Memory { needed, usable }) }
}

pub fn fit(demand: &Demand, offer: &Offer) -> Result<Fit, Misfit> {
    let (check, ways) = suits(demand, offer)?;
    let slowdown = offer.slowdowns.get(&demand.kind).copied().unwrap_or(1.0) / offer.device.duty;
    let mut rungs: Vec<_> = ways.all.iter().map(|way| rung(demand, offer, check, way, slowdown)).collect();
    rungs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds).then(a.bytes.cmp(&b.bytes)));

    let first = rungs.iter().position(|rung| rung.bytes <= offer.device.usable_bytes).unwrap_or_default();
    let Rung { savers, bytes, pace, .. } = rungs[first];
    let (mut memory_plans, mut least) = (vec![savers], bytes);
    for rung in &rungs[first..] {
        if rung.bytes < least {
            least = rung.bytes;
            memory_plans.push(rung.savers);
        }
    }
    // For what the prediction does not foresee, such as fp16 giving way to fp32.
    memory_plans.extend(
        ways.all.last().map(|way| way.savers).filter(|thriftiest| memory_plans.last() != Some(thriftiest)),
    );
    Ok(Fit { precision: check.precision(), memory_plans, bytes, pace })
}

fn admit(demand: &Demand, offer: &Offer) -> Result<(), Misfit> {
    let wanted = &demand.cluster;
    let is_its_vendor = |vendor: &settings::Vendor| match vendor {
        settings::Vendor::Nvidia => offer.device.vendor() == Vendor::Nvidia,
        settings::Vendor::Amd => offer.device.vendor() == Vendor::Amd,
        settings::Vendor::Cpu => offer.is_cpu(),
    };
    if !offer.device.set_aside.is_empty() {
        Err(Misfit::Quarantine)
    } else if demand.history.shunned.contains(&offer.key) {
        Err(Misfit::Shunned)
    } else if !wanted.vendors.is_empty() && !wanted.vendors.iter().any(is_its_vendor) {
        Err(Misfit::Excluded("vendors"))
    } else if !wanted.agents.is_empty() && !wanted.agents.contains(&offer.key.agent) {
        Err(Misfit::Excluded("agents"))
    } else if wanted.min_memory.is_some_and(|least| offer.device.usable_bytes < least.0) {
        Err(Misfit::Excluded("min_memory"))
    } else {
        Ok(())
    }
}

/// Under `auto` a GPU takes bf16, which cannot overflow, unless it is much slower there than in
/// fp16. It takes neither if they are much slower than fp32. Among those that are fast enough, one with
/// fused attention comes first: cards that emulate bf16 have no fused kernel for it. A CPU keeps to fp32.
pub(super) fn precision<'a>(demand: &Demand, offer: &'a Offer) -> Result<&'a PrecisionCheck, Misfit> {
    let working = |precision: Precision| {
        let mut checks = offer.device.capability.iter().flat_map(|capability| capability.working());
        checks.find(|check| check.precision() == precision).ok_or(Misfit::Precision(precision.name()))
    };
    match demand.precision {
        settings::Precision::Bf16 => working(Precision::Bf16),
        settings::Precision::Fp16 => working(Precision::Fp16),
        settings::Precision::Auto if !offer.is_cpu() => {
            let checks = [Precision::Bf16, Precision::Fp16, Precision::Fp32].map(working);
            let fastest = checks.iter().flatten().map(|check| check.flops).fold(0.0, f64::max);
            checks
                .into_iter()
                .flatten()
                .filter(|check| check.flops >= 0.7 * fastest)
                .min_by_key(|check| !check.fused_attention)
                .ok_or(Misfit::Precision("fp32"))
        }
        settings::Precision::Auto | settings::Precision::Fp32 => working(Precision::Fp32),
    }
}

pub(super) fn basis(demand: &Demand, offer: &Offer, check: &PrecisionCheck) -> Basis {
    let saturation = if offer.is_cpu() { SATURATION.0 } else { SATURATION.1 };
    let useful = (saturation / demand.reckoning.needs.latent_pixels().max(1)).max(1) as u32;
    Basis {
        compute_bytes: if check.precision() == Precision::Fp32 { 4 } else { 2 },
        fused_attention: check.fused_attention,
        is_host: offer.is_cpu(),
        is_shared: demand.may_be_shared(),
        micro_batch: useful.min(demand.batch * demand.images_per_slot),
        ..Default::default()
    }
}

fn rung(demand: &Demand, offer: &Offer, check: &PrecisionCheck, way: &Way, slowdown: f64) -> Rung {
    let Way { savers, ref work, bytes } = *way;
    let seconds_per_operation = offer.device.capability.as_ref().map_or(0.0, |own| own.seconds_per_operation);
    let passes_per_slot = demand.images_per_slot.div_ceil(savers.micro_batch);
    let efficiency = if offer.is_cpu() { EFFICIENCY.0 } else { EFFICIENCY.1 };
    let pace = Pace {
        seconds_per_slot: f64::from(demand.images_per_slot) * work.flops_per_image
            / (efficiency * check.flops),
        seconds_per_pass: f64::from(passes_per_slot) * work.operations_per_pass * seconds_per_operation,
        slots_per_pass: (savers.micro_batch / demand.images_per_slot).max(1),
    };
    // Copies that the arithmetic does not count, so that no saver is free.
    let tolls = [
        (savers.narrow_weights, 0.03),
        (savers.host_optimizer, 0.02),
        (savers.unload_to_decode, 0.01),
        (savers.chunked_attention, 0.01),
    ];
    let toll: f64 = tolls.into_iter().filter_map(|(on, toll)| on.then_some(toll)).sum();
    let pace = pace.slowed((1.0 + toll) * slowdown);
    let bytes = offer.runtime_bytes().saturating_add(bytes);
    Rung { savers, bytes, pace, seconds: pace.seconds(demand.batch) }
}
