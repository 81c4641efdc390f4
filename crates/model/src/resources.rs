//! Estimates a job's peak memory and arithmetic from its model's shapes, before any weights are loaded.

use std::sync::Arc;

use crate::adapter::LayerAdapter;
use crate::frozen_size::FrozenSize;
use crate::parameters::Parameter;
use crate::spec::{Costs, ModelSpec};
pub use crate::workload::*;

/// Covers a CPU trainer's kernel code and scratch space, allocator overhead, and heap.
const CPU_ALLOWANCE_BYTES: u64 = 200 << 20;
/// Covers cuBLAS's workspaces, and kernels that the self-test did not load.
const GPU_ALLOWANCE_BYTES: u64 = 128 << 20;
/// Covers the driver's memory for graphs, their inputs, and cuBLAS's workspace for the stream that captures them.
const GRAPH_ALLOWANCE_BYTES: u64 = 128 << 20;
/// A GPU trainer's own host memory: its vendor's libraries, decoded images, and files that it has not written yet.
const HOST_ALLOWANCE_BYTES: u64 = 3 << 29;

/// An estimator is built once for a workload, and then queried for many setups.
#[derive(Debug)]
pub struct ResourceEstimator {
    pub spec: Arc<dyn ModelSpec>,
    pub workload: Workload,
    costs: Box<dyn Costs>,
    denoiser: FrozenSize,
    text_encoders: FrozenSize,
    /// The frozen weights that are loaded during training.
    frozen: FrozenSize,
    largest_block: u64,
    parameters: u64,
    largest_parameter: u64,
    optimizer_bytes: u64,
    /// The most elements that the optimizer updates at once.
    largest_update: u64,
}

/// The peak bytes of activations in each phase. They take long to count, and are the same for any streamed share.
#[derive(Clone, Copy, Debug)]
pub struct Activations {
    vae_encoding: u64,
    vae_decoding: u64,
    training: u64,
    /// What gradient checkpointing keeps of that between two blocks.
    checkpoints: u64,
    sampling: u64,
    offloaded: u64,
}

/// What one trainer needs, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Memory {
    /// The most that its tensors and files take of its device at once, in any phase.
    pub device: u64,
    /// The host memory that a GPU's trainer needs for itself. It is zero on a CPU, as is the next.
    pub host: u64,
    /// What it needs besides, if the job has other workers.
    pub host_for_exchange: u64,
    /// The weights that it streams. The page cache holds them once for all trainers on a machine.
    pub streamed: u64,
    /// The activations that it offloads in one pass.
    pub offloaded: u64,
    /// What replaying passes as graphs adds to `device`: a pool of activations that nothing else can use, and the two
    /// copies of the gradient with which a graph is checked.
    pub graphs: u64,
    pub stream_buffer: u64,
    pub resident_text: u64,
}

impl ResourceEstimator {
    pub fn new(spec: Arc<dyn ModelSpec>, workload: Workload) -> Self {
        let size = |components: &[_]| FrozenSize::of(&*spec, components, &workload);
        let (denoiser, text_encoders) = (size(&[spec.denoiser()]), size(spec.text_encoders()));
        let mut frozen = vec![spec.denoiser()];
        frozen.extend(spec.text_encoders().iter().filter(|_| workload.runs_text_encoders()));
        frozen.retain(|&component| !workload.trainable.trains_whole(&*spec, component));
        let frozen = size(&frozen);
        let list = workload.trainable.parameters(&*spec);
        let parameters = list.iter().map(Parameter::count).sum();
        let chunk = OPTIMIZER_CHUNK.min(parameters);
        let means = |parameter: &Parameter| match parameter.shape[..] {
            [.., rows, columns] => {
                parameter.count() / u64::from(rows) + parameter.count() / u64::from(columns)
            }
            _ => parameter.count(),
        };
        let (factored_bytes, whole_tensors) = (
            4 * list.iter().map(means).sum::<u64>(),
            list.iter().map(Parameter::count).fold(chunk, u64::max),
        );
        let (optimizer_bytes, largest_update) = match workload.optimizer {
            OptimizerSize::BytesPerParameter(bytes) => (bytes * parameters, chunk),
            OptimizerSize::EstimatesRate => (11 * parameters, chunk),
            OptimizerSize::Factored => (factored_bytes, whole_tensors),
            OptimizerSize::FactoredWithMomentum => (2 * factored_bytes + 4 * parameters, whole_tensors),
        };
        // The average is kept wherever the optimizer's state is.
        let optimizer_bytes = optimizer_bytes + u64::from(workload.has_ema) * 4 * parameters;
        let limited = workload.trainable.lora().filter(|lora| lora.limits_norm);
        let limited = limited.map(|lora| {
            lora.adapters(&*spec).iter().map(LayerAdapter::values_for_norm).fold(OPTIMIZER_CHUNK, u64::max)
        });
        let (largest_update, costs) = (largest_update.max(limited.unwrap_or(0)), spec.costs(&workload));
        Self {
            largest_block: costs.largest_block(),
            largest_parameter: list.iter().map(Parameter::count).max().unwrap_or(0),
            spec,
            workload,
            costs,
            denoiser,
            text_encoders,
            frozen,
            parameters,
            optimizer_bytes,
            largest_update,
        }
    }

