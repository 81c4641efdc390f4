//! diffusers' `ResnetBlock2D`.

use anyhow::Result;
use tch::Tensor;

use crate::nn::layers::{Conv, GroupNormConfig, ImageNorm, Linear};
use crate::nn::loader::Loader;

pub(super) struct Resnet {
    norm1: ImageNorm,
    conv1: Conv,
    time_emb_proj: Option<Linear>,
    norm2: ImageNorm,
    conv2: Conv,
    conv_shortcut: Option<Conv>,
}

impl Resnet {
    pub fn load(loader: Loader, norm_config: GroupNormConfig) -> Result<Self> {
        Ok(Self {
            norm1: ImageNorm::load(loader.child("norm1"), norm_config)?,
            conv1: Conv::load(loader.child("conv1"))?,
            time_emb_proj: loader
                .has("time_emb_proj.weight")
                .then(|| Linear::load(loader.child("time_emb_proj")))
                .transpose()?,
            norm2: ImageNorm::load(loader.child("norm2"), norm_config)?,
            conv2: Conv::load(loader.child("conv2"))?,
            conv_shortcut: loader
                .has("conv_shortcut.weight")
                .then(|| Conv::load(loader.child("conv_shortcut")))
                .transpose()?,
        })
    }

    /// `time` is the timestep embedding, after SiLU.
    pub fn forward(&self, x: &Tensor, time: Option<&Tensor>) -> Tensor {
        // Reassigning `hidden` frees the previous activation, which in the VAE is hundreds of megabytes.
        let mut hidden = self.norm1.forward_silu(x);
        hidden = self.conv1.forward(&hidden);
        if let Some((projection, time)) = self.time_emb_proj.as_ref().zip(time) {
            hidden += projection.forward(time).view([time.size()[0], -1, 1, 1]);
        }
        hidden = self.norm2.forward_silu(&hidden);
        hidden = self.conv2.forward(&hidden);
        match &self.conv_shortcut {
            Some(shortcut) => hidden += shortcut.forward(x),
            None => hidden += x,
        }
        hidden
    }
}
