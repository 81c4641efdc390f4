//! Finds out what a device can really do, in each precision, by doing it.

use std::time::Instant;

use anyhow::{Result, ensure};
use coord_job::settings::Optimizer;
use coord_job::{Purpose, Randomness};
use coord_proto::v1::{Capability, Precision, PrecisionCheck};
use coord_proto::worker::SelfTest;
use tch::{Device, Kind, Tensor};

use crate::family::normal;
use crate::kind_of;
use crate::nn::{AttentionKernel, attend};
use crate::optimizer::{self, Stretch, Update};
use crate::torch::{Backend, Factors, attempt, process, project, upload};
use crate::vendor_library;

/// A timing that is shorter than this is repeated on more work.
const ENOUGH_SECONDS: f64 = 0.02;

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

/// The shortest of a few runs, after one that warms the kernels up.
fn seconds(backend: Backend, work: impl Fn()) -> f64 {
    let timed = |_| {
        let started = Instant::now();
        work();
        backend.synchronize();
        started.elapsed().as_secs_f64()
    };
    (0..3).map(timed).skip(1).fold(f64::INFINITY, f64::min)
}

/// Starts small, because a CPU without 16-bit instructions is a hundred times slower in them.
fn flops(backend: Backend, kind: Kind) -> f64 {
    let (largest_width, largest_batch) = if backend.is_gpu() { (640, 16) } else { (256, 2) };
    let (mut width, mut batch) = (16, 1);
    loop {
        let random = |shape: &[i64]| Tensor::rand(shape, (Kind::Float, backend.device)).to_kind(kind) / 64.0;
        let (picture, kernel) = (random(&[batch, width, 32, 32]), random(&[width, width, 3, 3]));
        let (rows, matrix) = (random(&[batch * 1024, width]), random(&[width, 8 * width]));
        let seconds = seconds(backend, || {
            drop(picture.conv2d(&kernel, None::<&Tensor>, [1, 1], [1, 1], [1, 1], 1));
            drop(rows.mm(&matrix));
        });
        if seconds > ENOUGH_SECONDS || batch == largest_batch {
            return (2 * batch * 1024 * width * width * (9 + 8)) as f64 / seconds;
        } else if width < largest_width {
            width = (2 * width).min(largest_width);
        } else {
            batch *= 2;
        }
    }
}

fn seconds_per_operation(backend: Backend) -> f64 {
    const LAYERS: u32 = 100;
    let matrix = Tensor::eye(16, (Kind::Float, backend.device)).set_requires_grad(true);
    let chain =
        || (0..LAYERS).fold(matrix.shallow_clone(), |x, _| x.mm(&matrix).silu()).sum(Kind::Float).backward();
    // Two operations forwards and four backwards.
    seconds(backend, chain) / f64::from(6 * LAYERS)
}

/// libtorch falls back to holding every score without a word, so only the memory tells.
fn is_attention_fused(backend: Backend, kind: Kind) -> Result<bool> {
    const TOKENS: i64 = 2048;
    let input = |()| {
        Tensor::rand([1, 1, TOKENS, 40], (Kind::Float, backend.device)).to_kind(kind).set_requires_grad(true)
    };
    let inputs = [(); 3].map(input);
    let threads = tch::get_num_threads();
    // The CPU's kernel has a buffer for each thread, which on a large machine would look like the scores.
    tch::set_num_threads(1);
    let needed = backend.measure(|| {
        attend(AttentionKernel::Fused, &inputs, false).sum(Kind::Float).backward();
        Ok(())
    });
    tch::set_num_threads(threads);
    Ok(needed? < (TOKENS * TOKENS) as u64 * kind.elt_size_in_bytes() as u64)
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