    /// The bytes of gradients that the workers all-reduce in each step.
    pub fn gradient_bytes(&self) -> u64 {
        4 * self.parameters
    }

    /// The height times the width of the largest image's latents.
    pub fn latent_pixels(&self) -> u64 {
        let [_, height, width] = self.spec.latent_shape(self.workload.size);
        u64::from(height) * u64::from(width)
    }

    pub fn has_frozen_weights(&self) -> bool {
        self.frozen.stored_bytes() > 0
    }

    pub fn arithmetic(&self, setup: &Setup) -> Arithmetic {
        let work = self.costs.arithmetic(setup);
        // A block-wise update repeats the step's passes. The first time, only the forward passes may be needed.
        let repeats = match (setup.blockwise_update, self.workload.clips_gradient || setup.is_fp16) {
            (false, _) => 1.0,
            (true, false) => 1.25,
            (true, true) => 2.0,
        };
        Arithmetic {
            flops_per_image: repeats * work.flops_per_image,
            operations_per_pass: repeats * work.operations_per_pass,
            ..work
        }
    }

    /// The bytes that a pass reads and writes to decode its frozen weights.
    pub fn decoding_traffic(&self, setup: &Setup) -> f64 {
        self.frozen.decoding_traffic(setup) * (2.0 + f64::from(setup.gradient_checkpointing))
    }

    pub fn activations(&self, setup: &Setup) -> Activations {
        let [kept, offloaded] =
            if setup.gradient_checkpointing { self.costs.checkpoints(setup) } else { [0, 0] };
        // A block-wise update runs all of a step's forward passes before any backward pass.
        let passes = u64::from(if setup.blockwise_update {
            setup.blockwise_batch.div_ceil(setup.micro_batch)
        } else {
            1
        });
        Activations {
            vae_encoding: self.costs.vae_encoding(setup),
            vae_decoding: self.costs.vae_decoding(setup),
            training: self.costs.training_pass(setup) + passes.saturating_sub(1) * kept,
            checkpoints: passes * kept,
            sampling: self.workload.generated_size.map_or(0, |_| self.costs.sampling_pass(setup)),
            offloaded: passes * offloaded,
        }
    }

    /// `activations` must be those of this setup, or of one that streams another share than none.
    pub fn memory(&self, setup: &Setup, activations: &Activations) -> Memory {
        let others = [
            activations.vae_encoding,
            self.training(setup, activations),
            self.generation(setup, activations),
        ];
        let others = others.into_iter().max().unwrap_or(0);
        // A large text encoder keeps as many blocks on the device as the other phases have room for anyway.
        let [text_encoding, text_blocks] =
            self.costs.text_encoding().unwrap_or([self.whole_text_encoding(), 0]);
        let peak = others.max(text_encoding);
        // A GPU's allocator does not split its blocks, so memory fragments. The same slack holds a convolution's
        // workspace: if that does not fit, libtorch tries an algorithm with a smaller one.
        let slack = match setup.is_host {
            true => peak / 50 + CPU_ALLOWANCE_BYTES,
            false => (peak / 10).max(GPU_WORKSPACE_BYTES + GPU_ALLOWANCE_BYTES),
        };
        let on_gpu = u64::from(!setup.is_host);
        Memory {
            device: peak + slack,
            host: on_gpu * self.host_bytes(setup, activations),
            host_for_exchange: on_gpu
                * (self.exchange_bytes(true) - self.exchange_bytes(false) + self.checkpoint_bytes()),
            streamed: self.frozen.streamed_bytes(setup),
            offloaded: activations.offloaded,
            graphs: activations.training / 10 * 11 + 2 * self.gradient_bytes() + GRAPH_ALLOWANCE_BYTES,
            stream_buffer: self.stream_buffer_bytes(setup),
            resident_text: text_blocks.min(peak - text_encoding),
        }
    }

    fn host_bytes(&self, setup: &Setup, activations: &Activations) -> u64 {
        let optimizer = u64::from(setup.host_optimizer) * (self.optimizer_bytes + self.update_bytes());
        let staging = u64::from(setup.streamed_percent > 0) * STAGING_BYTES;
        // libtorch rounds each pinned buffer up to a power of two.
        let pinned = 2 * activations.offloaded;
        HOST_ALLOWANCE_BYTES
            + self.text_cache_bytes(setup)
            + self.exchange_bytes(false)
            + self.set_aside_bytes()
            + optimizer
            + staging
            + pinned
    }

