//! The activation memory and the arithmetic of a flow-matching model, counted from the trainer's forward passes.

use super::text::{MAX_TOKENS, SYSTEM_PROMPT_TOKENS, TextConfig};
use super::transformer::{BlockShape, Stream};
use super::{FlowModel, Kind, TOKEN_PIXELS};
use crate::Component;
use crate::families::sd::costs::VaeCosts;
use crate::layer::{Layer, largest_weight, total_weights};
use crate::spec::{Costs, ModelSpec};
use crate::workload::{ATTENTION_CHUNK, Arithmetic, DECODE_CHUNK, Setup, Workload};

/// A list of equal blocks, with the layers of one block and the tokens that each is applied to.
type BlockLayers = (BlockShape, Vec<(Layer, Option<Stream>)>);

#[derive(Debug)]
pub(super) struct FlowCosts {
    workload: Workload,
    vae: VaeCosts,
    blocks: Vec<BlockLayers>,
    outer_layers: Vec<Layer>,
    text_tokens: u64,
    text_width: u64,
    text_encoding: [u64; 2],
}

/// The tokens of the images and prompts in one pass.
#[derive(Clone, Copy)]
struct Pass {
    images: u64,
    image_tokens: u64,
    text_tokens: u64,
}

impl Pass {
    /// For one image.
    fn tokens(self, stream: Stream) -> u64 {
        match stream {
            Stream::Image => self.image_tokens,
            Stream::Text => self.text_tokens,
            Stream::Both => self.image_tokens + self.text_tokens,
            Stream::TextStates(states) => self.text_tokens * u64::from(states),
        }
    }

    /// The pairs of a query and a key in one head, for one image.
    fn scores(self, block: &BlockShape) -> u64 {
        let keys = if let Stream::TextStates(states) = block.stream {
            states.into()
        } else {
            self.tokens(block.stream)
        };
        self.tokens(block.stream) * (keys + if block.has_cross_attention { self.text_tokens } else { 0 })
    }
}

/// Bytes that one block needs.
struct Footprint {
    saved: u64,
    output: u64,
    /// Temporary tensors in the backward pass.
    transient: u64,
    /// The peak when there is no backward pass.
    inference: u64,
}

impl FlowCosts {
    pub fn new(model: &FlowModel, workload: &Workload) -> Self {
        let (shape, layers) = (model.transformer.shape(), model.layers(Component::Transformer));
        let with_layers = |block: BlockShape| {
            let first = layers.iter().filter(|layer| layer.path.starts_with(&format!("{}.0.", block.path)));
            let own = first.map(|layer| (layer.clone(), shape.stream_of(&layer.path, &block))).collect();
            (block, own)
        };
        let blocks = Vec::from_iter(shape.blocks().into_iter().map(with_layers));
        let is_outer = |layer: &&Layer| blocks.iter().all(|(block, _)| !layer.path.starts_with(block.path));
        Self {
            vae: VaeCosts::new(
                model.vae.encoder(),
                model.vae.decoder(),
                model.vae.sizes.scale_factor(),
                workload,
            ),
            outer_layers: layers.iter().filter(is_outer).cloned().collect(),
            blocks,
            text_tokens: u64::from(workload.prompt_tokens).clamp(1, MAX_TOKENS as u64),
            text_width: model.text.width().into(),
            text_encoding: text_encoding_bytes(model, workload),
            workload: workload.clone(),
        }
    }

    fn pass(&self, (width, height): (u32, u32), images: u32) -> Pass {
        let image_tokens = u64::from(width / TOKEN_PIXELS) * u64::from(height / TOKEN_PIXELS);
        Pass { images: images.into(), image_tokens, text_tokens: self.text_tokens }
    }

    fn trains(&self, layer: &Layer) -> bool {
        self.workload.trainable.is_full() || self.workload.trainable.adapts(layer)
    }

