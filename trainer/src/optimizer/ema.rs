//! An exponential moving average of the weights (Polyak and Juditsky, 1992), with the warm-up of diffusers' `EMAModel`.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::{Flat, ParamSlice, flat_chunks, transfer};

pub struct Ema {
    decay: f64,
    /// Each chunk of the parameters, with its average in fp32.
    chunks: Vec<(Range<i64>, Tensor)>,
}

impl Ema {
    pub fn new(decay: f64, tensors: &[ParamSlice], device: Device) -> Self {
        let chunks = flat_chunks(tensors)
            .map(|chunk| (chunk.range, Tensor::zeros(chunk.shape, (Kind::Float, device))));
        Self { decay, chunks: chunks.collect() }
    }

    pub fn parts(&self) -> usize {
        self.chunks.len()
    }

    /// `step` is counted from 1. The decay starts at zero and rises, so that a short job does not keep its initial weights.
    pub fn update_part(&mut self, part: usize, step: u32, parameters: &Tensor) {
        let (range, average) = &mut self.chunks[part];
        let decay = if step == 1 { 0.0 } else { self.decay.min(f64::from(step) / (9.0 + f64::from(step))) };
        let _ = average
            .lerp_(&transfer(&parameters.part(range), average.device()).to_kind(Kind::Float), 1.0 - decay);
    }

    pub fn write_average(&self, parameters: &Tensor) {
        self.chunks.iter().for_each(|(range, average)| parameters.part(range).copy_(average));
    }

    pub fn buffers(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.chunks.iter_mut().map(|(_, average)| average)
    }

    pub fn state(&self) -> impl Iterator<Item = (String, Tensor)> {
        self.chunks.iter().map(|(range, average)| (format!("ema.{}", range.start), average.shallow_clone()))
    }
}
