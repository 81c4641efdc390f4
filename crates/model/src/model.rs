//! An opened model: its spec, its tokenizer and the location of each weight.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use crate::families::read_spec;
use crate::layer::is_in_block;
use crate::spec::ModelSpec;
use crate::stored::Index;
use crate::tokens::Tokenizer;
use crate::weights::Weights;
use crate::{Component, ModelError, ModelFiles, WeightBits};

/// A model whose configs, tokenizer and weights have been checked against each other.
pub struct Model {
    pub spec: Arc<dyn ModelSpec>,
    pub tokenizer: Box<dyn Tokenizer>,
    pub files: ModelFiles,
    weights: HashMap<Component, Weights>,
}

impl Model {
    /// Reads the configs, the tokenizer and the weight files' headers, but no tensor data.
    pub fn open(files: &ModelFiles) -> Result<Self, ModelError> {
        let spec = read_spec(files)?;
        let (mut indices, mut weights) = (HashMap::new(), HashMap::new());
        for component in spec.components() {
            let component_files = component.weight_files(&files.0);
            for &(name, path) in &component_files {
                if !indices.contains_key(name) {
                    indices
                        .insert(name, Index::read(path).map_err(|problem| ModelError::file(name, problem))?);
                }
            }
            let (first, _) =
                component_files.first().ok_or_else(|| ModelError::Missing(component.weights().into()))?;
            let component_indices: Vec<_> = component_files.iter().map(|(name, _)| &indices[name]).collect();
            let found = spec.find_weights(component, &component_indices);
            weights.insert(component, found.map_err(|problem| ModelError::file(first, problem))?);
        }
        Ok(Self { tokenizer: spec.tokenizer(files)?, files: files.clone(), spec, weights })
    }

    /// Downcasts [`Self::spec`] to a family's concrete type.
    pub fn spec_as<T: ModelSpec>(&self) -> Option<&T> {
        (&*self.spec as &dyn Any).downcast_ref()
    }

    /// `None` unless the denoiser or the largest text encoder is quantised.
    pub fn quantized_bits(&self) -> Option<WeightBits> {
        let [denoiser, text] =
            [self.spec.denoiser(), self.spec.largest_text_encoder()].map(|own| self.weights(own));
        // A flow-matching model's token embeddings stay in their file.
        let is_loaded = |name: &str| self.spec.flow_matching().is_none() || is_in_block(name);
        (denoiser.is_quantized() || text.is_quantized()).then(|| WeightBits {
            blocks: denoiser.mean_bits(is_in_block),
            outer_layers: denoiser.mean_bits(|name| !is_in_block(name)),
            text_encoder: text.mean_bits(is_loaded),
        })
    }

    /// Panics unless `component` is one of [`ModelSpec::components`].
    pub fn weights(&self, component: Component) -> &Weights {
        &self.weights[&component]
    }
}
