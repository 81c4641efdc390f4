//! Reads a LoKr, a LoHa, a DoRA or another adapter in LyCORIS's format.

use super::modules::{ALPHA, Module};
use super::{Piece, SavedLayout, StartingValue, Values};
use crate::adapter::{AdapterKind, LayerAdapter, Structure, factorize};
use crate::error::StartError;
use crate::layer::Layer;
use crate::parameters::{ParameterKind, Part};
use crate::stored::TensorError;

/// The largest `factor` that a job may set.
const MAX_FACTOR: u32 = 1024;
/// At the highest rank that a job may set, a LoKr's layers are whole matrices.
const MAX_RANK: u32 = 1024;

/// A Kronecker product cannot be split by rows or joined to another, so a module must be exactly one layer.
fn layer_of<'a>(module: &'a Module) -> Result<&'a Layer, StartError> {
    match &module.targets[..] {
        [(target, layer)]
            if target.module_outputs == layer.shape[0] && target.module_rows == (0..layer.shape[0]) =>
        {
            Ok(layer)
        }
        _ => Err(StartError::OtherLayout(module.name.clone())),
    }
}

/// The settings that give the file's shapes. For a LoKr, `factor` is kept if it fits.
pub(super) fn layout(modules: &[Module], factor: Option<u32>) -> Result<SavedLayout, StartError> {
    let layers = modules.iter().map(layer_of).collect::<Result<Vec<_>, _>>()?;
    let has = |parts: &[&str]| {
        modules.iter().any(|module| parts.iter().any(|part| module.parts.contains_key(part)))
    };
    let kind = modules.iter().find_map(Module::kind).unwrap_or_default();
    let fits = |factor: &Option<u32>| {
        modules.iter().zip(&layers).all(|(module, layer)| {
            [("lokr_w1_a", 0), ("lokr_w1_b", 1)].into_iter().all(|(part, dim)| {
                let saved = module.side("lokr_w1", dim).or(module.side(part, dim));
                saved.is_none_or(|side| side == factorize(layer.shape[dim], *factor)[0])
            })
        })
    };
    let candidates =
        [factor.filter(|_| kind == AdapterKind::Lokr), None].into_iter().chain((1..=MAX_FACTOR).map(Some));
    let structure = Structure {
        kind,
        factor: candidates.into_iter().find(fits).ok_or(StartError::Factor)?,
        full_matrix: kind == AdapterKind::Lokr && modules.iter().all(|module| module.rank().is_none()),
        decompose_both: has(&["lokr_w1_a"]),
        tucker: has(&["lora_mid.weight", "lokr_t2", "hada_t1"]),
        dora: has(&["dora_scale"]),
        norms: has(&["w_norm"]),
    };
    let [rank, conv_rank] = [false, true].map(|is_3x3| {
        let own = modules
            .iter()
            .zip(&layers)
            .filter(|(module, layer)| module.kind().is_some() && layer.is_3x3() == is_3x3);
        own.map(|(module, _)| module.rank()).max().map(|rank| rank.unwrap_or(MAX_RANK))
    });
    Ok(SavedLayout { structure, rank: rank.filter(|_| !structure.full_matrix), conv_rank })
}

/// A parameter's shape at a lower rank.
fn at_rank(shape: &[u32], kind: ParameterKind, rank: u32) -> Vec<u32> {
    let dims: &[usize] = match kind {
        ParameterKind::Factor(factor) => match factor.part {
            Part::Whole => &[],
            Part::Down | Part::TransposedUp => &[0],
            Part::Up => &[1],
            Part::Core => &[0, 1],
        },
        _ => &[],
    };
    shape.iter().enumerate().map(|(dim, &side)| if dims.contains(&dim) { rank } else { side }).collect()
}

pub(super) fn read(modules: &[Module], adapters: &[LayerAdapter]) -> Result<Values, StartError> {
    let mut values = Values::new();
    for module in modules {
        let layer = layer_of(module)?;
        let adapter = adapters.iter().find(|own| own.component == module.component && own.layer == *layer);
        let adapter = adapter.ok_or_else(|| StartError::Untrained {
            module: module.name.clone(),
            is_text_encoder: module.component.is_text_encoder(),
        })?;
        if let Some(saved) = module.kind().filter(|&saved| saved != adapter.kind) {
            return Err(StartError::Kind { saved: saved.name(), wanted: adapter.kind.name() });
        }
        if module.side("dora_scale", 0) == Some(1) && layer.shape[0] > 1 {
            return Err(StartError::DoraByInput);
        }
        let rank = module.rank().unwrap_or(adapter.rank);
        if !(1..=adapter.rank).contains(&rank) {
            let key = if layer.is_3x3() { "conv_rank" } else { "rank" };
            return Err(StartError::Rank { rank, name: module.name.clone(), key });
        }
        let mut unused = module.parts.clone();
        unused.remove(ALPHA);
        for (index, parameter) in adapter.parameters.iter().enumerate() {
            let part = &parameter.name[adapter.module.len() + 1..];
            let Some((name, tensor)) = unused.remove(part) else {
                if let ParameterKind::Factor(_) = parameter.kind {
                    return Err(StartError::Settings(TensorError::Missing(format!(
                        "{}.{part}",
                        module.name
                    ))));
                }
                continue;
            };
            let shape = at_rank(&parameter.shape, parameter.kind, rank);
            let factor =
                if adapter.scaled_factor() == Some(index) { module.scale() / adapter.scale() } else { 1.0 };
            let pieces = vec![Piece {
                tensor: tensor.shaped(name, &shape).map_err(StartError::Settings)?,
                offsets: [0; 2],
                factor,
            }];
            values.insert(parameter.name.clone(), StartingValue { shape, pieces });
        }
        if let Some((name, _)) = unused.into_values().next() {
            return Err(StartError::Settings(TensorError::Unexpected(name.clone())));
        }
    }
    Ok(values)
}
