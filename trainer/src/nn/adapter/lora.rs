//! LoRA (Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models", 2021), and LoCon, its form for convolutions.

use std::rc::Rc;

use anyhow::{Result, ensure};
use coord_model::parameters::ParameterKind;
use tch::Tensor;

use super::{ConvAdapter, ConvParams, LinearAdapter};
use crate::nn::Loader;
use crate::nn::dropout::{Columns, Dropout};
use crate::nn::weight::{BaseWeight, Dense};
use crate::torch::{LoraFactors, lora_linear};

/// One layer's low-rank update: `scale * up * down`.
struct LoraAdapter {
    down: Dense,
    up: Dense,
    scale: f64,
    dropout: Rc<Dropout>,
    columns: Columns,
}

impl LoraAdapter {
    fn load(loader: &Loader) -> Option<Self> {
        let ((parameter, down), (_, up)) = loader.parameter("down").zip(loader.parameter("up"))?;
        let ParameterKind::Down(alpha) = parameter.kind else { return None };
        let (rank, dropout) = (parameter.shape[0], loader.dropout()?.clone());
        let columns = dropout.add_layer(&parameter.name, rank.into());
        Some(Self { down, up, scale: alpha / f64::from(rank), dropout, columns })
    }
}

pub(super) fn for_conv(layer: &Loader) -> Option<Box<dyn ConvAdapter>> {
    Some(Box::new(LoraAdapter::load(layer)?))
}

impl ConvAdapter for LoraAdapter {
    fn forward(&self, base: &dyn BaseWeight, bias: &Tensor, x: &Tensor, params: ConvParams) -> Tensor {
        let frozen = base.convolve(x, bias, params);
        let mut low_rank = params.convolve(x, &self.down.dequantize(), None);
        if self.scale != 1.0 {
            low_rank *= self.scale;
        }
        if let Some(mask) = self.dropout.mask(self.columns, 1, &low_rank.size()) {
            low_rank *= mask;
        }
        ConvParams { stride: 1, padding: 0 }.convolve(&low_rank, &self.up.dequantize(), None) + frozen
    }
}

/// The adapters of fused linear layers, which share an input and concatenate their outputs. Together with the frozen
/// layer they form one autograd node.
struct FusedLora {
    factors: LoraFactors,
    count: i64,
    dropout: Rc<Dropout>,
    /// The first adapter's columns. The others were added to `dropout` right after it.
    columns: Columns,
}

pub(super) fn for_linear(layers: &[Loader]) -> Result<Option<Box<dyn LinearAdapter>>> {
    let adapters: Vec<_> = layers.iter().filter_map(LoraAdapter::load).collect();
    let Some(first) = adapters.first() else { return Ok(None) };
    let batch = |part: fn(&LoraAdapter) -> Tensor| {
        as_batch(Vec::from_iter(adapters.iter().map(|adapter| part(adapter).flatten(1, -1))))
    };
    let factors = LoraFactors {
        down: batch(|adapter| adapter.down.stored.detach())?,
        up: batch(|adapter| adapter.up.stored.detach())?,
        down_grad: batch(|adapter| adapter.down.stored.grad())?,
        up_grad: batch(|adapter| adapter.up.stored.grad())?,
        scale: first.scale,
    };
    let dropout = first.dropout.clone();
    Ok(Some(Box::new(FusedLora { factors, dropout, count: adapters.len() as i64, columns: first.columns })))
}

impl LinearAdapter for FusedLora {
    fn forward(&self, base: &dyn BaseWeight, bias: Option<&Tensor>, rows: &Tensor) -> Tensor {
        let ranks = self.count * self.factors.up.size().pop().unwrap_or_default();
        let mask = self.dropout.mask(self.columns, self.count, &[rows.size()[0], ranks]);
        lora_linear(rows, (&base.matrix(), bias), base.linear_backward(), &self.factors, mask.as_ref())
    }
}

/// Views matrices that are evenly spaced in a flat buffer as one batch, without copying.
fn as_batch(mut matrices: Vec<Tensor>) -> Result<Tensor> {
    let offset = |matrix: &Tensor| (matrix.data_ptr().addr() / matrix.kind().elt_size_in_bytes()) as i64;
    let strides: Vec<_> = matrices.windows(2).map(|pair| offset(&pair[1]) - offset(&pair[0])).collect();
    let (count, first) = (matrices.len() as i64, matrices.swap_remove(0));
    let Some(&stride) = strides.first() else { return Ok(first) };
    ensure!(
        stride > 0 && strides.iter().all(|&other| other == stride),
        "the fused layers' adapters are not evenly spaced in the parameter buffer"
    );
    let (rows, columns) = first.size2()?;
    Ok(first.as_strided([count, rows, columns], [stride, columns, 1], None))
}
