//! Sorts the tensors of an adapter's file by module, whichever tool named them.

use std::collections::{BTreeMap, HashMap};

use crate::Component;
use crate::adapter::AdapterKind;
use crate::error::StartError;
use crate::layer::{Layer, Role};
use crate::spec::{LoraTarget, ModelSpec};
use crate::stored::{Index, TensorError, TensorInfo};

pub(super) const DOWN: &str = "lora_down.weight";
pub(super) const UP: &str = "lora_up.weight";
pub(super) const ALPHA: &str = "alpha";

/// The names that LyCORIS gives a module's tensors, besides those three.
const LYCORIS_PARTS: &str = "lora_mid.weight dora_scale w_norm b_norm lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b \
    lokr_t2 hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2";
const LORA_SUFFIXES: [(&str, &str); 13] = [
    (".lora_down.weight", DOWN),
    (".lora_up.weight", UP),
    (".alpha", ALPHA),
    (".lora_A.weight", DOWN),
    (".lora_B.weight", UP),
    (".lora_A.default.weight", DOWN),
    (".lora_B.default.weight", UP),
    (".lora.down.weight", DOWN),
    (".lora.up.weight", UP),
    (".lora_linear_layer.down.weight", DOWN),
    (".lora_linear_layer.up.weight", UP),
    ("_lora.down.weight", DOWN),
    ("_lora.up.weight", UP),
];

pub(super) struct Module<'a> {
    pub name: String,
    pub component: Component,
    /// The layers that it adapts, wholly or in part.
    pub targets: Vec<(LoraTarget, Layer)>,
    /// Each tensor with its name in the file, by its name in LyCORIS's format.
    pub parts: HashMap<&'static str, (&'a String, &'a TensorInfo)>,
    /// The alpha of the module or of the whole file.
    pub alpha: Option<f64>,
}

impl Module<'_> {
    pub fn is_plain_lora(&self) -> bool {
        self.parts.keys().all(|part| [DOWN, UP, ALPHA].contains(part))
    }

    /// `None` for a norm's module.
    pub fn kind(&self) -> Option<AdapterKind> {
        let kinds =
            [("lokr_", AdapterKind::Lokr), ("hada_", AdapterKind::Loha), ("lora_", AdapterKind::Lora)];
        let has_part = |prefix| self.parts.keys().any(|part| part.starts_with(prefix));
        kinds.into_iter().find_map(|(prefix, kind)| has_part(prefix).then_some(kind))
    }

    pub fn side(&self, part: &str, dim: usize) -> Option<u32> {
        self.parts.get(part)?.1.shape.get(dim).copied()
    }

    /// `None` if no matrix is low-rank.
    pub fn rank(&self) -> Option<u32> {
        [DOWN, "hada_w1_b", "lokr_w2_b", "lokr_w1_b"].into_iter().find_map(|part| self.side(part, 0))
    }

    pub fn scale(&self) -> f64 {
        self.alpha.zip(self.rank()).map_or(1.0, |(alpha, rank)| alpha / f64::from(rank))
    }
}

/// Splits a tensor's name into its module, named as in [`ModelSpec::lora_targets`], and its part.
fn parse(name: &str, spec: &dyn ModelSpec) -> Option<(String, &'static str)> {
    let of_lora = LORA_SUFFIXES.iter().find_map(|(suffix, part)| Some((name.strip_suffix(suffix)?, *part)));
    let (module, part) = of_lora.or_else(|| {
        LYCORIS_PARTS
            .split_whitespace()
            .find_map(|part| Some((name.strip_suffix(part)?.strip_suffix('.')?, part)))
    })?;
    if module.starts_with("lora_") {
        return Some((module.into(), part));
    }
    let module = module.trim_start_matches("base_model.model.").trim_start_matches("diffusion_model.");
    // LyCORIS has a prefix of its own when it is used outside kohya's trainer.
    let module = module.trim_start_matches("lycoris_");
    let strip_component =
        |component: Component| Some((component, module.strip_prefix(component.folder())?.strip_prefix('.')?));
    let (component, path) =
        spec.components().into_iter().find_map(strip_component).unwrap_or((spec.denoiser(), module));
    let path = path.trim_start_matches("text_model.").replace(".processor", "");
    Some((format!("{}_{}", component.folder(), path.replace('.', "_")), part))
}

/// Fails unless every tensor in the file belongs to a layer that can be adapted.
pub(super) fn read<'a>(index: &'a Index, spec: &dyn ModelSpec) -> Result<Vec<Module<'a>>, StartError> {
    let mut known = HashMap::new();
    for component in [&[spec.denoiser()], spec.text_encoders()].concat() {
        let adaptable = spec.layers(component).into_iter().filter(|layer| layer.role != Role::Fixed);
        let layers: HashMap<_, _> = adaptable.map(|layer| (layer.path.clone(), layer)).collect();
        for (module, targets) in spec.lora_targets(component) {
            let with_layer =
                |target: LoraTarget| layers.get(&target.layer).map(|layer| (target, layer.clone()));
            let targets: Option<Vec<_>> = targets.into_iter().map(with_layer).collect();
            known.extend(targets.map(|targets| (module, (component, targets))));
        }
    }
    let mut modules = BTreeMap::new();
    for (name, tensor) in &index.tensors {
        // Older versions of diffusers name an attention's output without the index in its list.
        let find = |module: String| {
            let indexed = module.ends_with("to_out").then(|| format!("{module}_0"));
            [module].into_iter().chain(indexed).find_map(|name| known.get_key_value(&name))
        };
        let found = parse(name, spec).and_then(|(module, part)| Some((find(module)?, part)));
        let is_for_norm = |part: &str| part.ends_with("_norm");
        let ((module, (component, targets)), part) = found
            .filter(|((_, (_, targets)), part)| {
                targets.iter().all(|(_, layer)| (layer.shape.len() == 1) == is_for_norm(part))
            })
            .ok_or_else(|| StartError::OtherFamily {
                model: spec.name(),
                cause: TensorError::Unexpected(name.clone()),
            })?;
        let module = modules.entry(module).or_insert_with(|| Module {
            name: module.clone(),
            component: *component,
            targets: targets.clone(),
            parts: HashMap::new(),
            alpha: declared_alpha(index, *component),
        });
        module.parts.insert(part, (name, tensor));
        if part == ALPHA {
            // A LoKr with a rank of 100000, which asks for whole matrices, has an alpha that overflows fp16.
            module.alpha = tensor.scalar().filter(|&alpha| alpha > 0.0 && alpha.is_finite()).or(module.alpha);
        }
    }
    Ok(modules.into_values().collect())
}

/// Newer versions of diffusers store the LoRA's alpha in the file's metadata.
fn declared_alpha(index: &Index, component: Component) -> Option<f64> {
    let config: serde_json::Value =
        serde_json::from_str(index.metadata.get("lora_adapter_metadata")?).ok()?;
    config[format!("{}.lora_alpha", component.folder())].as_f64()
}
