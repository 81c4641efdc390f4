//! Maps the tensors of the `start` file, in any tool's format, to a job's parameters.

use std::collections::{BTreeMap, HashMap};

use crate::error::StartError;
use crate::files::START;
use crate::model::Model;
use crate::parameters::{Parameter, ParameterKind};
use crate::spec::ModelSpec;
use crate::stored::{Index, TensorError, TensorInfo};
use crate::trainable::{Lora, TrainableSpec};
use crate::{Component, ModelError};

pub struct StartingValue {
    /// A LoRA factor may have a lower rank than its parameter. The other ranks are then zero in both factors,
    /// so they get no gradient and stay zero.
    pub tensor: TensorInfo,
    /// The multiplier that compensates for a LoRA alpha or rank that differs from the job's.
    pub factor: f64,
}

type Values = HashMap<String, StartingValue>;

/// Returns initial values by parameter name. Every tensor in the file must be used; a parameter that the file lacks
/// gets its default initialization.
pub fn starting_values(model: &Model, trainable: &TrainableSpec) -> Result<Values, ModelError> {
    let Ok(path) = model.files.path(START) else { return Ok(Values::new()) };
    let index = Index::read(path).map_err(|problem| StartError::Unreadable(path.into(), problem))?;
    let parameters = trainable.parameters(&*model.spec);
    let values = match trainable {
        TrainableSpec::Lora(_) => lora(&index, &*model.spec, &parameters),
        TrainableSpec::Embedding { .. } | TrainableSpec::Hypernetwork(_) => by_name(&index, &parameters),
        TrainableSpec::Full { .. } | TrainableSpec::Nothing => Err(StartError::FullModel),
    };
    Ok(values?)
}

fn by_name(index: &Index, parameters: &[Parameter]) -> Result<Values, StartError> {
    if index.tensors.len() != parameters.len() {
        return Err(StartError::TensorCount { found: index.tensors.len(), expected: parameters.len() });
    }
    let value = |parameter: &Parameter| {
        // Each tool has its own name for an embedding's one tensor.
        let only = index.tensors.values().next().filter(|_| parameters.len() == 1);
        let tensor = only
            .or(index.tensors.get(&parameter.name))
            .ok_or_else(|| TensorError::Missing(parameter.name.clone()))?
            .shaped(&parameter.name, &parameter.shape)?;
        Ok((parameter.name.clone(), StartingValue { tensor, factor: 1.0 }))
    };
    parameters.iter().map(value).collect()
}

