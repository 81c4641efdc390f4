//! Reads and compares trained weights.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use coord_model::stored::Index;
use coord_model::{Element, TensorInfo};

/// The tensors of a LoRA, or of another result, that was saved in fp32 or bf16.
#[derive(PartialEq)]
pub struct Lora(BTreeMap<String, Vec<f32>>);

impl Lora {
    pub fn read(path: &Path) -> Self {
        Self::read_some(path, |_, _| true)
    }

    /// A checkpoint's floating-point tensors whose names begin with `prefix`.
    pub fn in_checkpoint(path: &Path, prefix: &str) -> Self {
        Self::read_some(path, |name, tensor| {
            name.starts_with(prefix) && matches!(tensor.element, Ok(Element::F32 | Element::Bf16))
        })
    }

    fn read_some(path: &Path, is_wanted: impl Fn(&str, &TensorInfo) -> bool) -> Self {
        let wanted =
            Index::read(path).unwrap().tensors.into_iter().filter(|(name, tensor)| is_wanted(name, tensor));
        let tensors = wanted.map(|(name, tensor)| {
            let mut bytes = vec![0; tensor.extent().length as usize];
            tensor.read(&mut bytes).unwrap();
            let values = match tensor.element.unwrap() {
                Element::F32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
                Element::Bf16 => bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&[low, high]| f32::from_le_bytes([0, 0, low, high]))
                    .collect(),
                other => panic!("{name} is {other:?}"),
            };
            (name, values)
        });
        Self(tensors.collect())
    }

    pub fn starting_with(&self, prefix: &str) -> Self {
        let part = Self(self.0.clone().into_iter().filter(|(name, _)| name.starts_with(prefix)).collect());
        assert!(!part.0.is_empty(), "no tensor starts with {prefix}");
        part
    }

    /// ‖self − expected‖ / ‖expected‖.
    pub fn relative_error(&self, expected: &Self) -> f64 {
        self.distance(expected)
            / expected.0.values().flatten().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    }

    fn distance(&self, other: &Self) -> f64 {
        assert!(self.0.keys().eq(other.0.keys()));
        let pairs = self.0.values().flatten().zip(other.0.values().flatten());
        pairs.map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
    }
}

impl fmt::Debug for Lora {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a LoRA whose values sum to {}", self.0.values().flatten().sum::<f32>())
    }
}

/// ‖Δa − Δb‖ / ‖Δa‖, where Δ is the change in the weights since `start`.
pub fn disagreement(start: &Lora, a: &Lora, b: &Lora) -> f64 {
    let ratio = a.distance(b) / a.distance(start);
    println!("disagreement: {ratio:.1e}");
    ratio
}
