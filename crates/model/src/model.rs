use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use crate::families::read_spec;
use crate::spec::ModelSpec;
use crate::stored::Index;
use crate::tokens::Tokenizer;
use crate::weights::Weights;
use crate::{Component, ModelError, ModelFiles};

/// A model whose configs, tokenizer and weights have been checked against each other.
pub struct Model {
    pub spec: Arc<dyn ModelSpec>,
    pub tokenizer: Box<dyn Tokenizer>,
    pub files: ModelFiles,
    weights: HashMap<Component, Weights>,
}

impl Model {
    /// Reads everything but the weights' values.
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

    /// The family's own type behind [`Self::spec`], if it is `T`.
    pub fn spec_as<T: ModelSpec>(&self) -> Option<&T> {
        (&*self.spec as &dyn Any).downcast_ref()
    }

    /// `network` is one of [`ModelSpec::components`].
    pub fn weights(&self, component: Component) -> &Weights {
        &self.weights[&component]
    }
}
