//! Whether one device can run a job, and the fastest way that it can.

use bytesize::ByteSize;
use coord_job::settings;
use coord_model::needs::{Needs, Setup};
use coord_proto::v1::{Precision, PrecisionCheck, Vendor};
use coord_proto::worker::Savers;
use coord_step::Pace;

use super::{Demand, Offer};

/// Latents in a pass beyond which a device gets no faster: one 512-pixel picture, or eight.
const SATURATION: (u64, u64) = (4096, 8 * 4096);
/// The part of the self-test's speed that whole networks reach, before any has been measured.
const EFFICIENCY: f64 = 0.7;

#[derive(Clone, Debug)]
pub struct Fit {
    pub precision: Precision,
    /// The savers to start with, then ever thriftier ones. Never empty.
    pub ladder: Vec<Savers>,
    /// The predicted peak with the first of them.
    pub bytes: u64,
    pub pace: Pace,
}

#[derive(Debug, thiserror::Error)]
pub enum Misfit {
    #[error("the job's `{0}` leaves it out")]
    Excluded(&'static str),
    #[error("it failed its self-test in {0}")]
    Precision(&'static str),
    #[error("the job needs {} there, and it has {}", ByteSize(*needed), ByteSize(*usable))]
    Memory { needed: u64, usable: u64 },
}

struct Rung {
    savers: Savers,
    bytes: u64,
    pace: Pace,
    seconds: f64,
}

pub fn fit(demand: &Demand, offer: &Offer) -> Result<Fit, Misfit> {
    admit(demand, offer)?;
    let check = precision(demand, offer)?;
    let mut rungs: Vec<_> = ways(demand, offer).map(|savers| rung(demand, offer, check, savers)).collect();
    rungs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds).then(a.bytes.cmp(&b.bytes)));

    let usable = offer.device.usable_bytes;
    let Some(first) = rungs.iter().position(|rung| rung.bytes <= usable) else {
        return Err(Misfit::Memory {
            needed: rungs.iter().map(|rung| rung.bytes).min().unwrap_or(0),
            usable,
        });
    };
    let Rung { savers, bytes, pace, .. } = rungs[first];
    let (mut ladder, mut least) = (vec![savers], bytes);
    for rung in &rungs[first..] {
        if rung.bytes < least {
            least = rung.bytes;
            ladder.push(rung.savers);
        }
    }
    // For what the prediction does not foresee, such as fp16 giving way to fp32.
    ladder.extend(ways(demand, offer).last().filter(|thriftiest| ladder.last() != Some(thriftiest)));
    Ok(Fit { precision: check.precision(), ladder, bytes, pace })
}

fn admit(demand: &Demand, offer: &Offer) -> Result<(), Misfit> {
    let wanted = &demand.cluster;
    let is_its_vendor = |vendor: &settings::Vendor| match vendor {
        settings::Vendor::Nvidia => offer.device.vendor() == Vendor::Nvidia,
        settings::Vendor::Amd => offer.device.vendor() == Vendor::Amd,
        settings::Vendor::Cpu => offer.is_cpu(),
    };
    if !wanted.vendors.is_empty() && !wanted.vendors.iter().any(is_its_vendor) {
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
/// fp16. It takes neither if they are much slower than fp32. A CPU keeps to fp32.
fn precision<'a>(demand: &Demand, offer: &'a Offer) -> Result<&'a PrecisionCheck, Misfit> {
    let working = |precision: Precision| {
        let mut checks = offer.device.capability.iter().flat_map(|capability| capability.working());
        checks.find(|check| check.precision() == precision).ok_or(Misfit::Precision(precision.name()))
    };
    match demand.precision {
        settings::Precision::Bf16 => working(Precision::Bf16),
        settings::Precision::Fp16 => working(Precision::Fp16),
        settings::Precision::Auto if !offer.is_cpu() => {
            let preferred =
                [Precision::Bf16, Precision::Fp16, Precision::Fp32].map(working).into_iter().flatten();
            let checks: Vec<_> = preferred.collect();
            let fastest = checks.iter().map(|check| check.flops).fold(0.0, f64::max);
            checks.into_iter().find(|check| check.flops >= 0.7 * fastest).ok_or(Misfit::Precision("fp32"))
        }
        settings::Precision::Auto | settings::Precision::Fp32 => working(Precision::Fp32),
    }
}

