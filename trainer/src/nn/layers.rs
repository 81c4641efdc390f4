use anyhow::Result;
use tch::Tensor;

use super::loader::Loader;
use super::lora::{LoraAdapter, RowAdapters};
use super::weight::Weight;

/// PyTorch's default.
pub(super) const LAYER_NORM_EPS: f64 = 1e-5;

/// A linear layer or a 1x1 convolution, over rows of features.
pub(super) struct Linear {
    weight: Weight,
    bias: Option<Weight>,
    adapters: Option<RowAdapters>,
}

impl Linear {
    pub fn load(at: Loader) -> Result<Self> {
        Self::join(&[at])
    }

    /// Frozen layers of one shape as one, whose outputs are theirs side by side.
    pub fn join(layers: &[Loader]) -> Result<Self> {
        let joined = |read: fn(&Loader) -> Result<Weight>| {
            layers.iter().map(read).collect::<Result<_>>().map(Weight::join)
        };
        Ok(Self {
            weight: joined(|at| at.large("weight"))?,
            bias: layers[0].has("bias").then(|| joined(|at| at.small("bias"))).transpose()?,
            adapters: RowAdapters::join(layers.iter().filter_map(Loader::adapter).collect())?,
        })
    }

    pub fn forward(&self, rows: &Tensor) -> Tensor {
        let (weight, bias) = (self.weight.matrix(), self.bias.as_ref().map(Weight::get));
        match &self.adapters {
            Some(adapters) => adapters.project(rows, (&weight, bias.as_ref())),
            None => rows.linear(&weight, bias),
        }
    }
}

pub(super) struct Conv {
    weight: Weight,
    bias: Weight,
    adapter: Option<LoraAdapter>,
    stride: i64,
    padding: i64,
}

impl Conv {
    /// A convolution that keeps the image's size.
    pub fn load(at: Loader) -> Result<Self> {
        let weight = at.large("weight")?;
        let padding = weight.size()[2] / 2;
        Ok(Self { weight, bias: at.small("bias")?, adapter: at.adapter(), stride: 1, padding })
    }

    pub fn halving(self, padding: i64) -> Self {
        Self { stride: 2, padding, ..self }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let output = x.conv2d(
            &self.weight.get(),
            Some(self.bias.get()),
            [self.stride; 2],
            [self.padding; 2],
            [1, 1],
            1,
        );
        self.adapter
            .iter()
            .fold(output, |output, adapter| adapter.add_to_image(output, x, self.stride, self.padding))
    }
}

/// How a network's group norms are set up.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub groups: u32,
    pub eps: f64,
}

pub(super) struct GroupNorm {
    weight: Weight,
    bias: Weight,
    grouping: Grouping,
}

impl GroupNorm {
    pub fn load(at: Loader, grouping: Grouping) -> Result<Self> {
        Ok(Self { weight: at.small("weight")?, bias: at.small("bias")?, grouping })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(
            self.grouping.groups.into(),
            Some(self.weight.get()),
            Some(self.bias.get()),
            self.grouping.eps,
            true,
        )
    }

    /// The norm, then SiLU. Without a backward pass to feed, one buffer does for both.
    pub fn activate(&self, x: &Tensor) -> Tensor {
        let mut normed = self.forward(x);
        if normed.requires_grad() { normed.silu() } else { normed.silu_() }
    }
}

pub(super) struct LayerNorm {
    weight: Weight,
    bias: Weight,
    width: i64,
    eps: f64,
}

impl LayerNorm {
    pub fn load(at: Loader, eps: f64) -> Result<Self> {
        let weight = at.small("weight")?;
        Ok(Self { width: weight.size()[0], weight, bias: at.small("bias")?, eps })
    }

    pub fn forward(&self, rows: &Tensor) -> Tensor {
        rows.layer_norm([self.width], Some(self.weight.get()), Some(self.bias.get()), self.eps, true)
    }
}

/// `[batch, channels, height, width]` as one row for each pixel.
pub(super) fn to_rows(image: &Tensor) -> Tensor {
    image.permute([0, 2, 3, 1]).flatten(0, 2)
}

/// Adds rows back to the image that they came from.
pub(super) fn add_rows(image: &Tensor, rows: &Tensor) -> Tensor {
    let size = image.size();
    image + rows.view([size[0], size[2], size[3], size[1]]).permute([0, 3, 1, 2])
}
