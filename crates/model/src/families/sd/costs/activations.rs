//! The activation memory of each block, counted from the trainer's forward passes.

use super::vae::convolution_peak;
use super::{SizedBlock, UnetCosts};
use crate::families::sd::blocks::BlockKind;
use crate::layer::largest_weight;
use crate::trainable::TrainableSpec;
use crate::workload::{ATTENTION_CHUNK, Setup};

/// Bytes that one block needs.
pub(super) struct Footprint {
    /// Activations saved for the backward pass.
    pub saved: u64,
    /// The largest part of `saved` that one checkpointed segment holds.
    pub segment: u64,
    /// Outputs that gradient checkpointing retains.
    pub output: u64,
    /// Temporary tensors, in either pass.
    pub transient: u64,
    /// The peak when there is no backward pass.
    pub inference: u64,
}

impl UnetCosts {
    pub(super) fn footprint(&self, sized: &SizedBlock, setup: &Setup) -> Footprint {
        let rows =
            sized.layers.iter().map(|layer| (layer, self.rows(sized, layer) * u64::from(setup.micro_batch)));
        let ([saved, transient], base) =
            (self.workload.adapter_bytes(rows, setup), self.lora_footprint(sized, setup));
        Footprint {
            saved: base.saved + saved,
            segment: base.segment + saved / sized.depth(),
            transient: base.transient + transient,
            inference: base.inference + transient,
            ..base
        }
    }

    /// The footprint if all adapters were LoRAs.
    fn lora_footprint(&self, sized: &SizedBlock, setup: &Setup) -> Footprint {
        let block = &sized.block;
        let channel = sized.pixels * u64::from(setup.micro_batch) * setup.compute_bytes;
        let (input, output) = (channel * u64::from(block.inputs), channel * u64::from(block.outputs));
        let trainable = &self.workload.trainable;
        let gradient = largest_weight(&sized.layers) * self.workload.gradient_bytes(setup);
        // A convolution copies its input, output and weight into the memory format that its kernel prefers.
        let weight = largest_weight(&sized.layers) * setup.compute_bytes;
        // A convolution's adapter has an output as large as the convolution's.
        let adapted = if sized.layers.iter().any(|layer| layer.is_3x3() && trainable.adapts(layer)) {
            2 * output
        } else {
            0
        };
        let inference = convolution_peak(block.kind, input, output) + weight;
        let plain = |saved, output, transient: u64| Footprint {
            saved,
            segment: saved,
            output,
            transient: transient + weight + gradient + adapted,
            inference,
        };
        match block.kind {
            // Only a VAE has attention blocks of that kind, and it is never trained.
            BlockKind::Conv { .. } | BlockKind::Attention => plain(input, output, input + output),
            BlockKind::Downsample => plain(input, output / 4, 3 * input),
            BlockKind::Upsample => plain(4 * input, 4 * output, 12 * input),
            BlockKind::Head => plain(3 * input, output, 2 * input),
            BlockKind::Resnet { .. } => plain(3 * (input + output), output, 2 * input + 2 * output),
            BlockKind::Transformer { heads, context, depth, .. } => {
                let (depth, context) = (u64::from(depth), u64::from(context));
                let (rank, adapts_projections, hypernetwork_factor) = match trainable {
                    TrainableSpec::Lora(lora) => (trainable.largest_rank(), lora.adapts_projections, 0),
                    TrainableSpec::Hypernetwork(shape) => {
                        (0, false, 4 * shape.layers.iter().sum::<f64>() as u64)
                    }
                    _ => (0, trainable.is_full(), 0),
                };
                let (saved_scores, transient_scores) = self.scores(sized, heads, setup);
                let prompt = self.tokens * u64::from(setup.micro_batch) * setup.compute_bytes;
                let low_rank = channel * rank;
                let attention = (11 + hypernetwork_factor) * input
                    + 6 * low_rank
                    + prompt * (2 * u64::from(block.inputs) + (1 + hypernetwork_factor) * context)
                    + saved_scores;
                let feed_forward = 13 * input;
                // An adapter saves its layer's input for the backward pass, which a frozen layer need not do.
                let [adapter_attention, adapter_feed_forward] = [input + low_rank, 6 * input + 3 * low_rank]
                    .map(|bytes| if adapts_projections { bytes } else { 0 });
                Footprint {
                    saved: depth * (attention + adapter_attention + feed_forward + adapter_feed_forward),
                    segment: (attention + adapter_attention).max(feed_forward + adapter_feed_forward),
                    output: 2 * depth * output,
                    transient: (12 * input).max(5 * input + transient_scores) + gradient,
                    inference: (19 * input).max(8 * input + transient_scores),
                }
            }
        }
    }

    /// Bytes of saved and of transient attention scores, which are always fp32.
    fn scores(&self, sized: &SizedBlock, heads: u32, setup: &Setup) -> (u64, u64) {
        let all =
            4 * u64::from(setup.micro_batch) * u64::from(heads) * sized.pixels * (sized.pixels + self.tokens);
        match (setup.chunked_attention, setup.fused_attention) {
            (true, _) => (0, 3 * all.min(4 * ATTENTION_CHUNK)),
            (false, true) => (0, 0),
            (false, false) => (all, 3 * all),
        }
    }
}
