use std::collections::HashMap;

use crate::stored::{Element, TensorInfo};

/// Where each of a component's tensors is stored, by the name that the trainer loads it under. A fused tensor may be
/// stored as several parts, which are concatenated along dimension 0.
#[derive(Clone, Debug)]
pub struct Weights(pub(crate) HashMap<String, Vec<TensorInfo>>);

impl Weights {
    pub fn parts(&self, name: &str) -> Option<&[TensorInfo]> {
        self.0.get(name).map(Vec::as_slice)
    }

    /// The stored bytes of the tensors whose names begin with `prefix`.
    pub fn bytes_under(&self, prefix: &str) -> u64 {
        let parts = self.0.iter().filter(|(name, _)| name.starts_with(prefix)).flat_map(|(_, parts)| parts);
        parts.map(|info| info.extent().length).sum()
    }

    pub fn is_quantized(&self) -> bool {
        self.0.values().flatten().any(|info| info.element.clone().is_ok_and(Element::is_quantized))
    }

    /// The mean bits for each value of the tensors whose names are wanted. One that cannot be used as it is stored
    /// counts as fp32.
    pub fn mean_bits(&self, is_wanted: impl Fn(&str) -> bool) -> f64 {
        let parts = || self.0.iter().filter(|(name, _)| is_wanted(name)).flat_map(|(_, parts)| parts);
        let bytes =
            |info: &TensorInfo| if info.has_packed_rows() { info.extent().length } else { 4 * info.span() };
        8.0 * parts().map(bytes).sum::<u64>() as f64
            / parts().map(TensorInfo::span).sum::<u64>().max(1) as f64
    }

    /// Bytes per stored element: 4 if more than about 1% of the weights are fp32, and otherwise 2.
    pub fn element_bytes(&self) -> u64 {
        let values = |is_fp32| {
            self.0
                .values()
                .flatten()
                .filter(|info| (info.element == Ok(Element::F32)) == is_fp32)
                .map(TensorInfo::span)
                .sum::<u64>()
        };
        if 100 * values(true) > values(false) { 4 } else { 2 }
    }
}
