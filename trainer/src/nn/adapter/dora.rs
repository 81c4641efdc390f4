//! DoRA (Liu et al., "DoRA: Weight-Decomposed Low-Rank Adaptation", 2024): each row of the adapted weight is scaled to a
//! trained norm. As in LyCORIS, the gradient also flows through the norm that the row is divided by.

use std::cell::OnceCell;
use std::rc::Rc;

use coord_model::adapter::AdapterKind;
use tch::{Kind, Tensor};

use super::{Adapter, Change, Factors, Frozen};
use crate::nn::weight::{BaseWeight, Dense};
use crate::torch::recomputed;

/// Scales the layer's output, which equals scaling the weight's rows and needs no merged weight.
pub(super) struct Dora {
    inner: Box<dyn Adapter>,
    factors: Rc<Factors>,
    /// The index of the magnitudes among the factors.
    magnitude: usize,
    base_squares: OnceCell<Tensor>,
}

fn row_squares(matrix: &Tensor) -> Tensor {
    matrix.linalg_norm(2, [1].as_slice(), false, Kind::Float).square()
}

/// LyCORIS and ComfyUI add fp32's epsilon. The root of zero would have no gradient.
fn norms(squares: &Tensor) -> Tensor {
    squares.clamp_min(1e-30).sqrt() + f64::from(f32::EPSILON)
}

/// The norms of the rows of an fp32 `weight`: as it is, and with the change.
pub fn merged_norms(weight: Tensor, change: &Change) -> [Tensor; 2] {
    let base = Dense::new(weight, Kind::Float);
    let squares = row_squares(&base.matrix());
    [norms(&squares), norms(&(&squares + change.added_row_squares(&base)))]
}

impl Dora {
    pub fn new(inner: Box<dyn Adapter>, factors: Rc<Factors>, magnitude: usize) -> Self {
        Self { inner, factors, magnitude, base_squares: OnceCell::new() }
    }
}

impl Adapter for Dora {
    fn forward(&self, frozen: Frozen, x: &Tensor) -> Tensor {
        let base_squares = self.base_squares.get_or_init(|| row_squares(&frozen.weight.matrix()));
        let (factors, weight) = (self.factors.clone(), frozen.weight.clone());
        let added = move || factors.change().added_row_squares(&*weight);
        // For a LoKr or a LoHa, autograd would save tensors of the weight's size.
        let added = if self.factors.adapter.kind == AdapterKind::Lora { added() } else { recomputed(added) };
        let scales = self.factors.tensors[self.magnitude].stored.view(-1) / norms(&(added + base_squares));
        let output = self.inner.forward(Frozen { bias: None, ..frozen }, x);
        let scales = frozen.product.per_channel(&scales.to_kind(output.kind()));
        match frozen.bias {
            Some(bias) => frozen.product.per_channel(bias).addcmul(&output, &scales),
            None => output * scales,
        }
    }
}
