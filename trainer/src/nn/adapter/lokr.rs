//! LoKr (Yeh et al., 2023; Edalati et al., "KronA", 2022), whose change is the Kronecker product of two matrices.

use std::rc::Rc;

use tch::Tensor;

use super::{Adapter, Change, Factors, Frozen};

pub(super) struct Lokr(pub Rc<Factors>);

impl Adapter for Lokr {
    /// The product is never built. The input's channels form groups, the large matrix is applied to each group, and the
    /// small one mixes the groups. It does so between a low-rank matrix's two factors, where the groups are narrowest.
    fn forward(&self, frozen: Frozen, x: &Tensor) -> Tensor {
        let Change::Lokr(small, large) = self.0.change() else { unreachable!("the adapter is a LoKr") };
        let (rows, groups) = (x.size()[0], small.size()[1]);
        let regrouped =
            |x: &Tensor, first: i64, pixels: &[i64]| x.reshape(&[&[first, -1], pixels].concat()[..]);
        let hidden = frozen.product.apply(&regrouped(x, rows * groups, &x.size()[2..]), &large.down, None);
        let (pixels, mut mixed) = (&hidden.size()[2..], small.matmul(&hidden.reshape([rows, groups, -1])));
        if let Some(up) = &large.up {
            mixed = frozen.product.pointwise().apply(
                &regrouped(&mixed, rows * small.size()[0], pixels),
                up,
                None,
            );
        }
        self.0.add_output(frozen.forward(x), regrouped(&mixed, rows, pixels), frozen.product)
    }
}
