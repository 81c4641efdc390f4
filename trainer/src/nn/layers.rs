//! Linear, convolution and normalization layers.

use anyhow::Result;
use tch::Tensor;

use super::adapter::{self, ConvAdapter, ConvParams, LinearAdapter};
use super::assistant::FrozenLora;
use super::loader::Loader;
use super::weight::{BaseWeight, Dense};
use crate::weight_files::concatenate;

/// PyTorch's default.
pub const LAYER_NORM_EPS: f64 = 1e-5;

/// One or more linear layers or 1x1 convolutions that share an input, over its last dimension.
pub struct Linear(Vec<Projection>);

/// What one matrix product computes.
struct Projection {
    weight: Box<dyn BaseWeight>,
    bias: Option<Dense>,
    adapter: Option<Box<dyn LinearAdapter>>,
    assistant: Option<FrozenLora>,
}

impl Projection {
    fn load(layers: &[Loader]) -> Result<Self> {
        let bias = || {
            if let [only] = layers {
                return only.dense("bias");
            }
            let parts = layers.iter().map(|loader| Ok(loader.dense("bias")?.stored)).collect::<Result<_>>();
            parts.map(|parts| Dense::new(concatenate(parts), layers[0].placement.compute))
        };
        let weight = Loader::base_weight(layers, "weight")?;
        Ok(Self {
            bias: layers[0].has("bias").then(bias).transpose()?,
            adapter: adapter::for_linear(layers)?,
            assistant: Loader::assistant(layers, weight.size()[0] / layers.len() as i64)?,
            weight,
        })
    }

    fn forward(&self, rows: &Tensor) -> Tensor {
        let bias = self.bias.as_ref().map(Dense::dequantize);
        let output = match &self.adapter {
            Some(adapter) => adapter.forward(&*self.weight, bias.as_ref(), rows),
            None => self.weight.linear(rows, bias.as_ref()),
        };
        self.assistant.iter().fold(output, |output, assistant| assistant.add_to(output, rows))
    }
}

impl Linear {
    pub fn load(loader: Loader) -> Result<Self> {
        Self::join(&[loader])
    }

    /// Joins layers of the same shape into one, whose output is the concatenation of theirs. Frozen ones are fused.
    pub fn join(layers: &[Loader]) -> Result<Self> {
        let fused = if layers[0].parameter("weight").is_some() { 1 } else { layers.len() };
        layers.chunks(fused).map(Projection::load).collect::<Result<_>>().map(Self)
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        if x.dim() > 2 {
            return self.forward(&x.flatten(0, -2)).unflatten(0, &x.size()[..x.dim() - 1]);
        }
        match &self.0[..] {
            [only] => only.forward(x),
            several => Tensor::cat(&Vec::from_iter(several.iter().map(|part| part.forward(x))), 1),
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
            None => self.weight.convolve(x, &bias, self.params),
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
}

/// The norm in a ResNet block or a VAE.
pub enum ImageNorm {
    Group(GroupNorm),
    /// Qwen-Image's VAE divides each pixel by the root mean square of its channels, and has no bias.
    Rms(Dense),
}

impl ImageNorm {
    pub fn load(loader: Loader, norm_config: GroupNormConfig) -> Result<Self> {
        match loader.has("bias") {
            true => GroupNorm::load(loader, norm_config).map(Self::Group),
            false => loader.dense("weight").map(Self::Rms),
        }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Group(norm) => norm.forward(x),
            Self::Rms(weight) => {
                let gain = weight.dequantize().view([-1, 1, 1]) * (weight.size()[0] as f64).sqrt();
                (x / x.norm_scalaropt_dim(2, [1], true).clamp_min(1e-12)).g_mul_(&gain)
            }
        }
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

/// The sinusoidal embedding of each value, with the cosines first. It is computed on the host in fp32, because the
/// angles reach 1000 radians.
pub fn sinusoidal_embedding(values: &[f32], features: u32) -> Tensor {
    let half = i64::from(features / 2);
    let exponents = Tensor::arange(half, tch::kind::FLOAT_CPU) * -(10_000f64.ln()) / half as f64;
    let angles = Tensor::from_slice(values).outer(&exponents.exp());
    Tensor::cat(&[angles.cos(), angles.sin()], 1)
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