    fn footprint(&self, (block, layers): &BlockLayers, pass: Pass, setup: &Setup) -> Footprint {
        let trainable = &self.workload.trainable;
        let rows = pass.images * pass.tokens(block.stream);
        let [width, mlp] =
            [block.width, block.mlp_width].map(|values| rows * u64::from(values) * setup.compute_bytes);
        let (mlp_saved, mlp_transient) = if block.is_gated { (4, 3) } else { (2, 1) };
        let with_rows = layers
            .iter()
            .map(|(layer, stream)| (layer, pass.images * stream.map_or(1, |stream| pass.tokens(stream))));
        let (rank, [adapters_saved, adapter_transient]) =
            (trainable.largest_rank(), self.workload.adapter_bytes(with_rows, setup));
        let adapted = layers.iter().filter(|(layer, _)| trainable.adapts(layer));
        let low_rank: u64 =
            adapted.map(|(_, stream)| stream.map_or(1, |stream| pass.tokens(stream)) * rank).sum();
        // Trained norms and gates save what they multiply. On a CPU, a 16-bit RMS norm saves its input in fp32.
        let more_widths = if trainable.is_full() { 8 } else { 0 }
            + if setup.is_host && setup.compute_bytes == 2 { 8 } else { 0 };
        let context = if block.has_cross_attention {
            4 * pass.images * pass.text_tokens * u64::from(block.width)
        } else {
            0
        };
        let all_scores = 4 * pass.images * u64::from(block.heads) * pass.scores(block);
        let (saved_scores, transient_scores) = match (setup.chunked_attention, setup.fused_attention) {
            // Chunked attention holds the keys, the values and their gradients in fp32.
            (true, _) => (0, 3 * all_scores.min(4 * ATTENTION_CHUNK) + 16 * rows * u64::from(block.width)),
            (false, true) => (0, 0),
            (false, false) => (all_scores + 12 * rows * u64::from(block.width), 3 * all_scores),
        };
        let weights = layers.iter().map(|(layer, _)| layer.weights());
        let (largest, cast) = (weights.clone().max().unwrap_or(0), self.workload.cast_bytes(setup));
        // Attention's three projections are fused, and so are a gated feed-forward layer's two.
        let fused_outputs = (3 * block.width).max(block.mlp_width << u32::from(block.is_gated));
        let decoding = |values: u64| self.workload.decoding_bytes(values, setup);
        let decoded = decoding(largest.max(u64::from(block.width) * u64::from(fused_outputs)));
        // A decoded weight lives only for its own product. The largest comes before the feed-forward layer's activation,
        // whose saved half is not live then. The last product has everything that is saved.
        let last_weight = u64::from(block.width) * u64::from(block.width + block.mlp_width);
        let product =
            2 * width + decoded.saturating_sub(mlp_saved / 2 * mlp).max(decoding(last_weight) + mlp);
        // The same holds for an adapter's temporary tensors. Those of the last product are under half of the largest.
        let product =
            product + adapter_transient.saturating_sub(mlp_saved / 2 * mlp).max(adapter_transient / 2);
        Footprint {
            saved: u64::from(block.saved_widths + more_widths) * width
                + mlp_saved * mlp
                + (pass.images * low_rank + context) * setup.compute_bytes
                + saved_scores
                + adapters_saved
                + weights.sum::<u64>() * cast,
            output: width,
            transient: (4 * width + mlp_transient * mlp).max(8 * width + transient_scores).max(product)
                + largest * self.workload.gradient_bytes(setup),
            inference: 12 * width
                + mlp_saved * mlp
                + transient_scores
                + largest * cast
                + decoded
                + adapter_transient,
        }
    }

    /// The first list of blocks that has a backward pass, and all after it. Z-Image's refiners come before every
    /// adapter, unless they have their own.
    fn differentiated(&self) -> impl Iterator<Item = &BlockLayers> {
        self.blocks.iter().skip_while(|(_, layers)| !layers.iter().any(|(layer, _)| self.trains(layer)))
    }