/// Splits a LoRA tensor's name into its module, named as in [`ModelSpec::lora_modules`], and one of `down`, `up` and
/// `alpha`.
fn parse<'a>(name: &str, spec: &dyn ModelSpec) -> Option<(String, &'a str)> {
    let suffixes = [
        (".lora_down.weight", "down"),
        (".lora_up.weight", "up"),
        (".alpha", "alpha"),
        (".lora_A.weight", "down"),
        (".lora_B.weight", "up"),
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
    let module = module.trim_start_matches("base_model.model.");
    let strip_component =
        |component: Component| Some((component, module.strip_prefix(component.folder())?.strip_prefix('.')?));
    let (component, path) =
        spec.components().into_iter().find_map(strip_component).unwrap_or((spec.denoiser(), module));
    let path = format!("{}$", path.trim_start_matches("text_model."))
        .replace(".processor", "")
        .replace("to_out$", "to_out.0");
    Some((format!("{}_{}", component.folder(), path.trim_end_matches('$').replace('.', "_")), part))
}

/// The `down`, `up` and `alpha` tensors of each module, by the name of its `down` parameter.
type Modules<'a> = BTreeMap<String, HashMap<&'a str, &'a TensorInfo>>;

/// The highest rank in the `start` file: among its 3x3 convolutions, and among its other layers.
#[derive(Debug, Default, PartialEq)]
pub struct SavedRanks {
    pub rank: Option<u32>,
    pub conv_rank: Option<u32>,
}

pub fn saved_ranks(model: &Model) -> Result<SavedRanks, ModelError> {
    let (Ok(path), mut ranks) = (model.files.path(START), SavedRanks::default()) else {
        return Ok(SavedRanks::default());
    };
    let index = Index::read(path).map_err(|problem| StartError::Unreadable(path.into(), problem))?;
    for down in lora_modules(&index, &*model.spec)?.values().filter_map(|parts| parts.get("down")) {
        let highest = if down.shape.ends_with(&[3, 3]) { &mut ranks.conv_rank } else { &mut ranks.rank };
        *highest = down.shape.first().copied().max(*highest);
    }
    Ok(ranks)
}

fn lora_modules<'a>(index: &'a Index, spec: &dyn ModelSpec) -> Result<Modules<'a>, StartError> {
    let all_targets = Lora {
        rank: 1,
        alpha: 1.0,
        adapts_projections: true,
        convolutions: Some((1, 1.0)),
        text: true,
        lora_plus: false,
    };
    let possible = TrainableSpec::Lora(all_targets).parameters(spec);
    let names: HashMap<_, _> =
        spec.components().into_iter().map(|component| (component, spec.lora_modules(component))).collect();
    let mut layers = HashMap::new();
    for down in possible.iter().filter(|parameter| parameter.kind != ParameterKind::Up) {
        let path = down.path.trim_end_matches(".down");
        layers.extend(names[&down.component][path].iter().map(|module| (module, down)));
    }
    let other_family = |cause| StartError::OtherFamily { model: spec.name(), cause };
    let mut modules = Modules::new();
    for (name, tensor) in &index.tensors {
        let found = parse(name, spec).and_then(|(module, part)| Some((*layers.get(&module)?, part)));
        let (down, part) = found.ok_or_else(|| other_family(TensorError::Unexpected(name.clone())))?;
        if part == "down" && tensor.shape.get(1) != down.shape.get(1) {
            let (found, expected) = (tensor.shape.clone(), down.shape.clone());
            return Err(other_family(TensorError::Shape { name: name.clone(), found, expected }));
        }
        modules.entry(down.name.clone()).or_default().insert(part, tensor);
    }
    Ok(modules)
}

fn lora(index: &Index, spec: &dyn ModelSpec, parameters: &[Parameter]) -> Result<Values, StartError> {
    let other_family = |cause| StartError::OtherFamily { model: spec.name(), cause };
    let job_parameters: HashMap<_, _> =
        parameters.iter().map(|parameter| (&parameter.name, parameter)).collect();
    let mut values = Values::new();
    for (name, parts) in &lora_modules(index, spec)? {
        let Some((down, up)) =
            job_parameters.get(name).zip(job_parameters.get(&name.replace(".lora_down.", ".lora_up.")))
        else {
            return Err(StartError::Untrained(name.clone()));
        };
        let (saved_down, saved_up) =
            parts.get("down").zip(parts.get("up")).ok_or_else(|| StartError::Incomplete(name.clone()))?;
        let rank = saved_down.shape[0];
        if !(1..=down.shape[0]).contains(&rank) {
            let key = if down.shape.ends_with(&[3, 3]) { "conv_rank" } else { "rank" };
            return Err(StartError::Rank { name: name.clone(), key, rank });
        }
        let alpha = parts.get("alpha").and_then(|alpha| alpha.scalar()).filter(|&alpha| alpha > 0.0);
        let ParameterKind::Down(job_alpha) = down.kind else { continue };
        let factor = alpha.or(declared_alpha(index, down)).unwrap_or(rank.into()) / job_alpha
            * (f64::from(down.shape[0]) / f64::from(rank));
        for (parameter, saved, factor, rank_dim) in [(down, saved_down, 1.0, 0), (up, saved_up, factor, 1)] {
            let mut shape = parameter.shape.clone();
            shape[rank_dim] = rank;
            let tensor = saved.shaped(&parameter.name, &shape).map_err(other_family)?;
            values.insert(parameter.name.clone(), StartingValue { tensor, factor });
        }
    }
    if values.is_empty() { Err(StartError::Empty) } else { Ok(values) }
}

/// Newer versions of diffusers store the LoRA's alpha in the file's metadata.
fn declared_alpha(index: &Index, parameter: &Parameter) -> Option<f64> {
    let config: serde_json::Value =
        serde_json::from_str(index.metadata.get("lora_adapter_metadata")?).ok()?;
    config[format!("{}.lora_alpha", parameter.component.folder())].as_f64()
}
