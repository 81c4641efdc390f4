//! The change that an adapter makes to its layer's weight, as a function of its factors.

use coord_model::adapter::{AdapterKind, LayerAdapter};
use coord_model::parameters::{ParameterKind, Part};
use tch::{Kind, Tensor};

use crate::nn::weight::BaseWeight;

/// A matrix that is `up` times `down`, or `down` alone. A convolution's kernel is part of its columns.
pub struct Matrix {
    pub up: Option<Tensor>,
    pub down: Tensor,
}

impl Matrix {
    pub fn whole(&self) -> Tensor {
        self.up.as_ref().map_or_else(|| self.down.shallow_clone(), |up| up.matmul(&self.down))
    }

    fn row_squares(&self) -> Tensor {
        row_sums(&match &self.up {
            None => self.down.square(),
            Some(up) => up.matmul(&self.down.matmul(&self.down.transpose(-1, -2))) * up,
        })
    }
}

fn row_sums(matrix: &Tensor) -> Tensor {
    matrix.sum_dim_intlist(-1, false, Kind::Float)
}

/// Each variant includes the adapter's scale.
pub enum Change {
    Lora(Matrix),
    /// The Kronecker product of a small matrix and a large one.
    Lokr(Tensor, Matrix),
    /// The elementwise product of two matrices.
    Loha([Matrix; 2]),
}

impl Change {
    /// `tensor` gives the adapter's parameters by index. They may have the leading dimensions `batch`, for many layers of
    /// one shape.
    pub fn new(adapter: &LayerAdapter, batch: &[i64], tensor: impl Fn(usize) -> Tensor) -> Self {
        let matrix = |matrix: usize| {
            let find = |part: Part| {
                let (index, _) =
                    adapter.factors().find(|(_, own)| own.matrix == matrix && own.part == part)?;
                Some(
                    tensor(index)
                        .view(&[batch, &[adapter.parameters[index].shape[0].into(), -1]].concat()[..]),
                )
            };
            let mut down = find(Part::Down).or_else(|| find(Part::Whole)).unwrap_or_default();
            if let Some(core) = find(Part::Core) {
                let core = core.unflatten(-1, [adapter.rank.into(), -1]);
                down = down.transpose(-1, -2).unsqueeze(-3).matmul(&core).flatten(-2, -1);
            }
            Matrix { up: find(Part::Up).or_else(|| Some(find(Part::TransposedUp)?.transpose(-1, -2))), down }
        };
        // The first `down` never starts at zero, so scaling it does not underflow in fp16.
        let mut first = matrix(0);
        if adapter.scale() != 1.0 {
            first.down = &first.down * adapter.scale();
        }
        if let Some(scalar) = adapter.index_of(ParameterKind::Scalar) {
            first.down = &first.down * tensor(scalar).view(&[batch, &[1, 1]].concat()[..]);
        }
        match adapter.kind {
            AdapterKind::Lora => Self::Lora(first),
            AdapterKind::Lokr => Self::Lokr(first.whole(), matrix(1)),
            AdapterKind::Loha => Self::Loha([first, matrix(1)]),
        }
    }

    /// The squared norm of each row, in fp32.
    pub fn row_squares(&self) -> Tensor {
        match self {
            Self::Lora(matrix) => matrix.row_squares(),
            Self::Lokr(small, large) => {
                (row_sums(&small.square()).unsqueeze(-1) * large.row_squares().unsqueeze(-2)).flatten(-2, -1)
            }
            Self::Loha([first, second]) => row_sums(&(first.whole() * second.whole()).square()),
        }
    }

    /// What the change adds to the squared norm of each row of `base`, in fp32. Only a LoHa is built for this.
    pub(super) fn added_row_squares(&self, base: &dyn BaseWeight) -> Tensor {
        let products = match self {
            Self::Lora(Matrix { up: None, down }) => row_sums(&(base.matrix() * down)),
            Self::Lora(Matrix { up: Some(up), down }) => row_sums(&(base.linear(down, None).tr() * up)),
            Self::Lokr(small, large) => {
                let (large, [outputs, groups]) = (large.whole(), [0, 1].map(|dim| small.size()[dim]));
                let blocks = base.matrix().reshape([outputs, large.size()[0], groups, -1]);
                row_sums(&(small.view([outputs, 1, 1, groups]).matmul(&blocks).squeeze_dim(2) * large))
                    .flatten(0, -1)
            }
            Self::Loha([first, second]) => {
                let change = first.whole() * second.whole();
                return row_sums(&((base.matrix() * 2.0 + &change) * change));
            }
        };
        self.row_squares() + products * 2.0
    }
}
