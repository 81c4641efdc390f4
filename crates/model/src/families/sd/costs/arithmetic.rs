//! The floating-point operations and libtorch calls of a training pass.

use super::{SizedBlock, UnetCosts};
use crate::families::sd::blocks::BlockKind;
use crate::layer::Layer;
use crate::workload::{Arithmetic, Setup};

impl UnetCosts {
    pub(super) fn count_arithmetic(&self, setup: &Setup) -> Arithmetic {
        let trainable = &self.workload.trainable;
        let text = if self.workload.runs_text_encoders() { &self.text_layers[..] } else { &[] };
        let macs = self.macs(Layer::weights)
            + self.tokens * text.iter().filter(|layer| layer.bias).map(Layer::weights).sum::<u64>();
        let attention: u64 = self.unet.iter().map(|block| self.attention_macs(block)).sum();

        // A frozen layer's backward pass costs as much as its forward pass. Attention's costs 2.5 times as much.
        let recompute = f64::from(setup.gradient_checkpointing);
        let unfused = if setup.chunked_attention || !setup.fused_attention { 2.0 } else { 1.0 };
        let flops = 2.0
            * (macs as f64 * (2.0 + recompute + f64::from(trainable.is_full()))
                + self.macs(|layer| trainable.extra_cost(layer).macs) as f64
                + attention as f64 * (3.5 + recompute) * unfused);

        let layers = self.unet.iter().flat_map(|block| &block.layers).chain(text);
        let operations = |layer: &Layer| {
            if trainable.adapts(layer) { 12.0 + trainable.extra_cost(layer).operations } else { 4.0 }
        };
        Arithmetic {
            flops_per_image: flops,
            // A GPU's matrix units wait for the norms and activations, which are bound by memory bandwidth.
            efficiency: if setup.is_host { 0.7 } else { 0.35 },
            operations_per_pass: layers.map(operations).sum::<f64>() * (3.0 + recompute),
        }
    }

    /// The tokens or pixels that a layer is applied to, for one image.
    pub(super) fn rows(&self, sized: &SizedBlock, layer: &Layer) -> u64 {
        match sized.block.kind {
            _ if layer.path.ends_with("time_emb_proj") => 1,
            _ if layer.path.ends_with("attn2.to_k") || layer.path.ends_with("attn2.to_v") => self.tokens,
            BlockKind::Downsample => sized.pixels / 4,
            BlockKind::Upsample => sized.pixels * 4,
            _ => sized.pixels,
        }
    }

    /// The UNet's multiply-accumulate operations, given those of each layer for one row.
    fn macs(&self, per_row: impl Fn(&Layer) -> u64) -> u64 {
        let layers = self.unet.iter().flat_map(|sized| sized.layers.iter().map(move |layer| (sized, layer)));
        layers.map(|(sized, layer)| self.rows(sized, layer) * per_row(layer)).sum()
    }

    fn attention_macs(&self, sized: &SizedBlock) -> u64 {
        let BlockKind::Transformer { depth, .. } = sized.block.kind else { return 0 };
        u64::from(depth) * 2 * sized.pixels * (sized.pixels + self.tokens) * u64::from(sized.block.outputs)
    }
}
