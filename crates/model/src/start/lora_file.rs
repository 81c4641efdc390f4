//! Reads a plain LoRA as the factors of a model's layers.

use std::collections::BTreeMap;

use super::modules::{DOWN, Module, UP};
use super::{Piece, StartingValue};
use crate::Component;
use crate::error::StartError;
use crate::layer::Layer;
use crate::spec::ModelSpec;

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

/// The factors of each layer that the file adapts.
///
/// A file's modules need not be the model's layers. A module on a fused projection gives its `down` to each of several
/// layers. Several modules on one fused layer give it the sum of their ranks, with a block-diagonal `up`.
pub(super) fn read(modules: &[Module], spec: &dyn ModelSpec) -> Result<Vec<SavedFactors>, StartError> {
    let other_family = |cause| StartError::OtherFamily { model: spec.name(), cause };
    let mut factors = BTreeMap::new();
    for module in modules {
        let (Module { component, parts, .. }, incomplete) =
            (module, || StartError::Incomplete(module.name.clone()));
        if !module.is_plain_lora() {
            return Err(StartError::NotPlain(module.name.clone()));
        }
        let (&(down_name, down), &(up_name, up)) =
            parts.get(DOWN).zip(parts.get(UP)).ok_or_else(incomplete)?;
        let (rank, scale) = (module.rank().filter(|&rank| rank > 0).ok_or_else(incomplete)?, module.scale());
        for (target, layer) in &module.targets {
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
