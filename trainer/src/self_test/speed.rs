//! Measures a device's speed, and whether its attention is fused.

use std::time::Instant;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::nn::attention::fused_attention;
use crate::torch::{Backend, Stream, host_buffer, onednn};

/// A timing that is shorter than this is repeated on more work.
const MIN_SECONDS: f64 = 0.02;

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
pub fn flops(backend: Backend, kind: Kind) -> f64 {
    let (largest_width, largest_batch) = if backend.is_gpu() { (640, 16) } else { (256, 2) };
    let (mut width, mut batch) = (16, 1);
    loop {
        let random = |shape: &[i64]| Tensor::rand(shape, (Kind::Float, backend.device)).to_kind(kind) / 64.0;
        let (image, kernel) = (random(&[batch, width, 32, 32]), random(&[width, width, 3, 3]));
        let (rows, matrix) = (random(&[batch * 1024, width]), random(&[width, 8 * width]));
        let seconds = seconds(backend, || {
            drop(image.conv2d(&kernel, None::<&Tensor>, [1, 1], [1, 1], [1, 1], 1));
            drop(onednn::input_gradient(&rows, &matrix));
        });
        if seconds > MIN_SECONDS || batch == largest_batch {
            return (2 * batch * 1024 * width * width * (9 + 8)) as f64 / seconds;
        } else if width < largest_width {
            width = (2 * width).min(largest_width);
        } else {
            batch *= 2;
        }
    }
}

pub fn seconds_per_operation(backend: Backend) -> f64 {
    const LAYERS: u32 = 100;
    let matrix = Tensor::eye(16, (Kind::Float, backend.device)).set_requires_grad(true);
    let chain =
        || (0..LAYERS).fold(matrix.shallow_clone(), |x, _| x.mm(&matrix).silu()).sum(Kind::Float).backward();
    // Each layer has two forward operations and four backward ones.
    seconds(backend, chain) / f64::from(6 * LAYERS)
}

/// libtorch silently falls back to materializing the attention matrix, so only memory use reveals it.
pub fn is_attention_fused(backend: Backend, kind: Kind) -> Result<bool> {
    const TOKENS: i64 = 2048;
    let input = |()| {
        Tensor::rand([1, 1, TOKENS, 40], (Kind::Float, backend.device)).to_kind(kind).set_requires_grad(true)
    };
    let inputs = [(); 3].map(input);
    let threads = tch::get_num_threads();
    // The CPU kernel has a buffer per thread, which on a large machine would look like an attention matrix.
    tch::set_num_threads(1);
    let needed = backend.measure(|| {
        fused_attention(&inputs, false).sum(Kind::Float).backward();
        Ok(())
    });
    tch::set_num_threads(threads);
    Ok(needed? < (TOKENS * TOKENS) as u64 * kind.elt_size_in_bytes() as u64)
}

/// The rate at which weights get from the page cache to a GPU. Two copies overlap, so the slower one decides it.
pub fn upload_bytes_per_second(backend: Backend) -> f64 {
    const BYTES: i64 = 64 << 20;
    let (pageable, pinned) =
        (Tensor::ones(BYTES, (Kind::Uint8, Device::Cpu)), host_buffer(BYTES, Kind::Uint8, backend.device));
    let on_device = Tensor::empty(BYTES, (Kind::Uint8, backend.device));
    let staging = seconds(backend, || pinned.shallow_clone().copy_(&pageable));
    BYTES as f64 / staging.max(seconds(backend, || Stream::compute().copy(&on_device, &pinned)))
}