    /// The peak of a pass whose blocks need `blocks` bytes. It adds the text embeddings, and the layers before and
    /// after the blocks.
    fn with_outer_layers(&self, blocks: u64, pass: Pass, setup: &Setup) -> u64 {
        let widest = self.blocks.iter().map(|(block, _)| u64::from(block.width)).max().unwrap_or(0);
        let values =
            pass.images * (2 * pass.text_tokens * self.text_width + 2 * pass.tokens(Stream::Both) * widest);
        let (largest, workload) = (largest_weight(&self.outer_layers), &self.workload);
        let one_layer = largest * (workload.cast_bytes(setup) + workload.gradient_bytes(setup))
            + workload.decoding_bytes(largest, &Setup { streamed_percent: 0, ..*setup });
        let adapter = workload.adapter_bytes(self.outer_layers.iter().map(|layer| (layer, 1)), setup)[1];
        blocks.max(one_layer + adapter) + values * setup.compute_bytes
    }
}

/// As [`Costs::text_encoding`]. The first figure is one block as it is loaded, one of its weights in fp32, and one prompt's
/// activations.
fn text_encoding_bytes(model: &FlowModel, workload: &Workload) -> [u64; 2] {
    let (depth, heads, widths) = match &model.text {
        TextConfig::Qwen { model, states, .. } => (
            states.last().copied().unwrap_or(1),
            model.num_attention_heads,
            (16 + 2 * states.len() as u32) * model.hidden_size + 4 * model.intermediate_size,
        ),
        TextConfig::ClipAndT5 { t5, .. } => (t5.num_layers, t5.num_heads, 12 * t5.d_model + 4 * t5.d_ff),
    };
    // The large encoders' token embeddings stay in their files.
    let is_loaded = |layer: &Layer| !["embed_tokens", "shared"].contains(&layer.path.as_str());
    let layers_of =
        |component: &Component| Vec::from_iter(model.layers(*component).into_iter().filter(is_loaded));
    let mut encoders = Vec::from_iter(model.text_encoders().iter().map(layers_of));
    let streamed = encoders.remove(usize::from(model.kind == Kind::Flux1));
    let stored =
        (total_weights(&streamed) as f64 * workload.weight_bits.text_encoder.clamp(1.0, 32.0) / 8.0) as u64;
    let tokens = (MAX_TOKENS + SYSTEM_PROMPT_TOKENS) as u64;
    let working = stored / u64::from(depth.max(1))
        + 4 * (total_weights(&encoders.concat()) + largest_weight(&streamed))
        + 8 * DECODE_CHUNK
        + 4 * tokens * (u64::from(widths) + 4 * u64::from(heads) * tokens);
    // The estimate leaves out biases, and blocks differ a little in a file with mixed types.
    [working, stored + stored / 50]
}

impl Costs for FlowCosts {
    fn vae_encoding(&self, setup: &Setup) -> u64 {
        self.vae.encoding(setup)
    }

    fn vae_decoding(&self, setup: &Setup) -> u64 {
        self.vae.decoding(setup)
    }

    fn text_encoding(&self) -> Option<[u64; 2]> {
        Some(self.text_encoding)
    }

    fn largest_block(&self) -> u64 {
        self.blocks
            .iter()
            .map(|(_, layers)| layers.iter().map(|(layer, _)| layer.weights()).sum())
            .max()
            .unwrap_or(0)
    }

    fn checkpoints(&self, setup: &Setup) -> [u64; 2] {
        let pass = self.pass(self.workload.size, setup.micro_batch);
        let outputs = Vec::from_iter(
            self.differentiated().map(|block| (block.0.count, self.footprint(block, pass, setup).output)),
        );
        let all = outputs.iter().map(|&(count, output)| u64::from(count) * output).sum();
        // A block's input stays on the device, and so does the next one's while it is copied.
        let in_use = 2 * outputs.iter().map(|&(_, output)| output).max().unwrap_or(0);
        if setup.offloaded_activations { [in_use.min(all), all] } else { [all, 0] }
    }

