//! Maps the tensors of the `start` file, in any tool's format, to a job's parameters, and reads the assistant adapter.

mod lora_file;

use std::collections::HashMap;
use std::path::Path;

pub use lora_file::SavedFactors;

use crate::ModelError;
use crate::error::StartError;
use crate::files::{ASSISTANT, START};
use crate::model::Model;
use crate::parameters::{Parameter, ParameterKind};
use crate::spec::ModelSpec;
use crate::stored::{Index, TensorError, TensorInfo};
use crate::trainable::TrainableSpec;

/// A tensor that is zero outside its pieces.
pub struct StartingValue {
    /// A LoRA factor may have a lower rank than its parameter. The other ranks are then zero in both factors,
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
    let (index, parameters) = (read_index(path)?, trainable.parameters(&*model.spec));
    let values = match trainable {
        TrainableSpec::Lora(_) => lora(&index, &*model.spec, &parameters),
        TrainableSpec::Embedding { .. } | TrainableSpec::Hypernetwork(_) => by_name(&index, &parameters),
        TrainableSpec::Full { .. } | TrainableSpec::Nothing => Err(StartError::FullModel),
    };
    Ok(values?)
}

/// The factors of the frozen LoRA that is in place during training, if the model has one.
pub fn assistant_factors(model: &Model) -> Result<Vec<SavedFactors>, ModelError> {
    let Ok(path) = model.files.path(ASSISTANT) else { return Ok(Vec::new()) };
    let factors = read_index(path).and_then(|index| lora_file::read(&index, &*model.spec));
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
    for saved in lora_file::read(&read_index(path)?, &*model.spec)? {
        let highest =
            if saved.layer.shape.ends_with(&[3, 3]) { &mut ranks.conv_rank } else { &mut ranks.rank };
        *highest = Some(saved.rank()).max(*highest);
    }
    Ok(ranks)
}

fn lora(index: &Index, spec: &dyn ModelSpec, parameters: &[Parameter]) -> Result<Values, StartError> {
    let by_path: HashMap<_, _> = parameters
        .iter()
        .map(|parameter| ((parameter.component, parameter.path.clone()), parameter))
        .collect();
    let mut values = Values::new();
    for mut saved in lora_file::read(index, spec)? {
        let factor = |name| by_path.get(&(saved.component, format!("{}.{name}", saved.layer.path)));
        let Some((down @ &&Parameter { kind: ParameterKind::Down(alpha), .. }, up)) =
            factor("down").zip(factor("up"))
        else {
            return Err(StartError::Untrained(saved.module));
        };
        if saved.rank() > down.shape[0] {
            let key = if down.shape.ends_with(&[3, 3]) { "conv_rank" } else { "rank" };
            return Err(StartError::Rank { rank: saved.rank(), name: saved.module, key });
        }
        saved.up.pieces.iter_mut().for_each(|piece| piece.factor *= f64::from(down.shape[0]) / alpha);
        values.extend([(down.name.clone(), saved.down), (up.name.clone(), saved.up)]);
    }
    if values.is_empty() { Err(StartError::Empty) } else { Ok(values) }
}
