use super::activations::Footprint;
use super::{
    COPIED_STATE_BYTES, GPU_WORKSPACE_BYTES, ResourceEstimator, Setup, Sized, has_working_copy, largest,
    weights,
};
use crate::blocks::{BlockKind, Skip};
use crate::config::TextConfig;
use crate::trainable::TrainableSpec;

/// Kernels' code and scratch space, the allocator's slack, and the trainer's own heap.
const ALLOWANCE_BYTES: u64 = 200 << 20;

impl ResourceEstimator {
    /// The most memory that the job's tensors and files take at once, in any of its phases.
    pub fn peak_bytes(&self, setup: &Setup) -> u64 {
        let phases =
            [self.encoding(setup), self.loading(setup), self.training(setup), self.generation(setup)];
        let peak = phases.into_iter().max().unwrap_or(0);
        // A GPU's allocator keeps its blocks whole, and they do not pack perfectly. The same slack holds a
        // convolution's workspace: if that does not fit, libtorch tries an algorithm with a smaller one.
        let slack = if setup.is_host { peak / 50 } else { (peak / 10).max(GPU_WORKSPACE_BYTES) };
        peak + slack + ALLOWANCE_BYTES
    }

    fn encoding(&self, setup: &Setup) -> u64 {
        self.vae_half(&self.encoder, setup)
    }

    /// Either half runs in fp32 on one image. Its attention is fused on a CPU, and chunked on a GPU.
    fn vae_half(&self, half: &[Sized], setup: &Setup) -> u64 {
        let chunked_attention = !setup.is_host;
        let setup =
            Setup { compute_bytes: 4, micro_batch: 1, chunked_attention, fused_attention: true, ..*setup };
        let busiest = half.iter().map(|block| self.footprint(block, &setup).inference).max().unwrap_or(0);
        busiest + 4 * half.iter().map(|block| weights(&block.layers)).sum::<u64>()
    }

    fn stored_bytes(&self, network: usize, setup: &Setup) -> u64 {
        let saved = self.workload.weight_bytes[network];
        if matches!(self.workload.trainable, TrainableSpec::Full { text } if text || network == 0) {
            return 0;
        }
        if setup.narrow_weights { saved.min(setup.compute_bytes) } else { setup.compute_bytes }
    }

    fn text_encoder(&self, setup: &Setup) -> u64 {
        weights(&self.text_layers) * self.stored_bytes(1, setup)
    }

    fn networks(&self, setup: &Setup) -> u64 {
        let unet: u64 = self.unet.iter().map(|block| weights(&block.layers)).sum();
        let states = self.workload.prompts as u64
            * self.tokens()
            * u64::from(self.workload.architecture.unet.cross_attention_dim);
        let text = match self.text_is_live() {
            true => self.text_encoder(setup),
            false => u64::from(setup.is_host) * states * setup.compute_bytes,
        };
        let copied = has_working_copy(&self.workload.trainable, self.parameters, setup);
        unet * self.stored_bytes(0, setup) + text + u64::from(copied) * 6 * self.parameters
    }

    /// The parameters, the sum of their gradients, the optimizer's state and, on the host, what sync needs.
    fn state(&self, setup: &Setup) -> u64 {
        let optimizer = if setup.host_optimizer && !setup.is_host { 0 } else { self.optimizer_bytes };
        optimizer
            + self.parameters
                * (8 + u64::from(setup.is_host) * self.workload.sync_bytes_each[usize::from(setup.is_shared)])
    }

    fn loading(&self, setup: &Setup) -> u64 {
        let converting = |largest: u64| 8 * largest;
        let unet = self.unet.iter().map(|block| largest(&block.layers)).max().unwrap_or(0);
        let text_alone = self.text_encoder(setup) + converting(largest(&self.text_layers));
        self.state(setup) + text_alone.max(self.networks(setup) + converting(unet))
    }

