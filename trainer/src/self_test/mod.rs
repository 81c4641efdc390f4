//! Finds out what a device can really do, in each precision, by doing it.

mod speed;

use anyhow::{Result, ensure};
use coord_job::settings::Optimizer;
use coord_job::{Purpose, Randomness};
use coord_proto::v1::{Capability, Precision, PrecisionCheck};
use coord_proto::worker::SelfTest;
use speed::{flops, is_attention_fused, seconds_per_operation};
use tch::{Device, Kind, Tensor};

use crate::family::normal;
use crate::kind_of;
use crate::nn::{AttentionKernel, attend};
use crate::optimizer::{self, Stretch, Update};
use crate::torch::{Backend, Factors, attempt, process, project, upload};
use crate::vendor_library;

pub fn run(backend: Backend) -> Result<SelfTest> {
    let expected = training_step(Device::Cpu, Kind::Double);
    let check = |precision: Precision| {
        let mut check = attempt(|| check(backend, kind_of(precision), &expected))
            .unwrap_or_else(|error| PrecisionCheck { failure: format!("{error:#}"), ..Default::default() });
        check.set_precision(precision);
        check
    };
    // Only loaded: whether it works shows when there is a second card.
    let library =
        vendor_library::open(backend.vendor).and_then(|(kind, opened)| Some((kind, opened.ok()?.version)));
    let (collective, collective_version) = library.unwrap_or_default();
    let mut capability = Capability {
        precisions: [Precision::Fp32, Precision::Bf16, Precision::Fp16].map(check).into(),
        seconds_per_operation: attempt(|| Ok(seconds_per_operation(backend)))?,
        collective: collective.into(),
        collective_version,
        ..Default::default()
    };
    backend.release_cache()?;
    if !backend.is_gpu() {
        capability.runtime_bytes = process::resident_bytes();
        return Ok(SelfTest { capability: Some(capability), cards: 1, ..Default::default() });
    }
    let (free_bytes, total_bytes) = backend.gpu_memory()?;
    Ok(SelfTest {
        capability: Some(capability),
        free_bytes,
        total_bytes,
        cards: tch::Cuda::device_count() as u32,
    })
}

fn check(backend: Backend, kind: Kind, expected: &[Tensor; 3]) -> Result<PrecisionCheck> {
    let tolerance = if kind == Kind::Float { 1e-4 } else { 5e-2 };
    let results = training_step(backend.device, kind);
    for ((name, result), expected) in ["forward pass", "gradient", "update"].iter().zip(results).zip(expected)
    {
        let error = ((result - expected).norm() / expected.norm()).double_value(&[]);
        ensure!(
            error < tolerance,
            "its {name} is wrong (off by {error:.1e}, where {tolerance:.0e} is allowed)"
        );
    }
    let flops = flops(backend, kind);
    // A precision this slow is never chosen, and measuring its attention would take seconds.
    let fused_attention = flops < 5e9 || is_attention_fused(backend, kind)?;
    Ok(PrecisionCheck { flops, fused_attention, ..Default::default() })
}

fn seeded(name: &str, shape: &[i64]) -> Tensor {
    normal(Randomness::new(0, name, 0), Purpose::Noise, shape)
}

/// One of each operation that training needs, forwards and backwards, and two updates. Run on the
/// host in fp64, it gives the values that a device must match.
fn training_step(device: Device, kind: Kind) -> [Tensor; 3] {
    let master = if kind == Kind::Double { kind } else { Kind::Float };
    let constant = |name, shape: &[i64]| upload(&seeded(name, shape), device).to_kind(kind);
    let parameters = (seeded("parameters", &[32 * 4 * 9]) / 6.0).to_device(device).to_kind(master);
    let leaf = parameters.detach().set_requires_grad(true);

    let picture = constant("picture", &[2, 4, 4, 4]).upsample_nearest2d([8, 8], None, None);
    let features =
        picture.conv2d(&leaf.view([32, 4, 3, 3]).to_kind(kind), None::<&Tensor>, [1, 1], [1, 1], [1, 1], 1);
    let features = features.group_norm(4, None::<&Tensor>, None, 1e-5, true).silu();
    let rows =
        features.permute([0, 2, 3, 1]).flatten(0, 2).layer_norm([32], None::<&Tensor>, None, 1e-5, true);
    let [down, up] = [("down", [3, 4, 32]), ("up", [3, 32, 4])]
        .map(|(name, shape)| (seeded(name, &shape) / 6.0).to_device(device).to_kind(master));
    let factors = Factors { down_sum: down.zeros_like(), up_sum: up.zeros_like(), down, up, scale: 0.5 };
    let projected = project(&rows, (&(constant("weight", &[96, 32]) / 6.0), None), &factors, None);
    let part = |at| projected.view([2, 64, 3, 2, 16]).select(2, at).transpose(1, 2);
    let output = attend(AttentionKernel::Fused, &[0, 1, 2].map(part), false).gelu("none");
    (&output * constant("target", &[2, 2, 64, 16])).sum(master).backward();

    // Adam divides by the gradient's size, so it is checked on exact gradients, not on rounded ones.
    let updated = Tensor::zeros([256], (Kind::Float, device));
    let whole = Stretch { range: 0..256, shape: vec![256], group: 0 };
    let mut optimizer = optimizer::new(Optimizer::Adamw, &[whole], device);
    for (step, name) in [(1, "first"), (2, "second")] {
        let (parameters, total) = (&updated, &seeded(name, &[256]).to_device(device));
        optimizer.update(&Update {
            step,
            rates: [0.1; 4],
            weight_decay: 0.01,
            parameters,
            total,
            sample: None,
            gradient_scale: 1.0,
        });
    }
    let gradient = Tensor::cat(&[leaf.grad(), factors.down_sum.view(-1), factors.up_sum.view(-1)], 0);
    [output.detach(), gradient, updated].map(|result| result.to_device(Device::Cpu).to_kind(Kind::Double))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_computes_wrongly_is_caught() {
        let backend = Backend { vendor: coord_proto::v1::Vendor::Cpu, device: Device::Cpu };
        let [output, gradient, update] = training_step(Device::Cpu, Kind::Double);
        let error = check(backend, Kind::Float, &[output, gradient * 1.001, update]).unwrap_err();
        assert!(error.to_string().starts_with("its gradient is wrong"), "{error}");
    }
}
