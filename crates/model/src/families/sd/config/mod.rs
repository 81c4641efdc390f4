//! The numbers in a model's config files. Field names are the files' keys.

mod noise;
mod text;
mod unet;
mod vae;

pub use noise::{NoiseConfig, Prediction};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
pub use text::{Activation, TextConfig};
pub use unet::UnetConfig;
pub use vae::VaeConfig;

use crate::blocks::{Block, Layer};
use crate::files::SCHEDULER;
use crate::{ModelError, ModelFiles, Network};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Sd1,
    Sd2,
    Sdxl,
}

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sd1 => "SD 1.x",
            Self::Sd2 => "SD 2.x",
            Self::Sdxl => "SDXL",
        }
    }

    pub fn text_encoders(self) -> &'static [Network] {
        if self == Self::Sdxl {
            &[Network::TextEncoder, Network::TextEncoder2]
        } else {
            &[Network::TextEncoder]
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub family: Family,
    pub unet: UnetConfig,
    pub vae: VaeConfig,
    /// One for each of [`Family::text_encoders`].
    pub texts: Vec<TextConfig>,
    pub noise: NoiseConfig,
}

impl Architecture {
    pub fn read(files: &ModelFiles) -> Result<Self, ModelError> {
        let unet: UnetConfig = read(files, Network::Unet.config())?;
        let mut texts =
            vec![TextConfig { projection_dim: None, ..read(files, Network::TextEncoder.config())? }];
        let family = match (unet.addition_time_embed_dim, texts[0].hidden_act) {
            (Some(_), _) => Family::Sdxl,
            (None, Activation::Gelu) => Family::Sd2,
            (None, Activation::QuickGelu) => Family::Sd1,
        };
        if family == Family::Sdxl {
            texts.push(read(files, Network::TextEncoder2.config())?);
        }
        let architecture = Self {
            family,
            unet,
            vae: read(files, Network::Vae.config())?,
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
            || added.is_some() != (self.family == Family::Sdxl)
            || texts.iter().any(|text| text.max_position_embeddings != texts[0].max_position_embeddings)
        {
            Some("its UNet was made for other text encoders".into())
        } else {
            (noise.rescale_betas_zero_snr && noise.prediction_type == Prediction::Epsilon)
                .then(|| "zero terminal SNR needs prediction = \"v\", and it predicts epsilon".into())
        }
    }

    /// Such a UNet also takes a mask, and the latents of the masked image.
    pub fn is_inpainting(&self) -> bool {
        self.unet.in_channels == 2 * self.vae.latent_channels + 1
    }

    pub fn networks(&self) -> impl Iterator<Item = Network> + use<> {
        [Network::Unet, Network::Vae].into_iter().chain(self.family.text_encoders().iter().copied())
    }

    /// `network` is one of [`Family::text_encoders`].
    pub fn text(&self, network: Network) -> &TextConfig {
        &self.texts[usize::from(network == Network::TextEncoder2)]
    }

    /// The side of the images that the model was trained on.
    pub fn native_resolution(&self) -> u32 {
        self.unet.sample_size * self.vae.shrink()
    }

    /// Every layer that the network's weight file must hold.
    pub fn layers(&self, network: Network) -> Vec<Layer> {
        let of = |blocks: Vec<Block>| blocks.iter().flat_map(Block::layers).collect::<Vec<_>>();
        match network {
            Network::Unet => [self.unet.time_layers(), of(self.unet.blocks())].concat(),
            Network::Vae => [of(self.vae.encoder()), of(self.vae.decoder())].concat(),
            text => self.text(text).layers(),
        }
    }
}

trait Config: DeserializeOwned {
    /// Options that coord has one implementation of, each with its value as JSON. Ignoring another
    /// value would train a different network without a word.
    const FIXED: &[(&str, &str)];

    /// Refuses numbers that would make no network, or an absurdly large one.
    fn is_sound(&self) -> bool;
}

fn read<C: Config>(files: &ModelFiles, file: &str) -> Result<C, ModelError> {
    let mut keys: Map<String, Value> = files.json(file)?;
    keys.retain(|_, value| !value.is_null());
    for (key, supported) in C::FIXED {
        let is_supported = |value: &Value| match value.as_f64() {
            Some(number) => supported.parse() == Ok(number),
            None => serde_json::from_str(supported).is_ok_and(|supported: Value| supported == *value),
        };
        if let Some(value) = keys.get(*key).filter(|value| !is_supported(value)) {
            return Err(ModelError::Unsupported(format!("its {file} sets {key} to {value}")));
        }
    }
    let config: C = serde_json::from_value(keys.into()).map_err(|error| ModelError::file(file, error))?;
    if config.is_sound() { Ok(config) } else { Err(ModelError::file(file, "its sizes do not fit together")) }
}

const MAX_WIDTH: u32 = 1 << 14;

fn divides(part: u32, whole: u32) -> bool {
    (1..=MAX_WIDTH).contains(&whole) && whole.is_multiple_of(part)
}
