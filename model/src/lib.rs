//! What a model is, without torch: its files, configs, layer shapes, weights and tokenizer.

mod adapters;
pub mod blocks;
pub mod config;
mod error;
pub mod files;
mod hub;
pub mod needs;
mod source;
mod tokenizer;
mod weights;

pub use adapters::{AdaptedLayer, AdapterSet, adapted_layers};
pub use config::Architecture;
pub use error::ModelError;
pub use files::{ModelFiles, Network};
pub use source::{Source, locate};
pub use tokenizer::{Tokenizer, Tokens};
pub use weights::{Element, TensorInfo, WeightFile};

/// A model whose configs, tokenizer and weights have been checked against each other.
pub struct Model {
    pub architecture: Architecture,
    pub tokenizer: Tokenizer,
    pub unet: WeightFile,
    pub vae: WeightFile,
    pub text_encoder: WeightFile,
}

impl Model {
    /// Reads everything but the weights' values.
    pub fn open(files: &ModelFiles) -> Result<Self, ModelError> {
        let architecture = Architecture::read(files)?;
        let weights = |network: Network| {
            WeightFile::open(files.path(network.weights())?, &architecture.layers(network))
                .map_err(|problem| ModelError::file(network.weights(), problem))
        };
        Ok(Self {
            tokenizer: Tokenizer::read(files, &architecture.text)?,
            unet: weights(Network::Unet)?,
            vae: weights(Network::Vae)?,
            text_encoder: weights(Network::TextEncoder)?,
            architecture,
        })
    }
}
