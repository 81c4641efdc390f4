use anyhow::Result;
use tch::Tensor;

use super::frozen::Frozen;
use super::loader::Loader;
use crate::lora::Adapter;

/// A linear layer or a 1x1 convolution, over rows of features.
pub(super) struct Linear {
    weight: Frozen,
    bias: Option<Tensor>,
    adapter: Option<Adapter>,
}

impl Linear {
    pub fn load(at: Loader) -> Result<Self> {
        let bias = at.has("bias").then(|| at.tensor("bias")).transpose()?;
        let weight = at.frozen("weight")?.into_matrix();
        Ok(Self { weight, bias, adapter: at.adapter() })
    }

    pub fn trains(&self) -> bool {
        self.adapter.is_some()
    }

    pub fn forward(&self, rows: &Tensor) -> Tensor {
        let output = rows.linear(&self.weight.get(), self.bias.as_ref());
        match &self.adapter {
            Some(adapter) => adapter.add_to(output, rows),
            None => output,
        }
    }
}

pub(super) struct Conv {
    weight: Frozen,
    bias: Tensor,
    stride: i64,
    padding: i64,
}

impl Conv {
    /// A convolution that keeps the picture's size.
    pub fn load(at: Loader) -> Result<Self> {
        let weight = at.frozen("weight")?;
        let padding = weight.size()[2] / 2;
        Ok(Self { weight, bias: at.tensor("bias")?, stride: 1, padding })
    }

    pub fn halving(self, padding: i64) -> Self {
        Self { stride: 2, padding, ..self }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.conv2d(&self.weight.get(), Some(&self.bias), [self.stride; 2], [self.padding; 2], [1, 1], 1)
    }
}

/// How a network's group norms are set up.
#[derive(Clone, Copy)]
pub(super) struct Grouping {
    pub groups: u32,
    pub eps: f64,
}

pub(super) struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    grouping: Grouping,
}

impl GroupNorm {
    pub fn load(at: Loader, grouping: Grouping) -> Result<Self> {
        Ok(Self { weight: at.tensor("weight")?, bias: at.tensor("bias")?, grouping })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(
            self.grouping.groups.into(),
            Some(&self.weight),
            Some(&self.bias),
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
    weight: Tensor,
    bias: Tensor,
    width: i64,
    eps: f64,
}

impl LayerNorm {
    pub fn load(at: Loader, eps: f64) -> Result<Self> {
        let weight = at.tensor("weight")?;
        Ok(Self { width: weight.size1()?, weight, bias: at.tensor("bias")?, eps })
    }

    pub fn forward(&self, rows: &Tensor) -> Tensor {
        rows.layer_norm([self.width], Some(&self.weight), Some(&self.bias), self.eps, true)
    }
}

/// `[batch, channels, height, width]` as one row for each pixel.
pub(super) fn to_rows(picture: &Tensor) -> Tensor {
    picture.permute([0, 2, 3, 1]).flatten(0, 2)
}

/// Adds rows back to the picture that they came from.
pub(super) fn add_rows(picture: &Tensor, rows: &Tensor) -> Tensor {
    let size = picture.size();
    picture + rows.view([size[0], size[2], size[3], size[1]]).permute([0, 3, 1, 2])
}
