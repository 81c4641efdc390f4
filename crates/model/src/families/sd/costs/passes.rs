//! The peak memory of a whole pass, from its blocks' footprints.

use super::activations::Footprint;
use super::{SizedBlock, UnetCosts};
use crate::families::sd::blocks::{BlockKind, Skip};
use crate::families::sd::config::TextConfig;
use crate::layer::total_weights;
use crate::workload::Setup;

impl UnetCosts {
    /// Memory peaks in some block's backward pass, on top of what all earlier blocks have saved.
    pub(super) fn forward_and_backward(&self, setup: &Setup) -> u64 {
        let mut retained = self.text_pass(setup);
        let mut skip_gradients = 0;
        let mut peak = 0;
        for sized in &self.unet {
            let Footprint { saved, segment, output, transient, .. } = self.footprint(sized, setup);
            let current = if setup.gradient_checkpointing {
                segment + output + self.upcast_bytes(sized, setup)
            } else {
                saved
            };
            let saved = saved + self.downcast_bytes(sized, setup);
            peak = peak.max(retained + current + transient + skip_gradients);
            retained += if setup.gradient_checkpointing { output } else { saved };
            skip_gradients +=
                if sized.block.skip == Skip::Push { self.output_bytes(sized, setup) } else { 0 };
        }
        peak
    }

    /// Weights stored in a smaller dtype are upcast to the compute dtype one segment at a time.
    fn upcast_bytes(&self, sized: &SizedBlock, setup: &Setup) -> u64 {
        let depth = if let BlockKind::Transformer { depth, .. } = sized.block.kind { depth } else { 1 };
        let is_upcast = (1..setup.compute_bytes).contains(&self.workload.frozen_bytes(setup)[0]);
        (u64::from(is_upcast) * 4 * total_weights(&sized.layers) + self.downcast_bytes(sized, setup))
            / u64::from(depth)
    }

    /// Trained weights are fp32, so a 16-bit pass saves a downcast copy of each.
    fn downcast_bytes(&self, sized: &SizedBlock, setup: &Setup) -> u64 {
        if self.workload.trainable.is_full() && setup.compute_bytes == 2 {
            2 * total_weights(&sized.layers)
        } else {
            0
        }
    }

    fn output_bytes(&self, sized: &SizedBlock, setup: &Setup) -> u64 {
        let pixels = if sized.block.kind == BlockKind::Downsample { sized.pixels / 4 } else { sized.pixels };
        pixels * u64::from(sized.block.outputs * setup.micro_batch) * setup.compute_bytes
    }

    fn text_pass(&self, setup: &Setup) -> u64 {
        let trainable = &self.workload.trainable;
        let per_token = |text: &TextConfig| {
            let per_layer = if setup.gradient_checkpointing {
                text.hidden_size
            } else {
                8 * text.hidden_size + 3 * text.intermediate_size
            };
            u64::from(text.num_hidden_layers) * u64::from(per_layer)
        };
        let per_token: u64 = self.texts.iter().map(per_token).sum();
        let is_downcast = trainable.is_full() && setup.compute_bytes == 2 && !setup.gradient_checkpointing;
        let retained = per_token * self.tokens * u64::from(setup.micro_batch) * setup.compute_bytes;
        u64::from(trainable.changes_text())
            * (retained + u64::from(is_downcast) * 2 * total_weights(&self.text_layers))
    }

    /// Classifier-free guidance runs the prompt and the negative prompt as one batch of two.
    pub(super) fn guided_step(&self, setup: &Setup) -> u64 {
        let guided = Setup { micro_batch: 2, ..*setup };
        let skips = self.sampling_unet.iter().filter(|sized| sized.block.skip == Skip::Push);
        let peak = |sized| self.footprint(sized, &guided).inference + self.upcast_bytes(sized, setup);
        skips.map(|sized| self.output_bytes(sized, &guided)).sum::<u64>()
            + self.sampling_unet.iter().map(peak).max().unwrap_or(0)
    }
}
