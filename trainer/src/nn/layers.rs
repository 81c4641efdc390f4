//! Linear, convolution and normalization layers.

use std::rc::Rc;

use anyhow::Result;
use tch::Tensor;

use super::adapter::{self, Adapter, ConvParams, Frozen, Product};
use super::assistant::FrozenLora;
use super::loader::Loader;
use super::weight::{BaseWeight, Dense};
use crate::fused::{self, Gate};
use crate::weight_files::concatenate;

/// PyTorch's default.
pub const LAYER_NORM_EPS: f64 = 1e-5;

/// One or more linear layers or 1x1 convolutions that share an input, over its last dimension.
pub struct Linear(Vec<Projection>);

/// What one matrix product computes.
struct Projection {
    weight: Rc<dyn BaseWeight>,
    bias: Option<Dense>,
    adapter: Option<Box<dyn Adapter>>,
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
            adapter: adapter::load(layers, Product::Linear)?,
            assistant: Loader::assistant(layers, weight.size()[0] / layers.len() as i64)?,
            weight: weight.into(),
        })
    }

    fn forward(&self, rows: &Tensor) -> Tensor {
        let bias = self.bias.as_ref().map(Dense::dequantize);
        let frozen = Frozen { weight: &self.weight, bias: bias.as_ref(), product: Product::Linear };
        let output = self
            .adapter
            .as_ref()
            .map_or_else(|| frozen.forward(rows), |adapter| adapter.forward(frozen, rows));
        self.assistant.iter().fold(output, |output, assistant| assistant.add_to(output, rows))
    }
}

impl Linear {
    pub fn load(loader: Loader) -> Result<Self> {
        Self::join(&[loader])
    }

    /// Joins layers of the same shape into one, whose output is the concatenation of theirs. They are fused if they can be.
    pub fn join(layers: &[Loader]) -> Result<Self> {
        let fused = if layers[0].parameter("weight").is_some() || !adapter::can_fuse(layers) {
            1
        } else {
            layers.len()
        };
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
    weight: Rc<dyn BaseWeight>,
    bias: Dense,
    adapter: Option<Box<dyn Adapter>>,
    params: ConvParams,
}

impl Conv {
    /// Loads a convolution with stride 1 and "same" padding.
    pub fn load(loader: Loader) -> Result<Self> {
        let mut weight = Loader::base_weight(std::slice::from_ref(&loader), "weight")?;
        // A convolution's output takes its weight's layout, and every other layer keeps that of its input.
        if loader.placement.channels_last {
            weight = Box::new(Dense::new(channels_last(&weight.dequantize()), loader.placement.compute));
        }
        let kernel = weight.size()[2];
        let params = ConvParams { kernel, stride: 1, padding: kernel / 2 };
        let adapter = adapter::load(std::slice::from_ref(&loader), Product::Conv(params))?;
        Ok(Self { weight: weight.into(), bias: loader.dense("bias")?, adapter, params })
    }

    pub fn strided(self, padding: i64) -> Self {
        Self { params: ConvParams { stride: 2, padding, ..self.params }, ..self }
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let bias = self.bias.dequantize();
        let frozen = Frozen { weight: &self.weight, bias: Some(&bias), product: Product::Conv(self.params) };
        self.adapter.as_ref().map_or_else(|| frozen.forward(x), |adapter| adapter.forward(frozen, x))
    }
}

/// A norm's weight and bias, and what an adapter adds to them.
struct Affine {
    base: [Dense; 2],
    changes: Vec<Dense>,
}

impl Affine {
    fn load(loader: &Loader) -> Result<Self> {
        let changes = loader.adapter().map(|(_, changes)| changes).unwrap_or_default();
        Ok(Self { base: [loader.dense("weight")?, loader.dense("bias")?], changes })
    }

    fn weight_and_bias(&self) -> [Tensor; 2] {
        let changed = |at: usize| {
            self.changes
                .get(at)
                .into_iter()
                .fold(self.base[at].dequantize(), |base, change| base + change.dequantize())
        };
        [0, 1].map(changed)
    }
}

#[derive(Clone, Copy)]
pub struct GroupNormConfig {
    pub groups: u32,
    pub eps: f64,
}

pub struct GroupNorm {
    affine: Affine,
    norm_config: GroupNormConfig,
}

impl GroupNorm {
    pub fn load(loader: Loader, norm_config: GroupNormConfig) -> Result<Self> {
        Ok(Self { affine: Affine::load(&loader)?, norm_config })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.apply(x, false)
    }

    fn apply(&self, x: &Tensor, silu: bool) -> Tensor {
        group_norm(x, self.affine.weight_and_bias().each_ref(), self.norm_config, silu)
    }
}

/// `affine` is the weight and the bias.
pub fn group_norm(x: &Tensor, affine: [&Tensor; 2], config: GroupNormConfig, silu: bool) -> Tensor {
    let groups = config.groups.into();
    fused::group_norm(x, affine, groups, config.eps, silu).unwrap_or_else(|| {
        let normed = x.group_norm(groups, Some(affine[0]), Some(affine[1]), config.eps, true);
        if silu { into_silu(normed) } else { normed }
    })
}

/// Works in place if no gradient is needed.
fn into_silu(mut x: Tensor) -> Tensor {
    if x.requires_grad() { x.silu() } else { x.silu_() }
}

/// Halves the last dimension.
pub fn gated(x: &Tensor, gate: Gate) -> Tensor {
    fused::gated(x, gate).unwrap_or_else(|| {
        let halves = x.chunk(2, -1);
        match gate {
            Gate::SwiGlu => halves[0].silu() * &halves[1],
            Gate::GeGlu => &halves[0] * halves[1].gelu("none"),
        }
    })
}

/// The same images or convolution kernels, with each pixel's channels side by side in memory.
pub fn channels_last(x: &Tensor) -> Tensor {
    x.permute([0, 2, 3, 1]).contiguous().permute([0, 3, 1, 2])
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

    /// Applies the norm and then SiLU.
    pub fn forward_silu(&self, x: &Tensor) -> Tensor {
        if let Self::Group(norm) = self { norm.apply(x, true) } else { into_silu(self.forward(x)) }
    }
}

pub struct LayerNorm {
    affine: Affine,
    width: i64,
    eps: f64,
}

impl LayerNorm {
    pub fn load(loader: Loader, eps: f64) -> Result<Self> {
        let affine = Affine::load(&loader)?;
        Ok(Self { width: affine.base[0].size()[0], affine, eps })
    }

    pub fn forward(&self, rows: &Tensor) -> Tensor {
        let [weight, bias] = self.affine.weight_and_bias();
        rows.layer_norm([self.width], Some(weight), Some(bias), self.eps, true)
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
