//! Predicts how fast one device runs a job under one memory plan.

use coord_proto::v1::{Capability, PrecisionCheck};
use coord_step::Pace;

use super::plan_cache::PlanCost;
use super::{Demand, Offer};

/// The operations that a device does in the time that it takes to move one byte of its memory: a CPU, and a GPU.
const FLOPS_PER_BYTE: (f64, f64) = (10.0, 100.0);
/// The rate at which a CPU reads streamed weights, some of which may come from a disk.
const HOST_READ_BYTES_PER_SECOND: f64 = 2e9;
/// The time that a host takes to update one value of a GPU's optimizer state.
const HOST_UPDATE_SECONDS: f64 = 2e-9;
/// The fraction of a copy's time that it costs although it overlaps, since it takes memory bandwidth and the host's time.
const OVERLAP_COST: f64 = 0.1;

/// The time that a pass of `computing` seconds waits for streamed weights and offloaded activations.
fn copying_seconds(cost: &PlanCost, capability: &Capability, is_cpu: bool, computing: f64) -> f64 {
    let (streamed, recomputes) = (cost.memory.streamed as f64, f64::from(cost.plan.gradient_checkpointing));
    if is_cpu {
        return (2.0 + recomputes) * streamed / HOST_READ_BYTES_PER_SECOND;
    }
    // Both are copied once during the forward pass, and once during the backward pass.
    let copying = (streamed + cost.memory.offloaded as f64) / upload_rate(capability);
    let hidden = if capability.copies_overlap { computing } else { 0.0 };
    let forward = hidden / (2.0 + recomputes);
    [forward, hidden - forward].into_iter().map(|work| (copying - work).max(OVERLAP_COST * copying)).sum()
}

fn upload_rate(capability: &Capability) -> f64 {
    capability.upload_bytes_per_second.max(1e8)
}

pub(super) fn pace(
    demand: &Demand,
    info: &Offer,
    capability: &Capability,
    check: &PrecisionCheck,
    cost: &PlanCost,
) -> Pace {
    let (plan, work) = (&cost.plan, &cost.work);
    let seconds_per_image = work.flops_per_image / (work.efficiency * check.flops);
    let flops_per_byte = if info.is_cpu() { FLOPS_PER_BYTE.0 } else { FLOPS_PER_BYTE.1 };
    let decoding = cost.decoding_traffic * flops_per_byte / check.flops;
    let computing = f64::from(plan.micro_batch) * seconds_per_image + decoding;
    let per_pass = work.operations_per_pass * capability.seconds_per_operation
        + decoding
        + copying_seconds(cost, capability, info.is_cpu(), computing);
    // The gradient goes to the host, and the update comes back. That happens once in a step.
    let gradient_bytes = demand.plan_cache.estimator.gradient_bytes() as f64;
    let updating = f64::from(plan.host_optimizer && !info.is_cpu())
        * gradient_bytes
        * (2.0 / upload_rate(capability) + HOST_UPDATE_SECONDS / 4.0);
    let pace = Pace {
        seconds_per_slot: f64::from(demand.images_per_slot) * seconds_per_image
            + updating / f64::from(demand.batch),
        seconds_per_pass: f64::from(demand.images_per_slot.div_ceil(plan.micro_batch)) * per_pass,
        slots_per_pass: (plan.micro_batch / demand.images_per_slot).max(1),
    };
    // These savings cost more than is counted above. A hundredth of the time for each keeps any from being free.
    let uncounted = [plan.narrow_weights, plan.host_optimizer, plan.unload_to_decode, plan.chunked_attention];
    pace.slowed(1.0 + 0.01 * uncounted.into_iter().map(f64::from).sum::<f64>())
}
