//! Finds a network's tensors in its files, under diffusers' names or those of a single file.

use std::collections::HashMap;

use super::single_file::{Spellings, modern};
use crate::layer::Layer;
use crate::stored::{Index, TensorError};
use crate::weights::Weights;

/// Fails unless the files hold every one of `layers`, in its shape.
pub(super) fn find(
    files: &[&Index],
    layers: &[Layer],
    spellings: &Spellings,
) -> Result<Weights, TensorError> {
    let stored: HashMap<_, _> =
        files.iter().flat_map(|file| &file.tensors).map(|(name, info)| (modern(name), info)).collect();
    let is_single = files.iter().any(|file| file.has_any("model.diffusion_model."));
    let mut tensors = HashMap::new();
    for (name, shape) in layers.iter().flat_map(Layer::tensors) {
        let spelling = spellings.of(&name);
        let named = |name: &str| stored.get(&modern(name)).map(|&info| info.clone());
        // A VAE by itself has no prefix.
        let original =
            named(&spelling.name).or_else(|| named(spelling.name.strip_prefix("first_stage_model.")?));
        let original = original.map(|info| match spelling.third {
            Some(third) => info.third(third),
            None if spelling.transposed => info.transposed(),
            None => info,
        });
        let shown = if is_single { &spelling.name } else { &name };
        let info = named(&name).or(original).or_else(|| named(&format!("{}.weight", spelling.name)));
        let info = info.ok_or_else(|| TensorError::Missing(shown.clone()))?.shaped(shown, &shape)?;
        tensors.insert(name, info);
    }
    Ok(Weights(tensors))
}