/// Every combination of the savers that leave the mathematics alone, ending with all of them.
fn ways(demand: &Demand, offer: &Offer) -> impl Iterator<Item = Savers> {
    let saturation = if offer.is_cpu() { SATURATION.0 } else { SATURATION.1 };
    let useful = (saturation / demand.needs.latent_pixels().max(1)).max(1) as u32;
    let largest = useful.min(demand.batch * demand.pictures_per_slot);
    let micro_batches = std::iter::successors(Some(largest), |&size| (size > 1).then(|| size.div_ceil(2)));
    let with_savers = |micro_batch| {
        (0..32).map(move |bits| Savers {
            micro_batch,
            recompute: bits & 1 != 0,
            narrow_weights: bits & 2 != 0,
            chunked_attention: bits & 4 != 0,
            host_optimizer: bits & 8 != 0,
            unload_to_decode: bits & 16 != 0,
        })
    };
    // Without recomputing, the backward pass would keep every widened weight.
    micro_batches.flat_map(with_savers).filter(|savers| savers.recompute || !savers.narrow_weights)
}

fn setup(demand: &Demand, offer: &Offer, check: &PrecisionCheck, savers: Savers) -> Setup {
    let Savers {
        micro_batch,
        recompute,
        narrow_weights,
        chunked_attention,
        host_optimizer,
        unload_to_decode,
    } = savers;
    let in_fp32 = |check: &&PrecisionCheck| check.precision() == Precision::Fp32;
    let fp32 = offer.device.capability.iter().flat_map(|capability| &capability.precisions).find(in_fp32);
    Setup {
        compute_bytes: if check.precision() == Precision::Fp32 { 4 } else { 2 },
        fused_attention: check.fused_attention,
        fused_vae_attention: fp32.is_some_and(|check| check.fused_attention),
        is_host: offer.is_cpu(),
        is_shared: demand.may_be_shared(),
        micro_batch,
        recompute,
        narrow_weights,
        chunked_attention,
        host_optimizer,
        unload_to_decode,
    }
}

fn rung(demand: &Demand, offer: &Offer, check: &PrecisionCheck, savers: Savers) -> Rung {
    let setup = setup(demand, offer, check, savers);
    let work = demand.needs.arithmetic(&setup);
    let seconds_per_operation = offer.device.capability.as_ref().map_or(0.0, |own| own.seconds_per_operation);
    let passes_per_slot = demand.pictures_per_slot.div_ceil(savers.micro_batch);
    let measured = offer.slowdowns.get(&demand.kind).copied().unwrap_or(1.0);
    let pace = Pace {
        seconds_per_slot: f64::from(demand.pictures_per_slot) * work.flops_per_picture
            / (EFFICIENCY * check.flops),
        seconds_per_pass: f64::from(passes_per_slot) * work.operations_per_pass * seconds_per_operation,
        slots_per_pass: (savers.micro_batch / demand.pictures_per_slot).max(1),
    };
    // Copies that the arithmetic does not count, so that no saver is free.
    let tolls = [
        (savers.narrow_weights, 0.03),
        (savers.host_optimizer, 0.02),
        (savers.unload_to_decode, 0.01),
        (savers.chunked_attention, 0.01),
    ];
    let toll: f64 = tolls.into_iter().filter_map(|(on, toll)| on.then_some(toll)).sum();
    let pace = pace.slowed((1.0 + toll) * measured / offer.device.duty);
    let bytes = offer.runtime_bytes().saturating_add(demand.needs.peak_bytes(&setup));
    Rung { savers, bytes, pace, seconds: pace.seconds(demand.batch) }
}

/// Whether the job would fit on the device if its needs were these.
pub(super) fn would_fit(demand: &Demand, needs: Needs, offer: &Offer) -> bool {
    fit(&Demand { needs, ..demand.clone() }, offer).is_ok()
}
