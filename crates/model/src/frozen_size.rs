//! The memory of a job's frozen weights, for the estimate.

use crate::layer::is_in_block;
use crate::spec::ModelSpec;
use crate::workload::{Setup, Workload};
use crate::{Component, Element};

#[derive(Clone, Copy, Debug, Default)]
struct Group {
    values: u64,
    /// As they are stored after any rounding, with their scales.
    bytes: u64,
}

impl Group {
    fn kept_bytes(self, setup: &Setup) -> u64 {
        let decoded = self.values * setup.compute_bytes;
        if setup.narrow_weights { self.bytes.min(decoded) } else { decoded }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FrozenSize {
    /// The matrices in blocks, which can be streamed.
    blocks: Group,
    others: Group,
    pub largest_tensor: u64,
}

impl FrozenSize {
    pub fn of(spec: &dyn ModelSpec, components: &[Component], workload: &Workload) -> Self {
        let (mut size, saved) = (Self::default(), workload.weight_bits);
        for &component in components {
            let rounding = spec.rounding(component, workload.frozen_weights);
            for layer in spec.layers(component) {
                let (values, rows, is_matrix) =
                    (layer.weights(), u64::from(layer.shape[0]), layer.shape.len() > 1);
                let in_block = is_in_block(&layer.path);
                let saved_bits = match (component.is_text_encoder(), in_block) {
                    (true, _) => saved.text_encoder,
                    (false, true) => saved.blocks,
                    (false, false) => saved.outer_layers,
                }
                .clamp(1.0, 32.0);
                let rounded = rounding.format(&layer.path, values / rows.max(1), saved_bits);
                // Norms and biases are kept in the compute type, which is counted as fp32.
                let bits = if is_matrix { rounded.map_or(saved_bits, Element::bits) } else { 32.0 };
                let group = if in_block && is_matrix { &mut size.blocks } else { &mut size.others };
                group.values += values;
                group.bytes += (values as f64 * bits / 8.0) as u64 + if bits < 16.0 { 4 * rows } else { 0 };
                size.largest_tensor = size.largest_tensor.max(values);
            }
        }
        size
    }

    pub fn stored_bytes(self) -> u64 {
        self.blocks.bytes + self.others.bytes
    }

    /// The stored bytes of so many of the blocks' values.
    pub fn bytes_of(self, values: u64) -> u64 {
        (values as f64 * self.blocks.bytes as f64 / self.blocks.values.max(1) as f64) as u64
    }

    pub fn streamed_bytes(self, setup: &Setup) -> u64 {
        self.blocks.bytes / 100 * u64::from(setup.streamed_percent)
    }

    pub fn resident_bytes(self, setup: &Setup) -> u64 {
        self.others.kept_bytes(setup)
            + self.blocks.kept_bytes(setup) / 100 * u64::from(100 - setup.streamed_percent)
    }

    /// The bytes that decoding the blocks once reads and writes, counted from the trainer's operations.
    pub fn decoding_traffic(self, setup: &Setup) -> f64 {
        let bits = 8.0 * self.blocks.bytes as f64 / self.blocks.values.max(1) as f64;
        let bytes_per_value = match bits {
            _ if !setup.narrow_weights || bits >= 8.0 * setup.compute_bytes as f64 => 0.0,
            7.9..8.3 | 15.0.. => 7.0,
            _ => 18.0,
        };
        bytes_per_value * self.blocks.values as f64
    }
}
