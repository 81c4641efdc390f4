//! Reads a LoRA file in any tool's format as the factors of a model's layers.

use std::collections::{BTreeMap, HashMap};

use super::{Piece, StartingValue};
use crate::Component;
use crate::error::StartError;
use crate::layer::{Layer, Role};
use crate::spec::{LoraTarget, ModelSpec};
use crate::stored::{Index, TensorError, TensorInfo};

/// One layer's change is `up` times `down`, with the file's scale in the factors of `up`'s pieces.
pub struct SavedFactors {
    pub component: Component,
    pub layer: Layer,
    /// A module of the file, for messages.
    pub module: String,
    pub down: StartingValue,
    pub up: StartingValue,
}

impl SavedFactors {
    pub fn rank(&self) -> u32 {
        self.down.shape[0]
    }
}

/// Splits a LoRA tensor's name into its module, named as in [`ModelSpec::lora_targets`], and one of `down`, `up` and
/// `alpha`.
fn parse<'a>(name: &str, spec: &dyn ModelSpec) -> Option<(String, &'a str)> {
    let suffixes = [
        (".lora_down.weight", "down"),
        (".lora_up.weight", "up"),
        (".alpha", "alpha"),
        (".lora_A.weight", "down"),
        (".lora_B.weight", "up"),
        (".lora_A.default.weight", "down"),
        (".lora_B.default.weight", "up"),
        (".lora.down.weight", "down"),
        (".lora.up.weight", "up"),
        (".lora_linear_layer.down.weight", "down"),
        (".lora_linear_layer.up.weight", "up"),
        ("_lora.down.weight", "down"),
        ("_lora.up.weight", "up"),
    ];
    let (module, part) =
        suffixes.iter().find_map(|(suffix, part)| Some((name.strip_suffix(suffix)?, *part)))?;
    if module.starts_with("lora_") {
        return Some((module.into(), part));
    }
    let module = module.trim_start_matches("base_model.model.").trim_start_matches("diffusion_model.");
    let strip_component =
        |component: Component| Some((component, module.strip_prefix(component.folder())?.strip_prefix('.')?));
    let (component, path) =
        spec.components().into_iter().find_map(strip_component).unwrap_or((spec.denoiser(), module));
    let path = path.trim_start_matches("text_model.").replace(".processor", "");
    Some((format!("{}_{}", component.folder(), path.replace('.', "_")), part))
}

/// The factors of each layer that the file adapts. Every tensor in the file must be used.
///
/// A file's modules need not be the model's layers. A module on a fused projection gives its `down` to each of several
/// layers. Several modules on one fused layer give it the sum of their ranks, with a block-diagonal `up`.
pub(super) fn read(index: &Index, spec: &dyn ModelSpec) -> Result<Vec<SavedFactors>, StartError> {
    let other_family = |cause| StartError::OtherFamily { model: spec.name(), cause };
    let (mut targets, mut layers) = (HashMap::new(), HashMap::new());
    for component in spec.components() {
        let adaptable = spec.layers(component).into_iter().filter(|layer| layer.role != Role::Fixed);
        layers.extend(adaptable.map(|layer| ((component, layer.path.clone()), layer)));
        let is_adaptable = |target: &LoraTarget| layers.contains_key(&(component, target.layer.clone()));
        let known =
            spec.lora_targets(component).into_iter().filter(|(_, list)| list.iter().all(is_adaptable));
        targets.extend(known.map(|(module, list)| (module, (component, list))));
    }
    let mut modules = BTreeMap::<_, HashMap<_, (&String, &TensorInfo)>>::new();
    for (name, tensor) in &index.tensors {
        // Older versions of diffusers name an attention's output without the index in its list.
        let known = |module: String| {
            let indexed = module.ends_with("to_out").then(|| format!("{module}_0"));
            [module].into_iter().chain(indexed).find(|name| targets.contains_key(name))
        };
        let found = parse(name, spec).and_then(|(module, part)| Some((known(module)?, part)));
        let (module, part) = found.ok_or_else(|| other_family(TensorError::Unexpected(name.clone())))?;
        modules.entry(module).or_default().insert(part, (name, tensor));
    }
    let mut factors = BTreeMap::new();
    for (module, parts) in &modules {
        let (component, list) = &targets[module];
        let (&(down_name, down), &(up_name, up)) =
            parts.get("down").zip(parts.get("up")).ok_or_else(|| StartError::Incomplete(module.clone()))?;
        let rank = down
            .shape
            .first()
            .copied()
            .filter(|&rank| rank > 0)
            .ok_or_else(|| StartError::Incomplete(module.clone()))?;
        let alpha = parts.get("alpha").and_then(|(_, alpha)| alpha.scalar()).filter(|&alpha| alpha > 0.0);
        let scale = alpha.or(declared_alpha(index, *component)).map_or(1.0, |alpha| alpha / f64::from(rank));
        for target in list {
            let layer = &layers[&(*component, target.layer.clone())];
            let ones = vec![1; layer.shape.len() - 2];
            let down =
                down.shaped(down_name, &[&[rank], &layer.shape[1..]].concat()).map_err(other_family)?;
            let up = up
                .shaped(up_name, &[&[target.module_outputs, rank], &ones[..]].concat())
                .map_err(other_family)?;
            let saved = factors.entry((component.folder(), &target.layer)).or_insert_with(|| SavedFactors {
                component: *component,
                layer: layer.clone(),
                module: down_name.clone(),
                down: StartingValue { shape: [&[0], &layer.shape[1..]].concat(), pieces: Vec::new() },
                up: StartingValue { shape: [&[layer.shape[0], 0], &ones[..]].concat(), pieces: Vec::new() },
            });
            let (first_rank, rows) = (saved.rank(), &target.module_rows);
            saved.down.pieces.push(Piece { tensor: down, offsets: [first_rank, 0], factor: 1.0 });
            let up = up.rows(rows.start, rows.end - rows.start);
            saved.up.pieces.push(Piece {
                tensor: up,
                offsets: [target.first_row, first_rank],
                factor: scale,
            });
            saved.down.shape[0] = first_rank.saturating_add(rank);
            saved.up.shape[1] = saved.rank();
        }
    }
    Ok(factors.into_values().collect())
}

/// Newer versions of diffusers store the LoRA's alpha in the file's metadata.
fn declared_alpha(index: &Index, component: Component) -> Option<f64> {
    let config: serde_json::Value =
        serde_json::from_str(index.metadata.get("lora_adapter_metadata")?).ok()?;
    config[format!("{}.lora_alpha", component.folder())].as_f64()
}
