//! The numbers in a model's config files. Field names are the files' keys.

mod noise;
mod text;
mod unet;
mod vae;

pub use noise::NoiseConfig;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
pub use text::{Activation, TextConfig};
pub use unet::UnetConfig;
pub use vae::VaeConfig;

use crate::blocks::{Block, Layer};
use crate::files::SCHEDULER;
use crate::{ModelError, ModelFiles, Network};

#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    pub unet: UnetConfig,
    pub vae: VaeConfig,
    pub text: TextConfig,
    pub noise: NoiseConfig,
}

impl Architecture {
    pub fn read(files: &ModelFiles) -> Result<Self, ModelError> {
        let unet: UnetConfig = read(files, Network::Unet.config())?;
        let vae: VaeConfig = read(files, Network::Vae.config())?;
        let text: TextConfig = read(files, Network::TextEncoder.config())?;
        if unet.in_channels != vae.latent_channels || unet.out_channels != vae.latent_channels {
            let channels = unet.in_channels;
            return Err(ModelError::Unsupported(format!(
                "its UNet takes {channels} channels, so it is an inpainting or other special model"
            )));
        }
        if unet.cross_attention_dim != text.hidden_size {
            return Err(ModelError::Unsupported("its UNet was made for another text encoder".into()));
        }
        Ok(Self { unet, vae, text, noise: read(files, SCHEDULER)? })
    }

    /// The side of the pictures that the model was trained on.
    pub fn native_resolution(&self) -> u32 {
        self.unet.sample_size * self.vae.shrink()
    }

    /// Every layer that the network's weight file must hold.
    pub fn layers(&self, network: Network) -> Vec<Layer> {
        let of = |blocks: Vec<Block>| blocks.iter().flat_map(Block::layers).collect::<Vec<_>>();
        match network {
            Network::Unet => [self.unet.time_layers().into(), of(self.unet.blocks())].concat(),
            Network::Vae => [of(self.vae.encoder()), of(self.vae.decoder())].concat(),
            Network::TextEncoder => self.text.layers(),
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
            return Err(ModelError::Unsupported(format!("the model's {file} sets {key} to {value}")));
        }
    }
    let config: C = serde_json::from_value(keys.into()).map_err(|error| ModelError::file(file, error))?;
    if config.is_sound() { Ok(config) } else { Err(ModelError::file(file, "its sizes do not fit together")) }
}

const MAX_WIDTH: u32 = 1 << 14;

fn divides(part: u32, whole: u32) -> bool {
    (1..=MAX_WIDTH).contains(&whole) && whole.is_multiple_of(part)
}
