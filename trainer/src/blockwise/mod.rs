//! Updates each block's weights as soon as the backward pass has left it, so that the whole gradient never exists (Lv et
//! al., "Full Parameter Fine-tuning for Large Language Models with Limited Resources", 2023).
//!
//! The result is that of an ordinary step. Clipping needs the gradient's norm before the first update, so a step's passes
//! run twice. The first run changes nothing, and so it can be discarded like any other, if memory runs out or fp16 overflows.

mod backward;
mod gradients;

use anyhow::{Result, ensure};
use backward::backward_by_block;
use coord_job::Manifest;
use coord_model::resources::UPDATE_BYTES_PER_VALUE;
use gradients::Gradients;
use tch::{Kind, Tensor};

use crate::family::TrainingSample;
use crate::job::JobError;
use crate::networks::Networks;
use crate::nn::Plain;
use crate::state::State;

/// The passes of the step in progress, and their loss scale.
#[derive(Default)]
pub struct BlockwiseStep {
    pub passes: Vec<Vec<TrainingSample>>,
    pub scale: f64,
}

impl BlockwiseStep {
    /// Each pass's loss, and the norm of the gradient at the loss scale. Without `needs_norm`, that is zero.
    pub fn measure(
        &self,
        networks: &Networks,
        state: &State,
        needs_norm: bool,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let device = state.parameters.values.device();
        if !needs_norm {
            let losses = self.passes.iter().map(|pass| tch::no_grad(|| networks.loss(&mut Plain, pass)));
            return Ok((losses.collect::<Result<_>>()?, Tensor::zeros([], (Kind::Float, device))));
        }
        let gradients = Gradients::new(&state.parameters, &*state.optimizer)?;
        let losses = backward_by_block(networks, &state.parameters, self, |position, gradient| {
            // An update cannot be undone, so its memory is taken here, where running out of it is harmless.
            let reserve = |part| {
                drop(Tensor::empty(
                    UPDATE_BYTES_PER_VALUE as i64 * gradients.values_in(part),
                    (Kind::Uint8, device),
                ))
            };
            gradients.add(position, gradient, reserve)
        })?;
        Ok((losses, gradients.norm() * self.scale))
    }

    /// `norm` is that of the unscaled gradient. After an error the state is partly updated, and must not be used.
    /// Returns the norm that it found, which is known here even if the first run did not need it.
    pub fn apply(
        &self,
        networks: &Networks,
        state: &mut State,
        manifest: &Manifest,
        step: u32,
        norm: f64,
    ) -> Result<f64> {
        let gradients = Gradients::new(&state.parameters, &*state.optimizer)?;
        let (update, optimizer, parameters) = state.begin_update(manifest, step, norm, &gradients)?;
        backward_by_block(networks, parameters, self, |position, gradient| {
            gradients.add(position, gradient, |part| optimizer.update_part(part, &update))
        })?;
        let norm = gradients.norm().double_value(&[]);
        ensure!(
            norm.is_finite(),
            JobError(format!("the gradient of step {step} overflowed; lower `learning_rate`"))
        );
        state.finish_update(&mut 0);
        Ok(norm)
    }
}
