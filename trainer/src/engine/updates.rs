//! Applies a step's gradient to the weights.

use anyhow::{Context, Result};
use coord_proto::worker::Updated;
use coord_step::{Slot, Step};

use super::TrainEngine;
use crate::state::ReducedGrad;
use crate::torch::catch_panic;
use crate::watchdog::timed;

impl TrainEngine {
    pub fn apply(&mut self, reduced: ReducedGrad) -> Result<()> {
        self.update(self.state.step + 1, reduced)?;
        self.state.step += 1;
        Ok(())
    }

    /// The figures of this worker's updates since the last call, without those of speculative steps.
    pub fn take_updates(&mut self) -> Vec<Updated> {
        self.unreported.extract_if(.., |update| update.step <= self.state.step).collect()
    }

    /// Takes a whole optimizer step on this worker's weights, and returns the mean loss. The gradient must be zero.
    pub fn local_step(&mut self, step: Step, rate_scale: f64) -> Result<f64> {
        self.state.rate_scale = rate_scale;
        let slots: Vec<_> = (0..self.job.manifest.settings.train.batch.get()).map(Slot).collect();
        let (loss, reduced) = (self.compute_all(step, &slots)?, self.grad_as_reduced());
        self.update(step.0, reduced).map(|()| loss / slots.len() as f64)
    }

    fn update(&mut self, step: u32, mut reduced: ReducedGrad) -> Result<()> {
        let norm = match reduced.norm.filter(|_| !self.blockwise.passes.is_empty()) {
            Some(norm) => self.apply_blockwise(step, norm)?,
            None => self.retry_on_oom(|engine| {
                let key = ("update", reduced.values.device(), engine.memory_plan().host_optimizer);
                timed(key, || engine.state.update(&engine.job.manifest, step, &mut reduced))?;
                reduced.norm()
            })?,
        };
        let manifest = &self.job.manifest;
        self.unreported.push(Updated {
            step,
            learning_rate: self.state.applied_rate(manifest, step),
            gradient_norm: norm / f64::from(manifest.settings.train.batch.get()),
        });
        self.loss_scale.step_ended();
        self.clear();
        Ok(())
    }

    fn apply_blockwise(&mut self, step: u32, norm: f64) -> Result<f64> {
        self.retry_on_oom(|engine| engine.networks().map(drop))?;
        let networks = self.networks.as_ref().context("the networks are not loaded")?;
        let sizes =
            Vec::from_iter(self.blockwise.passes.iter().map(|pass| (pass.len(), pass[0].input.size())));
        let apply = || self.blockwise.apply(networks, &mut self.state, &self.job.manifest, step, norm);
        catch_panic(|| timed(("block-wise update", sizes), apply))
    }
}
