//! DoRA (Liu et al., "DoRA: Weight-Decomposed Low-Rank Adaptation", 2024): each row of the adapted weight is scaled to a
//! trained norm. As in LyCORIS, the gradient also flows through the norm that the row is divided by.

use std::cell::OnceCell;
use std::rc::Rc;

use coord_model::adapter::AdapterKind;
use tch::{Kind, Tensor};

use super::change::Matrix;
use super::{Adapter, Change, Factors, Frozen};
use crate::nn::weight::{BaseWeight, Dense};
use crate::torch::{backward_within, with_backward};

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

/// Accumulates the factors' gradients, given minus twice the gradient of the rows' squared norms.
type NormBackward = Box<dyn Fn(&Tensor)>;

impl Dora {
    pub fn new(inner: Box<dyn Adapter>, factors: Rc<Factors>, magnitude: usize) -> Self {
        Self { inner, factors, magnitude, base_squares: OnceCell::new() }
    }

    /// What the change adds to each row's squared norm. Autograd must be off.
    fn added_squares(&self, weight: Rc<dyn BaseWeight>) -> (Tensor, NormBackward) {
        let factors = self.factors.clone();
        let is_plain = factors.adapter.kind == AdapterKind::Lora && factors.adapter.factors().count() == 2;
        if let Some(Change::Lora(Matrix { up: Some(up), down })) = is_plain.then(|| factors.change()) {
            return added_by_lora(factors, weight, up, down);
        }
        // The backward pass computes it again, since autograd would save tensors of the weight's size.
        let added = move || factors.change().added_row_squares(&*weight);
        (added(), Box::new(move |gradient| backward_within(&tch::with_grad(&added), &(gradient * -0.5))))
    }
}

/// For a weight W and a change U·D, the squared norms have the gradients 2(W + UD)Dᵀ in U and 2Uᵀ(W + UD) in D, row by row.
/// Written out, they take a third of the operations that autograd does.
fn added_by_lora(
    factors: Rc<Factors>,
    weight: Rc<dyn BaseWeight>,
    up: Tensor,
    down: Tensor,
) -> (Tensor, NormBackward) {
    let projected = weight.linear(&down, None).tr();
    let merged = projected.addmm(&up, &down.mm(&down.tr()));
    let added = ((projected + &merged) * &up).sum_dim_intlist(1, false, Kind::Float);
    let backward = move |gradient: &Tensor| {
        let gradient = gradient.to_kind(up.kind()).unsqueeze(1);
        let [mut down_grad, mut up_grad] = [0, 1].map(|at| factors.tensors[at].stored.grad().flatten(1, -1));
        up_grad -= &gradient * &merged;
        let weighted = (gradient * &up).tr();
        let of_down = weighted.mm(&weight.matrix()).addmm_(&weighted.mm(&up), &down);
        // `down` includes the adapter's scale.
        down_grad -= if factors.adapter.scale() == 1.0 { of_down } else { of_down * factors.adapter.scale() };
    };
    (added, Box::new(backward))
}

impl Adapter for Dora {
    /// The rescaling is one node of the backward pass.
    fn forward(&self, frozen: Frozen, x: &Tensor) -> Tensor {
        self.factors.note_use();
        let (unscaled, product) = (self.inner.forward(Frozen { bias: None, ..frozen }, x), frozen.product);
        let (saved, magnitudes) =
            (unscaled.detach(), self.factors.tensors[self.magnitude].stored.shallow_clone());
        let (output, scales, norms, norm_backward) = tch::no_grad(|| {
            let base_squares = self.base_squares.get_or_init(|| row_squares(&frozen.weight.matrix()));
            let (added, norm_backward) = self.added_squares(frozen.weight.clone());
            let norms = norms(&(added + base_squares));
            let scales = (magnitudes.view(-1) / &norms).to_kind(saved.kind());
            let output = match frozen.bias {
                Some(bias) => product.per_channel(bias).addcmul(&saved, &product.per_channel(&scales)),
                None => &saved * product.per_channel(&scales),
            };
            (output, scales, norms, norm_backward)
        });
        let backward = move |gradient: &Tensor| {
            let others = Vec::from_iter((0..gradient.dim() as i64).filter(|&dim| dim != 1));
            let of_magnitudes = (gradient * &saved).sum_dim_intlist(&others[..], false, Kind::Float) / &norms;
            let mut accumulated = magnitudes.grad().view(-1);
            accumulated += &of_magnitudes;
            norm_backward(&(of_magnitudes * &scales / &norms));
            gradient * product.per_channel(&scales)
        };
        with_backward(output, &unscaled, Box::new(backward))
    }
}
