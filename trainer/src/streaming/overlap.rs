//! Checks that a GPU keeps the order that events give to two streams, before any weight or activation relies on it.

use std::sync::OnceLock;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::torch::{Stream, catch_panic, download, host_buffer};

/// A copy this long takes a millisecond, so that a kernel which did not wait for it would see a part of it missing.
const VALUES: i64 = 1 << 22;
const ROUNDS: i64 = 4;

/// Overwrites one buffer with 1, 2, and so on, and reads its extremes after each copy.
fn extremes(device: Device, copies: Stream) -> Result<Vec<f32>> {
    let (compute, mut extremes) = (Stream::compute(), Vec::new());
    let buffer = Tensor::zeros(VALUES, (Kind::Float, device));
    // Dropped before the buffer, as `Stream` requires.
    let copies = copies;
    for round in 1..=ROUNDS {
        copies.wait(&compute.record());
        copies.copy(&buffer, &host_buffer(VALUES, Kind::Float, device).fill_(round));
        compute.wait(&copies.record());
        extremes.extend([buffer.min(), buffer.max()]);
    }
    Ok(Vec::try_from(&download(&[Tensor::stack(&extremes, 0)])[0])?)
}

/// Whether copies in a second stream give what copies in the compute stream do. Running out of memory proves nothing,
/// so it is left to the caller.
pub fn copies_overlap(device: Device) -> bool {
    static PASSED: OnceLock<bool> = OnceLock::new();
    *PASSED.get_or_init(|| {
        let expected = extremes(device, Stream::compute()).ok();
        expected.is_some() && catch_panic(|| extremes(device, Stream::separate())).ok() == expected
    })
}

/// The stream for copies that should overlap with kernels. It is the compute stream on a GPU that fails the check.
pub fn copy_stream(device: Device) -> Stream {
    if copies_overlap(device) { Stream::separate() } else { Stream::compute() }
}
