//! The transformers. Their activations are `[batch, tokens, width]`, and each block is one segment for gradient
//! checkpointing.

mod anima;
mod joint;
mod krea2;
mod parts;
mod z_image;

use anyhow::Result;
use coord_model::families::flow::transformer::TransformerConfig;

use crate::family::Denoiser;
use crate::nn::Loader;

pub(super) fn load(loader: Loader, config: &TransformerConfig) -> Result<Box<dyn Denoiser>> {
    Ok(match config {
        TransformerConfig::ZImage(config) => Box::new(z_image::ZImage::load(loader, config)?),
        TransformerConfig::Joint(config) => Box::new(joint::Joint::load(loader, config)?),
        TransformerConfig::Krea2(config) => Box::new(krea2::Krea2::load(loader, config)?),
        TransformerConfig::Anima(config) => Box::new(anima::Anima::load(loader, config)?),
    })
}