    fn training(&self, setup: &Setup) -> u64 {
        if !self.workload.trains {
            return 0;
        }
        // Under NCCL or RCCL a card holds the total where the activations were. One that is too large to plan for
        // goes through the host unless there happens to be room.
        let total =
            if setup.is_shared && !setup.is_host { self.gradient_bytes().min(COPIED_STATE_BYTES) } else { 0 };
        let updating = 5 * 4 * self.largest_update + total;
        // A small checkpoint is put together in host memory, and so is the state that a joiner is sent.
        let copy = Some(4 * self.parameters + self.optimizer_bytes)
            .filter(|&bytes| setup.is_shared || bytes <= COPIED_STATE_BYTES);
        let saving = u64::from(setup.is_host) * copy.unwrap_or(0);
        self.state(setup) + self.networks(setup) + self.pass(setup).max(updating).max(saving)
    }

    /// The peak of one forward and backward pass comes in some block's backward pass, on top of
    /// all that the blocks before it have kept.
    fn pass(&self, setup: &Setup) -> u64 {
        let mut kept = self.text_pass(setup);
        let mut skip_gradients = 0;
        let mut peak = 0;
        for sized in &self.unet {
            let Footprint { saved, segment, output, passing, .. } = self.footprint(sized, setup);
            let own = if setup.gradient_checkpointing {
                segment + output + self.widened(sized, setup)
            } else {
                saved
            };
            let saved = saved + self.narrowed(sized, setup);
            peak = peak.max(kept + own + passing + skip_gradients);
            kept += if setup.gradient_checkpointing { output } else { saved };
            skip_gradients += if sized.block.skip == Skip::Keep { self.result(sized, setup) } else { 0 };
        }
        peak
    }

    fn widened(&self, sized: &Sized, setup: &Setup) -> u64 {
        let depth = if let BlockKind::Transformer { depth, .. } = sized.block.kind { depth } else { 1 };
        let is_widened = (1..setup.compute_bytes).contains(&self.stored_bytes(0, setup));
        (u64::from(is_widened) * 4 * weights(&sized.layers) + self.narrowed(sized, setup)) / u64::from(depth)
    }

    /// Weights that train are fp32, and a pass in 16 bits keeps a copy of each.
    fn narrowed(&self, sized: &Sized, setup: &Setup) -> u64 {
        if self.workload.trainable.is_full() && setup.compute_bytes == 2 {
            2 * weights(&sized.layers)
        } else {
            0
        }
    }

    /// The bytes of a block's output.
    fn result(&self, sized: &Sized, setup: &Setup) -> u64 {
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
        let per_token: u64 = self.workload.architecture.texts.iter().map(per_token).sum();
        let narrowed = trainable.is_full() && setup.compute_bytes == 2 && !setup.gradient_checkpointing;
        let kept = per_token * self.tokens() * u64::from(setup.micro_batch) * setup.compute_bytes;
        u64::from(trainable.changes_text()) * (kept + u64::from(narrowed) * 2 * weights(&self.text_layers))
    }

    fn generation(&self, setup: &Setup) -> u64 {
        if self.workload.draws.is_none() {
            return 0;
        }
        let guided = Setup { micro_batch: 2, ..*setup };
        let footprints = self.drawing_unet.iter().map(|sized| (sized, self.footprint(sized, &guided)));
        let skips = footprints
            .clone()
            .filter(|(sized, _)| sized.block.skip == Skip::Keep)
            .map(|(sized, _)| self.result(sized, &guided));
        let busiest =
            footprints.map(|(sized, own)| own.inference + self.widened(sized, setup)).max().unwrap_or(0);
        let denoising = self.networks(setup) + skips.sum::<u64>() + busiest;
        let beside = if setup.unload_to_decode { 0 } else { self.networks(setup) };
        self.state(setup) + denoising.max(beside + self.vae_half(&self.decoder, setup))
    }
}
