//! LoRA (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021), and LoCon, its form for convolutions.

use std::rc::Rc;

use coord_model::adapter::{AdapterKind, LayerAdapter};
use tch::Tensor;

use super::{Adapter, Change, Factors, Frozen};
use crate::nn::Loader;
use crate::nn::weight::Dense;
use crate::torch::{LoraFactors, lora_linear};

pub(super) struct Locon(pub Rc<Factors>);

impl Adapter for Locon {
    fn forward(&self, frozen: Frozen, x: &Tensor) -> Tensor {
        let Change::Lora(matrix) = self.0.change() else { unreachable!("the adapter is a LoRA") };
        let mut low_rank = frozen.product.apply(x, &matrix.down, None);
        if let Some(mask) = self.0.dropout.mask(self.0.columns, 1, &low_rank.size()) {
            low_rank *= mask;
        }
        matrix.up.iter().fold(low_rank, |x, up| frozen.product.pointwise().apply(&x, up, None))
            + frozen.forward(x)
    }
}

/// Whether linear layers that share an input can be one product: if none is adapted, or all have the same kind of LoRA.
pub fn can_fuse(layers: &[Loader]) -> bool {
    let adapters = Vec::from_iter(layers.iter().filter_map(Loader::adapter));
    let Some((first, _)) = adapters.first() else { return true };
    let is_like_first = |(own, _): &(&LayerAdapter, _)| {
        (own.kind, own.parameters.len(), own.rank, own.alpha)
            == (AdapterKind::Lora, 2, first.rank, first.alpha)
    };
    let tensors = Vec::from_iter(adapters.iter().map(|(_, tensors)| &tensors[..]));
    adapters.len() == layers.len()
        && adapters.iter().all(is_like_first)
        && [0, 1].into_iter().all(|factor| as_batch(&tensors, factor, Tensor::detach).is_some())
}

/// The adapters of fused linear layers, which share an input and concatenate their outputs. Together with the frozen
/// layer they form one autograd node.
pub(super) struct FusedLora {
    factors: LoraFactors,
    /// Their columns were added to the dropout in this order.
    layers: Vec<Rc<Factors>>,
}

impl FusedLora {
    pub fn new(layers: &[Rc<Factors>]) -> Option<Self> {
        let (first, tensors) = (layers.first()?, Vec::from_iter(layers.iter().map(|own| &own.tensors[..])));
        let factors = LoraFactors {
            down: as_batch(&tensors, 0, Tensor::detach)?,
            up: as_batch(&tensors, 1, Tensor::detach)?,
            down_grad: as_batch(&tensors, 0, Tensor::grad)?,
            up_grad: as_batch(&tensors, 1, Tensor::grad)?,
            scale: first.adapter.scale(),
        };
        Some(Self { factors, layers: layers.into() })
    }
}

impl Adapter for FusedLora {
    fn forward(&self, Frozen { weight, bias, .. }: Frozen, rows: &Tensor) -> Tensor {
        self.layers.iter().for_each(|layer| layer.note_use());
        let (first, count) = (&self.layers[0], self.layers.len() as i64);
        let mask = first.dropout.mask(
            first.columns,
            count,
            &[rows.size()[0], count * i64::from(first.adapter.rank)],
        );
        lora_linear(rows, (&weight.matrix(), bias), weight.linear_backward(), &self.factors, mask.as_ref())
    }
}

/// Views the values or the gradients of each layer's `factor` as one batch. They must be evenly spaced in their buffer.
fn as_batch(layers: &[&[Dense]], factor: usize, part: fn(&Tensor) -> Tensor) -> Option<Tensor> {
    let mut matrices = Vec::from_iter(layers.iter().map(|own| part(&own[factor].stored).flatten(1, -1)));
    let offset = |matrix: &Tensor| (matrix.data_ptr().addr() / matrix.kind().elt_size_in_bytes()) as i64;
    let strides: Vec<_> = matrices.windows(2).map(|pair| offset(&pair[1]) - offset(&pair[0])).collect();
    let (count, first) = (matrices.len() as i64, matrices.swap_remove(0));
    let Some(&stride) = strides.first() else { return Some(first) };
    let (rows, columns) = first.size2().ok()?;
    (stride > 0 && strides.iter().all(|&other| other == stride))
        .then(|| first.as_strided([count, rows, columns], [stride, columns, 1], None))
}
