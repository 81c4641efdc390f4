//! A frozen LoRA that is in place during training only. With one that undoes a model's distillation, the trained LoRA
//! learns its subject and not the undoing. It stays apart from the weights, so that samples can leave it out.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use coord_model::{Component, Model, SavedFactors, assistant_factors};
use tch::Tensor;

use super::Placement;
use crate::job::JobError;
use crate::weight_files::read_pieces;

#[derive(Default)]
pub struct Assistant {
    factors: HashMap<(Component, String), SavedFactors>,
    is_off: Rc<Cell<bool>>,
}

impl Assistant {
    pub fn read(model: &Model) -> Result<Self> {
        let factors = assistant_factors(model).map_err(|error| JobError(error.to_string()))?;
        let by_layer = factors.into_iter().map(|saved| ((saved.component, saved.layer.path.clone()), saved));
        Ok(Self { factors: by_layer.collect(), ..Default::default() })
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_off.set(!is_enabled);
    }

    /// The adapter of the fused layers at `paths`, each of which has so many `outputs`.
    pub(super) fn for_layers(
        &self,
        component: Component,
        paths: &[&str],
        outputs: i64,
        placement: Placement,
    ) -> Result<Option<FrozenLora>> {
        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for &path in paths {
            let saved = self.factors.get(&(component, path.to_owned()));
            downs.extend(saved.map(|saved| read_pieces(&saved.down)).transpose()?);
            ups.push(saved.map_or_else(
                || Ok(Tensor::zeros([outputs, 0], tch::kind::FLOAT_CPU)),
                |saved| read_pieces(&saved.up),
            )?);
        }
        Ok((!downs.is_empty()).then(|| FrozenLora {
            down: placement.put(&Tensor::cat(&downs, 0)),
            up: placement.put(&Tensor::block_diag(&ups)),
            is_off: self.is_off.clone(),
        }))
    }
}

pub(super) struct FrozenLora {
    down: Tensor,
    up: Tensor,
    is_off: Rc<Cell<bool>>,
}

impl FrozenLora {
    /// Adds the adapter's output for `rows` to the layer's, in place.
    pub fn add_to(&self, mut output: Tensor, rows: &Tensor) -> Tensor {
        if self.is_off.get() { output } else { output.addmm_(&rows.mm(&self.down.tr()), &self.up.tr()) }
    }
}
