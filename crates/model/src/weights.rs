use std::collections::HashMap;

use crate::stored::{Element, TensorInfo};

/// Where each of a component's tensors is stored, by its name in diffusers.
#[derive(Clone, Debug)]
pub struct Weights(pub(crate) HashMap<String, TensorInfo>);

impl Weights {
    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.0.get(name)
    }

    /// Bytes per stored element: 4 if more than about 1% of the weights are fp32, and otherwise 2.
    pub fn element_bytes(&self) -> u64 {
        let values = |is_fp32| {
            self.0
                .values()
                .filter(|info| (info.element == Ok(Element::F32)) == is_fp32)
                .map(TensorInfo::span)
                .sum::<u64>()
        };
        if 100 * values(true) > values(false) { 4 } else { 2 }
    }
}
