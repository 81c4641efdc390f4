//! Stable Diffusion's config files. Field names are the files' keys.

mod noise;
mod text;
mod unet;
mod vae;

pub use noise::NoiseConfig;
pub use text::{Activation, TextConfig};
pub use unet::UnetConfig;
pub use vae::VaeConfig;

use super::blocks::Block;
use crate::config::{Prediction, divides, read};
use crate::files::SCHEDULER;
use crate::layer::Layer;
use crate::{Component, ModelError, ModelFiles};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    Sd1,
    Sd2,
    Sdxl,
}

impl Version {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sd1 => "SD 1.x",
            Self::Sd2 => "SD 2.x",
            Self::Sdxl => "SDXL",
        }
    }

    pub fn text_encoders(self) -> &'static [Component] {
        if self == Self::Sdxl {
            &[Component::TextEncoder, Component::TextEncoder2]
        } else {
            &[Component::TextEncoder]
        }
    }
}

/// The configs of one Stable Diffusion model.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub version: Version,
    pub unet: UnetConfig,
    pub vae: VaeConfig,
    /// One for each of [`Version::text_encoders`].
    pub texts: Vec<TextConfig>,
    pub noise: NoiseConfig,
}

impl Architecture {
    pub fn read(files: &ModelFiles) -> Result<Self, ModelError> {
        let unet: UnetConfig = read(files, Component::Unet.config())?;
        let mut texts =
            vec![TextConfig { projection_dim: None, ..read(files, Component::TextEncoder.config())? }];
        let version = match (unet.addition_time_embed_dim, texts[0].hidden_act) {
            (Some(_), _) => Version::Sdxl,
            (None, Activation::Gelu) => Version::Sd2,
            (None, Activation::QuickGelu) => Version::Sd1,
        };
        if version == Version::Sdxl {
            texts.push(read(files, Component::TextEncoder2.config())?);
        }
        let architecture = Self {
            version,
            unet,
            vae: read(files, Component::Vae.config())?,
            texts,
            noise: read(files, SCHEDULER)?,
        };
        architecture.mismatch().map_or(Ok(architecture), |cause| Err(ModelError::Unsupported(cause)))
    }

    fn mismatch(&self) -> Option<String> {
        let Self { unet, vae, texts, noise, .. } = self;
        let pooled = texts.last()?.projection_dim.filter(|&width| divides(1, width));
        let added = unet.addition_time_embed_dim.zip(pooled).map(|(features, pooled)| 6 * features + pooled);
        if unet.out_channels != vae.latent_channels
            || unet.in_channels != vae.latent_channels && !self.is_inpainting()
        {
            Some(format!(
                "its UNet takes {} channels, as an upscaling or editing model does",
                unet.in_channels
            ))
        } else if unet.cross_attention_dim != texts.iter().map(|text| text.hidden_size).sum::<u32>()
            || added != unet.projection_class_embeddings_input_dim
            || added.is_some() != (self.version == Version::Sdxl)
            || texts.iter().any(|text| text.max_position_embeddings != texts[0].max_position_embeddings)
        {
            Some("its UNet was made for other text encoders".into())
        } else {
            (noise.rescale_betas_zero_snr && noise.prediction_type == Prediction::Epsilon)
                .then(|| "zero terminal SNR needs prediction = \"v\", and it predicts epsilon".into())
        }
    }

    /// An inpainting UNet also takes a mask and the latents of the masked image.
    pub fn is_inpainting(&self) -> bool {
        self.unet.in_channels == 2 * self.vae.latent_channels + 1
    }

    /// `component` must be one of [`Version::text_encoders`].
    pub fn text(&self, component: Component) -> &TextConfig {
        &self.texts[usize::from(component == Component::TextEncoder2)]
    }

    /// Every layer that the component's weight file must hold.
    pub fn layers(&self, component: Component) -> Vec<Layer> {
        let layers_of = |blocks: Vec<Block>| blocks.iter().flat_map(Block::layers).collect::<Vec<_>>();
        match component {
            Component::Unet => [self.unet.time_layers(), layers_of(self.unet.blocks())].concat(),
            Component::Vae => [layers_of(self.vae.encoder()), layers_of(self.vae.decoder())].concat(),
            text => self.text(text).layers(),
        }
    }
}
