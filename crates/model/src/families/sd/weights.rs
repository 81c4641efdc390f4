//! Finds a component's tensors in its files, under diffusers' names or the original single-file names.

use std::collections::HashMap;

use super::single_file::{KeyMap, normalize_key};
use crate::layer::Layer;
use crate::stored::{Index, TensorError};
use crate::weights::Weights;

/// Fails unless the files hold every tensor of `layers` with the expected shape.
pub(super) fn find(files: &[&Index], layers: &[Layer], key_map: &KeyMap) -> Result<Weights, TensorError> {
    let stored: HashMap<_, _> =
        files.iter().flat_map(|file| &file.tensors).map(|(name, info)| (normalize_key(name), info)).collect();
    let is_single_file = files.iter().any(|file| file.has_any("model.diffusion_model."));
    let mut tensors = HashMap::new();
    for (name, shape) in layers.iter().flat_map(Layer::tensors) {
        let key = key_map.original_key(&name);
        let lookup = |name: &str| stored.get(&normalize_key(name)).map(|&info| info.clone());
        // A standalone VAE file has no prefix.
        let original = lookup(&key.name).or_else(|| lookup(key.name.strip_prefix("first_stage_model.")?));
        let original = original.map(|info| match key.qkv_index {
            Some(index) => info.third(index),
            None if key.transposed => info.transposed(),
            None => info,
        });
        let reported_name = if is_single_file { &key.name } else { &name };
        let info = lookup(&name).or(original).or_else(|| lookup(&format!("{}.weight", key.name)));
        let info =
            info.ok_or_else(|| TensorError::Missing(reported_name.clone()))?.shaped(reported_name, &shape)?;
        tensors.insert(name, vec![info]);
    }
    Ok(Weights(tensors))
}