    fn training_pass(&self, setup: &Setup) -> u64 {
        let pass = self.pass(self.workload.size, setup.micro_batch);
        let most_kept = if setup.gradient_checkpointing { self.checkpoints(setup)[0] } else { u64::MAX };
        let (mut retained, mut peak, undifferentiated) =
            (0, 0, self.blocks.len() - self.differentiated().count());
        for (position, block) in self.blocks.iter().enumerate() {
            let Footprint { saved, output, transient, .. } = self.footprint(block, pass, setup);
            let has_backward = position >= undifferentiated;
            let kept = if setup.gradient_checkpointing { output } else { saved };
            retained += u64::from(has_backward) * u64::from(block.0.count) * kept;
            let recomputed = if setup.gradient_checkpointing || !has_backward { saved } else { 0 };
            peak = peak.max(retained.min(most_kept) + recomputed + transient);
        }
        let outer =
            self.outer_layers.iter().filter(|layer| !setup.gradient_checkpointing && self.trains(layer));
        self.with_outer_layers(peak, pass, setup)
            + outer.map(Layer::weights).sum::<u64>() * self.workload.cast_bytes(setup)
    }

    fn sampling_pass(&self, setup: &Setup) -> u64 {
        let pass = self.pass(self.workload.generated_size.unwrap_or(self.workload.size), 2);
        let peak = self.blocks.iter().map(|block| self.footprint(block, pass, setup).inference).max();
        self.with_outer_layers(peak.unwrap_or(0), pass, setup)
    }

    fn text_embedding_values(&self) -> u64 {
        self.text_tokens * self.text_width
    }

    fn arithmetic(&self, setup: &Setup) -> Arithmetic {
        let (pass, trainable) = (self.pass(self.workload.size, 1), &self.workload.trainable);
        let recompute = f64::from(setup.gradient_checkpointing);
        let unfused = if setup.chunked_attention || !setup.fused_attention { 2.0 } else { 1.0 };
        let (mut macs, mut operations, mut has_backward) = (0.0, 0.0, false);
        for (block, layers) in &self.blocks {
            has_backward |= layers.iter().any(|(layer, _)| self.trains(layer));
            let rows = |stream: &Option<Stream>| stream.map_or(1, |stream| pass.tokens(stream));
            let linear: u64 = layers.iter().map(|(layer, stream)| rows(stream) * layer.weights()).sum();
            let adapters: u64 =
                layers.iter().map(|(layer, stream)| rows(stream) * trainable.extra_cost(layer).macs).sum();
            let attention = 2 * pass.scores(block) * u64::from(block.width);
            // A frozen layer's backward pass costs as much as its forward pass. Attention's costs 2.5 times as much.
            let backward = |cost: f64| 1.0 + f64::from(has_backward) * (cost + recompute);
            macs += f64::from(block.count)
                * (linear as f64 * backward(1.0 + f64::from(trainable.is_full()))
                    + adapters as f64
                    + attention as f64 * backward(2.5) * unfused);
            let calls = |(layer, _): &(Layer, _)| {
                if trainable.adapts(layer) { 8.0 + trainable.extra_cost(layer).operations } else { 4.0 }
            };
            operations += f64::from(block.count) * layers.iter().map(calls).sum::<f64>() * backward(2.0);
        }
        // These networks are large matrix products with little between them. The GPU's figure is estimated from the
        // step times that SimpleTuner publishes for Krea 2 on an H100.
        let efficiency = if setup.is_host { 0.95 } else { 0.55 };
        Arithmetic { flops_per_image: 2.0 * macs, efficiency, operations_per_pass: operations }
    }
}