    /// Room for a recomputed block until its backward pass, and for the streamed part of the next.
    fn stream_buffer_bytes(&self, setup: &Setup) -> u64 {
        let blocks =
            self.denoiser.bytes_of(self.largest_block) / 100 * u64::from(100 + setup.streamed_percent);
        if setup.is_host { 0 } else { blocks.min(self.frozen.streamed_bytes(setup)) }
    }

    fn text_cache_bytes(&self, setup: &Setup) -> u64 {
        let embeddings = self.workload.prompts.unwrap_or(0) as u64 * self.costs.text_embedding_values();
        let kept = if self.spec.flow_matching().is_some() { KEPT_TEXT_BYTES } else { u64::MAX };
        u64::from(!self.workload.runs_text_encoders()) * (embeddings * setup.compute_bytes).min(kept)
    }

    /// The host's buffers for exchanging gradients.
    fn exchange_bytes(&self, is_shared: bool) -> u64 {
        self.parameters * self.workload.sync_bytes_per_parameter[usize::from(is_shared)]
    }

    /// The weights that wait in host memory while their average is exported.
    fn set_aside_bytes(&self) -> u64 {
        u64::from(self.workload.exports_average) * self.workload.parameter_bytes * self.parameters
    }

    fn checkpoint_bytes(&self) -> u64 {
        self.workload.parameter_bytes * self.parameters + self.optimizer_bytes
    }

    /// The optimizer's temporary tensors.
    fn update_bytes(&self) -> u64 {
        UPDATE_BYTES_PER_VALUE * self.largest_update
    }

    /// The frozen weights, any cached text embeddings, and any 16-bit copy of the parameters.
    fn model_bytes(&self, setup: &Setup) -> u64 {
        let copied = has_working_copy(&self.workload.trainable, self.parameters, setup);
        // Fusing three layers makes their `up` factors one block-diagonal matrix, of three times their size.
        let assistant = 2 * self.workload.assistant_values * setup.compute_bytes;
        self.frozen.resident_bytes(setup)
            + self.stream_buffer_bytes(setup)
            + u64::from(setup.is_host) * self.text_cache_bytes(setup)
            + assistant
            + u64::from(copied) * 6 * self.parameters
    }

    /// The parameters, their gradients, the optimizer's state and, on the host, the buffers for gradient exchange.
    fn state(&self, setup: &Setup) -> u64 {
        let optimizer = if setup.host_optimizer && !setup.is_host { 0 } else { self.optimizer_bytes };
        let gradients = if setup.blockwise_update { 0 } else { self.gradient_bytes() };
        let in_host_memory =
            u64::from(setup.is_host) * (self.exchange_bytes(setup.is_shared) + self.set_aside_bytes());
        self.parameters * self.workload.parameter_bytes + gradients + optimizer + in_host_memory
    }

    /// Prompts are encoded for the cache before any state exists, with each weight upcast as it is used.
    fn whole_text_encoding(&self) -> u64 {
        let text = self.text_encoders;
        u64::from(!self.workload.runs_text_encoders()) * (text.stored_bytes() + 4 * text.largest_tensor)
    }

    fn training(&self, setup: &Setup, activations: &Activations) -> u64 {
        if !self.workload.trains {
            return 0;
        }
        // With NCCL or RCCL, the all-reduce buffer reuses the activations' GPU memory. A larger buffer than this is not
        // planned for: it goes through the host unless there happens to be room.
        let total =
            if setup.is_shared && !setup.is_host { self.gradient_bytes().min(COPIED_STATE_BYTES) } else { 0 };
        let working = match setup.blockwise_update {
            // A block's gradients wait for those of its neighbours that share a chunk of the optimizer with them.
            true => {
                let held = self.largest_block + self.largest_parameter + 2 * OPTIMIZER_CHUNK;
                4 * held.min(self.parameters)
                    + activations.training.max(activations.checkpoints + self.update_bytes())
            }
            false => activations.training.max(self.update_bytes() + total),
        };
        // A small checkpoint is assembled in host memory, as is the state that is sent to a joining worker.
        let copy =
            Some(self.checkpoint_bytes()).filter(|&bytes| setup.is_shared || bytes <= COPIED_STATE_BYTES);
        let saving = u64::from(setup.is_host) * copy.unwrap_or(0);
        self.state(setup) + self.model_bytes(setup) + working.max(saving)
    }

    fn generation(&self, setup: &Setup, activations: &Activations) -> u64 {
        if self.workload.generated_size.is_none() {
            return 0;
        }
        let resident = if setup.unload_to_decode { 0 } else { self.model_bytes(setup) };
        let working =
            (self.model_bytes(setup) + activations.sampling).max(resident + activations.vae_decoding);
        // Class images are generated before there is any state, with frozen weights in place of the trained ones.
        let for_classes = u64::from(self.workload.trainable.is_full()) * self.denoiser.resident_bytes(setup);
        self.state(setup).max(for_classes) + working
    }
}
