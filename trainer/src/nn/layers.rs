//! Linear, convolution and normalization layers.

use anyhow::Result;
use tch::Tensor;

use super::adapter::{self, ConvAdapter, ConvParams, LinearAdapter};
use super::loader::Loader;
use super::weight::{BaseWeight, Dense, concatenate};

/// PyTorch's default.
pub const LAYER_NORM_EPS: f64 = 1e-5;

/// A linear layer or a 1x1 convolution, over a `[rows, features]` input.
pub struct Linear {
    weight: Box<dyn BaseWeight>,
    bias: Option<Dense>,
    adapter: Option<Box<dyn LinearAdapter>>,
}

impl Linear {
    pub fn load(loader: Loader) -> Result<Self> {
        Self::join(&[loader])
    }

    /// Fuses frozen layers of the same shape into one, whose output is the concatenation of theirs.
    pub fn join(layers: &[Loader]) -> Result<Self> {
        let bias = || {
            let parts = layers.iter().map(|loader| Ok(loader.dense("bias")?.stored)).collect::<Result<_>>();
            parts.map(|parts| Dense::new(concatenate(parts), layers[0].placement.compute))
        };
        Ok(Self {
            weight: Loader::base_weight(layers, "weight")?,
            bias: layers[0].has("bias").then(bias).transpose()?,
            adapter: adapter::for_linear(layers)?,
        })
    }

    pub fn forward(&self, rows: &Tensor) -> Tensor {
        let bias = self.bias.as_ref().map(Dense::dequantize);
        match &self.adapter {
            Some(adapter) => adapter.forward(&*self.weight, bias.as_ref(), rows),
            None => self.weight.linear(rows, bias.as_ref()),
        }
    }
}

pub struct Conv {
    weight: Box<dyn BaseWeight>,
    bias: Dense,
    adapter: Option<Box<dyn ConvAdapter>>,
    params: ConvParams,
}

impl Conv {
    /// Loads a convolution with stride 1 and "same" padding.
    pub fn load(loader: Loader) -> Result<Self> {
        let weight = Loader::base_weight(std::slice::from_ref(&loader), "weight")?;
        let params = ConvParams { stride: 1, padding: weight.size()[2] / 2 };
        Ok(Self { weight, bias: loader.dense("bias")?, adapter: adapter::for_conv(&loader), params })
    }

    pub fn strided(self, padding: i64) -> Self {
        Self { params: ConvParams { stride: 2, padding }, ..self }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let bias = self.bias.dequantize();
        match &self.adapter {
            Some(adapter) => adapter.forward(&*self.weight, &bias, x, self.params),
            None => self.params.convolve(x, &self.weight.dequantize(), Some(&bias)),
        }
    }
}

#[derive(Clone, Copy)]
pub struct GroupNormConfig {
    pub groups: u32,
    pub eps: f64,
}

pub struct GroupNorm {
    weight: Dense,
    bias: Dense,
    norm_config: GroupNormConfig,
}

impl GroupNorm {
    pub fn load(loader: Loader, norm_config: GroupNormConfig) -> Result<Self> {
        Ok(Self { weight: loader.dense("weight")?, bias: loader.dense("bias")?, norm_config })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        x.group_norm(
            self.norm_config.groups.into(),
            Some(self.weight.dequantize()),
            Some(self.bias.dequantize()),
            self.norm_config.eps,
            true,
        )
    }

    /// Applies the norm and then SiLU, in place if no gradient is needed.
    pub fn forward_silu(&self, x: &Tensor) -> Tensor {
        let mut normed = self.forward(x);
        if normed.requires_grad() { normed.silu() } else { normed.silu_() }
    }
}

pub struct LayerNorm {
    weight: Dense,
    bias: Dense,
    width: i64,
    eps: f64,
}

impl LayerNorm {
    pub fn load(loader: Loader, eps: f64) -> Result<Self> {
        let weight = loader.dense("weight")?;
        Ok(Self { width: weight.size()[0], weight, bias: loader.dense("bias")?, eps })
    }

    pub fn forward(&self, rows: &Tensor) -> Tensor {
        rows.layer_norm(
            [self.width],
            Some(self.weight.dequantize()),
            Some(self.bias.dequantize()),
            self.eps,
            true,
        )
    }
}

/// Flattens `[batch, channels, height, width]` to `[batch * height * width, channels]`.
pub fn to_rows(image: &Tensor) -> Tensor {
    image.permute([0, 2, 3, 1]).flatten(0, 2)
}

/// Undoes [`to_rows`] on `rows`, and adds the result to `image` as a residual.
pub fn add_rows(image: &Tensor, rows: &Tensor) -> Tensor {
    let size = image.size();
    image + rows.view([size[0], size[2], size[3], size[1]]).permute([0, 3, 1, 2])
}
