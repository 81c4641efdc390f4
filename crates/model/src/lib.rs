//! What a model is, without torch: its files, configs, layer shapes, weights and tokenizer.

pub mod blocks;
pub mod config;
mod error;
pub mod files;
mod hub;
pub mod resources;
pub mod single;
mod source;
mod start;
pub mod stored;
mod tokenizer;
pub mod trainable;
mod weights;

use std::collections::HashMap;

pub use config::{Architecture, Family};
pub use error::ModelError;
pub use files::{ModelFiles, Network};
pub use hub::{download_from_hub, place_on_hub};
use single::Spellings;
pub use source::{ModelLocation, ModelRequest, Source, locate};
pub use start::{StartingValue, starting_values};
use stored::Index;
pub use stored::{Element, TensorInfo};
pub use tokenizer::{TokenizeOptions, Tokenizer, Tokens};
pub use weights::Weights;

/// A model whose configs, tokenizer and weights have been checked against each other.
pub struct Model {
    pub architecture: Architecture,
    pub tokenizer: Tokenizer,
    pub files: ModelFiles,
    weights: HashMap<Network, Weights>,
}

impl Model {
    /// Reads everything but the weights' values.
    pub fn open(files: &ModelFiles) -> Result<Self, ModelError> {
        let architecture = Architecture::read(files)?;
        let (mut indices, mut weights) = (HashMap::new(), HashMap::new());
        for network in architecture.networks() {
            let own = network.weight_files(&files.0);
            for &(name, path) in &own {
                if !indices.contains_key(name) {
                    indices
                        .insert(name, Index::read(path).map_err(|problem| ModelError::file(name, problem))?);
                }
            }
            let (first, _) = own.first().ok_or_else(|| ModelError::Missing(network.weights().into()))?;
            let own: Vec<_> = own.iter().map(|(name, _)| &indices[name]).collect();
            let found =
                Weights::find(&own, &architecture.layers(network), &Spellings::new(&architecture, network));
            weights.insert(network, found.map_err(|problem| ModelError::file(first, problem))?);
        }
        Ok(Self {
            tokenizer: Tokenizer::read(files, &architecture)?,
            files: files.clone(),
            architecture,
            weights,
        })
    }

    /// `network` is one of [`Architecture::networks`].
    pub fn weights(&self, network: Network) -> &Weights {
        &self.weights[&network]
    }
}
