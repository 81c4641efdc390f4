//! One stored part of a frozen weight, read a few rows at a time and rounded as the job asks.

use anyhow::Result;
use coord_model::{Element, FrozenWeights, TensorInfo};
use tch::Device;

use crate::quantized::{Format, Packed};
use crate::weight_files::{read_packed, read_stored, saved_format, unpacked_element};

/// Buffers this small are reused. One for a whole tensor would need new pages each time, and add to the peak.
const CHUNK_VALUES: u64 = 1 << 21;

pub(super) struct Source<'a> {
    pub saved: &'a TensorInfo,
    /// The element type to convert to, unless the rows are used as they are stored.
    pub conversion: Option<Element>,
    pub format: Format,
}

impl<'a> Source<'a> {
    /// `path` is that of the layer.
    pub fn new(saved: &'a TensorInfo, path: &str, rounding: FrozenWeights) -> Result<Self> {
        let stored = saved_format(saved)?;
        let conversion = rounding.format(path, saved.columns(), stored.element.bits());
        let conversion = match saved.has_packed_rows() {
            true => conversion.filter(|&element| Format::encoded(element) != stored),
            false => conversion.or(Some(unpacked_element(stored))),
        };
        Ok(Self { saved, conversion, format: conversion.map_or(stored, Format::encoded) })
    }

    pub fn rows(&self) -> i64 {
        self.saved.shape[0].into()
    }

    pub fn row_bytes(&self) -> i64 {
        self.format.element.bytes_of(self.saved.columns()) as i64
    }

    /// The rows in order, in host memory, for a copy to `destination`.
    pub fn chunks(&self, destination: Device) -> impl Iterator<Item = Result<Packed>> {
        let (rows, step) = (self.saved.shape[0], (CHUNK_VALUES / self.saved.columns().max(1)).max(1) as u32);
        (0..rows).step_by(step as usize).map(move |first| {
            let chunk = self.saved.clone().rows(first, step.min(rows - first));
            match self.conversion {
                None => read_packed(&chunk, destination),
                Some(element) => {
                    Packed::encode(&read_stored(&chunk)?.view([chunk.shape[0].into(), -1]), element)
                }
            }
        })
    }
}
