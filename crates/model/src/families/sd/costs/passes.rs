//! The peak memory of a whole pass, from its blocks' footprints.

use super::activations::Footprint;
use super::{SizedBlock, UnetCosts};
use crate::families::sd::blocks::{BlockKind, Skip};
use crate::families::sd::config::TextConfig;
use crate::layer::{largest_weight, total_weights};
use crate::workload::Setup;

impl UnetCosts {
    /// Memory peaks in some block's backward pass, on top of what all earlier blocks have saved.
    pub(super) fn forward_and_backward(&self, setup: &Setup) -> u64 {
        let (mut retained, mut skip_gradients, mut peak) = (0, 0, 0);
        let (text, cast) = (self.text_pass(setup), self.workload.cast_bytes(setup));
        for sized in &self.unet {
            let Footprint { saved, segment, output, transient, .. } = self.footprint(sized, setup);
            let own_output = self.output_bytes(sized, setup);
            let (earlier, current) = match (setup.gradient_checkpointing, setup.offloaded_activations) {
                (false, _) => (retained, saved + total_weights(&sized.layers) * cast),
                (true, false) => (retained, segment + output + sized.segment_weights() * cast),
                // Each skip connection stays on the device while it has a gradient, and the next block's inputs arrive.
                (true, true) => (
                    retained.min(skip_gradients + 3 * own_output),
                    segment + own_output + sized.segment_weights() * cast,
                ),
            };
            peak = peak.max(
                text + earlier + current + transient + self.decoded_bytes(sized, setup) + skip_gradients,
            );
            retained += if setup.gradient_checkpointing { output } else { current };
            skip_gradients += if sized.block.skip == Skip::Push { own_output } else { 0 };
        }
        peak
    }

    /// As [`Costs::checkpoints`](crate::Costs::checkpoints). The skip connections and their gradients are on the device.
    pub(super) fn checkpointed_outputs(&self, setup: &Setup) -> [u64; 2] {
        let all: u64 = self.unet.iter().map(|sized| self.footprint(sized, setup).output).sum();
        let (skips, text) = (self.skip_bytes(&self.unet, setup), self.text_pass(setup));
        if setup.offloaded_activations { [3 * skips, all + text] } else { [all + skips + text, 0] }
    }

    fn skip_bytes(&self, unet: &[SizedBlock], setup: &Setup) -> u64 {
        unet.iter()
            .filter(|sized| sized.block.skip == Skip::Push)
            .map(|sized| self.output_bytes(sized, setup))
            .sum()
    }

    fn decoded_bytes(&self, sized: &SizedBlock, setup: &Setup) -> u64 {
        self.workload.decoding_bytes(largest_weight(&sized.layers), setup)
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
        let cast = u64::from(!setup.gradient_checkpointing) * self.workload.cast_bytes(setup);
        let retained = per_token * self.tokens * u64::from(setup.micro_batch) * setup.compute_bytes;
        let rows = self.text_layers.iter().map(|layer| (layer, self.tokens * u64::from(setup.micro_batch)));
        let adapters = u64::from(!setup.gradient_checkpointing) * self.workload.adapter_bytes(rows, setup)[0];
        u64::from(trainable.changes_text()) * (retained + adapters + cast * total_weights(&self.text_layers))
    }

    /// Classifier-free guidance runs the prompt and the negative prompt as one batch of two.
    pub(super) fn guided_step(&self, setup: &Setup) -> u64 {
        let guided = Setup { micro_batch: 2, ..*setup };
        let cast = |sized: &SizedBlock| largest_weight(&sized.layers) * self.workload.cast_bytes(setup);
        let peak =
            |sized| self.footprint(sized, &guided).inference + self.decoded_bytes(sized, setup) + cast(sized);
        self.skip_bytes(&self.sampling_unet, &guided) + self.sampling_unet.iter().map(peak).max().unwrap_or(0)
    }
}
