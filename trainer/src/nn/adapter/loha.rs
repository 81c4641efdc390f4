//! LoHa (Hyeon-Woo et al., "FedPara", 2021), whose change is the elementwise product of two low-rank matrices.

use std::rc::Rc;

use tch::Tensor;

use super::{Adapter, Change, Factors, Frozen};
use crate::torch::{Operand, backward_within, with_backward};

pub(super) struct Loha(pub Rc<Factors>);

impl Loha {
    /// Multiplies by the change, added to the frozen weight if `is_merged`. The backward pass builds that matrix again, so
    /// that nothing of a weight's size is saved.
    fn multiply(&self, frozen: Frozen, is_merged: bool, x: &Tensor) -> Tensor {
        let (factors, base, product) =
            (self.0.clone(), is_merged.then(|| frozen.weight.clone()), frozen.product);
        let matrix = move || {
            let Change::Loha(matrices) = factors.change() else { unreachable!("the adapter is a LoHa") };
            let [first, second] = matrices.map(|matrix| matrix.whole());
            base.as_ref().map_or_else(|| &first * &second, |base| base.matrix().addcmul(&first, &second))
        };
        let (input, has_gradient) = (x.detach(), x.requires_grad());
        let output = tch::no_grad(|| product.apply(&input, &matrix(), frozen.bias.filter(|_| is_merged)));
        let backward = move |gradient: &Tensor| {
            let matrix = tch::with_grad(&matrix);
            let of = |operand| product.gradient(operand, [gradient, &input, &matrix.detach()]);
            backward_within(&matrix, &of(Operand::Weight));
            if has_gradient { of(Operand::Input) } else { Tensor::new() }
        };
        with_backward(output, x, Box::new(backward))
    }
}

impl Adapter for Loha {
    fn forward(&self, frozen: Frozen, x: &Tensor) -> Tensor {
        // Each image has its own dropout, so its change cannot be merged into the weight that all share.
        match self.0.dropout.is_active() {
            true => self.0.add_output(frozen.forward(x), self.multiply(frozen, false, x), frozen.product),
            false => self.multiply(frozen, true, x),
        }
    }
}
