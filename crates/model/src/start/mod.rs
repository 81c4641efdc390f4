//! Maps the tensors of the `start` file, in any tool's format, to a job's parameters, and reads the assistant adapter.

mod lora_file;
mod lycoris_file;
mod modules;

use std::collections::HashMap;
use std::path::Path;

pub use lora_file::SavedFactors;
use modules::Module;

use crate::ModelError;
use crate::adapter::{AdapterKind, LayerAdapter, Lora, Structure};
use crate::error::StartError;
use crate::files::{ASSISTANT, START};
use crate::model::Model;
use crate::parameters::Parameter;
use crate::spec::ModelSpec;
use crate::stored::{Index, TensorError, TensorInfo};
use crate::trainable::TrainableSpec;

/// The metadata of a file whose `dora_scale` is meant to be divided by the norms of the base weight alone, as ComfyUI does.
pub const DORA_METADATA: (&str, &str) = ("coord.dora_norm", "base");

/// A tensor that is zero outside its pieces.
pub struct StartingValue {
    /// A factor may have a lower rank than its parameter. The other ranks are then zero in both factors,
    /// so they get no gradient and stay zero.
    pub shape: Vec<u32>,
    pub pieces: Vec<Piece>,
}

pub struct Piece {
    pub tensor: TensorInfo,
    /// Where the piece begins along the first two dimensions.
    pub offsets: [u32; 2],
    /// The multiplier that compensates for a LoRA alpha or rank that differs from the job's.
    pub factor: f64,
}

type Values = HashMap<String, StartingValue>;

fn read_index(path: &Path) -> Result<Index, StartError> {
    Index::read(path).map_err(|problem| StartError::Unreadable(path.into(), problem))
}

/// Returns initial values by parameter name. Every tensor in the file must be used; a parameter that the file lacks
/// gets its default initialization.
pub fn starting_values(model: &Model, trainable: &TrainableSpec) -> Result<Values, ModelError> {
    let Ok(path) = model.files.path(START) else { return Ok(Values::new()) };
    let index = read_index(path)?;
    let values = match trainable {
        TrainableSpec::Lora(lora) => adapters(&index, &*model.spec, lora),
        TrainableSpec::Embedding { .. } | TrainableSpec::Hypernetwork(_) => {
            by_name(&index, &trainable.parameters(&*model.spec))
        }
        TrainableSpec::Full { .. } | TrainableSpec::Nothing => Err(StartError::FullModel),
    };
    Ok(values?)
}

/// The factors of the frozen LoRA that is in place during training, if the model has one.
pub fn assistant_factors(model: &Model) -> Result<Vec<SavedFactors>, ModelError> {
    let Ok(path) = model.files.path(ASSISTANT) else { return Ok(Vec::new()) };
    let factors = read_index(path)
        .and_then(|index| lora_file::read(&modules::read(&index, &*model.spec)?, &*model.spec));
    factors
        .and_then(|factors| if factors.is_empty() { Err(StartError::Empty) } else { Ok(factors) })
        .map_err(ModelError::Assistant)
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
        let pieces = vec![Piece { tensor, offsets: [0; 2], factor: 1.0 }];
        Ok((parameter.name.clone(), StartingValue { shape: parameter.shape.clone(), pieces }))
    };
    parameters.iter().map(value).collect()
}

/// The settings that give the shapes of the `start` file.
#[derive(Debug, Default, PartialEq)]
pub struct SavedLayout {
    pub structure: Structure,
    /// The highest rank among the layers that are not 3x3 convolutions.
    pub rank: Option<u32>,
    pub conv_rank: Option<u32>,
}

/// `None` without a `start` file, or if `lora` has its shapes already.
pub fn saved_layout(model: &Model, lora: &Lora) -> Result<Option<SavedLayout>, ModelError> {
    let Ok(path) = model.files.path(START) else { return Ok(None) };
    let (index, spec) = (read_index(path)?, &*model.spec);
    let has_same_shapes = |values: Values| {
        let mut parameters = lora.adapters(spec).into_iter().flat_map(|adapter| adapter.parameters);
        parameters.all(|own| values.get(&own.name).is_none_or(|saved| saved.shape == own.shape))
    };
    if adapters(&index, spec, lora).is_ok_and(has_same_shapes) {
        return Ok(None);
    }
    let modules = modules::read(&index, spec)?;
    if !modules.iter().all(Module::is_plain_lora) {
        return Ok(Some(lycoris_file::layout(&modules, lora.structure.factor)?));
    }
    let mut layout = SavedLayout::default();
    for saved in lora_file::read(&modules, spec)? {
        let highest = if saved.layer.is_3x3() { &mut layout.conv_rank } else { &mut layout.rank };
        *highest = Some(saved.rank()).max(*highest);
    }
    Ok(Some(layout))
}

fn adapters(index: &Index, spec: &dyn ModelSpec, lora: &Lora) -> Result<Values, StartError> {
    let (modules, adapters) = (modules::read(index, spec)?, lora.adapters(spec));
    if modules.is_empty() {
        Err(StartError::Empty)
    } else if modules.iter().all(Module::is_plain_lora)
        && lora.structure.kind == AdapterKind::Lora
        && !lora.structure.tucker
    {
        plain_lora(lora_file::read(&modules, spec)?, &adapters)
    } else {
        lycoris_file::read(&modules, &adapters)
    }
}

fn plain_lora(factors: Vec<SavedFactors>, adapters: &[LayerAdapter]) -> Result<Values, StartError> {
    let mut values = Values::new();
    for mut saved in factors {
        let adapter =
            adapters.iter().find(|own| own.component == saved.component && own.layer == saved.layer);
        let Some(adapter) = adapter else {
            return Err(StartError::Untrained {
                module: saved.module,
                is_text_encoder: saved.component.is_text_encoder(),
            });
        };
        if saved.rank() > adapter.rank {
            let key = if saved.layer.is_3x3() { "conv_rank" } else { "rank" };
            return Err(StartError::Rank { rank: saved.rank(), name: saved.module, key });
        }
        saved.up.pieces.iter_mut().for_each(|piece| piece.factor *= f64::from(adapter.rank) / adapter.alpha);
        values.extend(adapter.parameters.iter().map(|own| own.name.clone()).zip([saved.down, saved.up]));
    }
    Ok(values)
}
