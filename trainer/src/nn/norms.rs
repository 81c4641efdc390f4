//! The norms of a diffusion transformer, with the scales and shifts that its time embedding gives them (Peebles and
//! Xie, "Scalable Diffusion Models with Transformers", 2023).
//!
//! Tokens are `[batch, tokens, width]`, and a scale or a shift is `[batch, 1, width]`. For a single image those are
//! folded into the norm's own weight, which saves a pass over the tokens in each direction.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Loader;
use super::weight::{BaseWeight, Dense};
use crate::fused;

/// The epsilon of every layer norm without weights in these models.
const LAYER_NORM_EPS: f64 = 1e-6;

/// Root mean square norm (Zhang and Sennrich, 2019), over the last dimension.
pub struct RmsNorm {
    weight: Dense,
    eps: f64,
    /// Whether the stored weight is the gain minus one, as in Krea 2.
    is_zero_centred: bool,
}

impl RmsNorm {
    pub fn load(loader: Loader, eps: f64) -> Result<Self> {
        Ok(Self { weight: loader.dense("weight")?, eps, is_zero_centred: false })
    }

    /// The weight stays in fp32, where adding one to it loses nothing.
    pub fn load_zero_centred(mut loader: Loader, eps: f64) -> Result<Self> {
        loader.placement.compute = Kind::Float;
        Ok(Self { is_zero_centred: true, ..Self::load(loader, eps)? })
    }

    fn gain(&self) -> Tensor {
        if self.is_zero_centred { self.weight.dequantize() + 1.0 } else { self.weight.dequantize() }
    }

    fn with_gain(&self, x: &Tensor, gain: Tensor) -> Tensor {
        x.rms_norm([gain.numel() as i64], Some(gain.view(-1).to_kind(x.kind())), self.eps)
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.with_gain(x, self.gain())
    }

    pub fn scaled(&self, x: &Tensor, scale: &Tensor) -> Tensor {
        if scale.size()[0] == 1 { self.with_gain(x, self.gain() * scale) } else { self.forward(x) * scale }
    }
}

/// Layer norm without weights, times `1 + scale`, plus any `shift`.
pub fn modulated_layer_norm(x: &Tensor, scale: &Tensor, shift: Option<&Tensor>) -> Tensor {
    if let Some(normed) = fused::modulated_layer_norm(x, scale, shift, LAYER_NORM_EPS) {
        return normed;
    }
    let (gain, (batch, _, width)) = (scale + 1.0, scale.size3().unwrap_or_default());
    if batch == 1 {
        return x.layer_norm(
            [width],
            Some(gain.view(-1)),
            shift.map(|shift| shift.reshape(-1)),
            LAYER_NORM_EPS,
            true,
        );
    }
    let normed = x.layer_norm([width], None::<Tensor>, None, LAYER_NORM_EPS, true);
    shift.map_or_else(|| &normed * &gain, |shift| shift.addcmul(&normed, &gain))
}

/// Splits `[batch, N * width]` values into `N` scales, shifts or gates.
pub fn modulations<const N: usize>(values: &Tensor) -> [Tensor; N] {
    let mut parts = values.view([values.size()[0], N as i64, 1, -1]).unbind(1).into_iter();
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}
