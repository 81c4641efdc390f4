//! Estimates a job's peak memory and arithmetic from its model's shapes, before any weights are loaded.

use std::sync::Arc;

use crate::layer::{largest_weight, total_weights};
use crate::parameters::Parameter;
use crate::spec::{Costs, ModelSpec};
pub use crate::workload::*;

/// Covers kernel code and scratch space, allocator overhead, and the trainer's heap.
const ALLOWANCE_BYTES: u64 = 200 << 20;

/// An estimator is built once for a workload, and then queried for many setups.
#[derive(Debug)]
pub struct ResourceEstimator {
    pub spec: Arc<dyn ModelSpec>,
    pub workload: Workload,
    costs: Box<dyn Costs>,
    denoiser: WeightCount,
    text_encoders: WeightCount,
    parameters: u64,
    optimizer_bytes: u64,
    /// The most elements that the optimizer updates at once.
    largest_update: u64,
}

#[derive(Debug)]
struct WeightCount {
    total: u64,
    largest_tensor: u64,
}

impl WeightCount {
    /// A tensor briefly exists in two more fp32 copies while it is converted.
    fn conversion_bytes(&self) -> u64 {
        8 * self.largest_tensor
    }
}

impl ResourceEstimator {
    pub fn new(spec: Arc<dyn ModelSpec>, workload: Workload) -> Self {
        let [mut denoiser, text_encoders] = [&[spec.denoiser()], spec.text_encoders()].map(|components| {
            let layers: Vec<_> = components.iter().flat_map(|&component| spec.layers(component)).collect();
            WeightCount { total: total_weights(&layers), largest_tensor: largest_weight(&layers) }
        });
        let list = workload.trainable.parameters(&*spec);
        let parameters = list.iter().map(Parameter::count).sum();
        let chunk = OPTIMIZER_CHUNK.min(parameters);
        let (optimizer_bytes, largest_update) = match workload.optimizer {
            OptimizerSize::BytesPerParameter(bytes) => (bytes * parameters, chunk),
            OptimizerSize::Factored => {
                let means = |parameter: &Parameter| match parameter.shape[..] {
                    [.., rows, columns] => {
                        parameter.count() / u64::from(rows) + parameter.count() / u64::from(columns)
                    }
                    _ => parameter.count(),
                };
                (
                    4 * list.iter().map(means).sum::<u64>(),
                    list.iter().map(Parameter::count).fold(chunk, u64::max),
                )
            }
        };
        let costs = spec.costs(&workload);
        denoiser.largest_tensor = costs.largest_late_weight().unwrap_or(denoiser.largest_tensor);
        Self { spec, workload, costs, denoiser, text_encoders, parameters, optimizer_bytes, largest_update }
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

    pub fn arithmetic(&self, setup: &Setup) -> Arithmetic {
        self.costs.arithmetic(setup)
    }

    /// The most memory that the job's tensors and files take at once, in any of its phases.
    pub fn peak_bytes(&self, setup: &Setup) -> u64 {
        let phases = [
            self.costs.vae_encoding(setup),
            self.loading(setup),
            self.training(setup),
            self.generation(setup),
        ];
        let peak = phases.into_iter().max().unwrap_or(0);
        // A GPU's allocator does not split its blocks, so memory fragments. The same slack holds a convolution's
        // workspace: if that does not fit, libtorch tries an algorithm with a smaller one.
        let slack = if setup.is_host { peak / 50 } else { (peak / 10).max(GPU_WORKSPACE_BYTES) };
        peak + slack + ALLOWANCE_BYTES
    }

    /// The frozen weights, any cached text embeddings, and any 16-bit copy of the parameters.
    fn model_bytes(&self, setup: &Setup) -> u64 {
        let [denoiser_bytes, text_bytes] = self.workload.frozen_bytes(setup);
        let embeddings = self.workload.prompts.unwrap_or(0) as u64 * self.costs.text_embedding_values();
        let kept = if self.spec.flow_matching().is_some() { KEPT_TEXT_BYTES } else { u64::MAX };
        let text = match self.workload.runs_text_encoders() {
            true => self.text_encoders.total * text_bytes,
            false => u64::from(setup.is_host) * (embeddings * setup.compute_bytes).min(kept),
        };
        let copied = has_working_copy(&self.workload.trainable, self.parameters, setup);
        // Fusing three layers makes their `up` factors one block-diagonal matrix, of three times their size.
        let assistant = 2 * self.workload.assistant_values * setup.compute_bytes;
        self.denoiser.total * denoiser_bytes + text + assistant + u64::from(copied) * 6 * self.parameters
    }

    /// The parameters, their gradients, the optimizer's state and, on the host, the buffers for gradient exchange.
    fn state(&self, setup: &Setup) -> u64 {
        let optimizer = if setup.host_optimizer && !setup.is_host { 0 } else { self.optimizer_bytes };
        let exchange =
            u64::from(setup.is_host) * self.workload.sync_bytes_per_parameter[usize::from(setup.is_shared)];
        optimizer + self.parameters * (8 + exchange)
    }

    fn loading(&self, setup: &Setup) -> u64 {
        let text = &self.text_encoders;
        let text_only = match self.workload.runs_text_encoders() {
            true => self.state(setup) + text.total * self.workload.frozen_bytes(setup)[1],
            // Prompts are encoded for the cache before any state exists, with the weights as they were saved.
            false => text.total * self.workload.weight_bytes[1],
        };
        let loaded = self.state(setup) + self.model_bytes(setup);
        self.costs
            .text_encoding()
            .unwrap_or(text_only + text.conversion_bytes())
            .max(loaded + self.denoiser.conversion_bytes())
    }

    fn training(&self, setup: &Setup) -> u64 {
        if !self.workload.trains {
            return 0;
        }
        // With NCCL or RCCL, the all-reduce buffer reuses the activations' GPU memory. A larger buffer than this is not
        // planned for: it goes through the host unless there happens to be room.
        let total =
            if setup.is_shared && !setup.is_host { self.gradient_bytes().min(COPIED_STATE_BYTES) } else { 0 };
        let updating = 5 * 4 * self.largest_update + total;
        // A small checkpoint is assembled in host memory, as is the state that is sent to a joining worker.
        let copy = Some(4 * self.parameters + self.optimizer_bytes)
            .filter(|&bytes| setup.is_shared || bytes <= COPIED_STATE_BYTES);
        let saving = u64::from(setup.is_host) * copy.unwrap_or(0);
        self.state(setup)
            + self.model_bytes(setup)
            + self.costs.training_pass(setup).max(updating).max(saving)
    }

    fn generation(&self, setup: &Setup) -> u64 {
        if self.workload.generated_size.is_none() {
            return 0;
        }
        let sampling = self.model_bytes(setup) + self.costs.sampling_pass(setup);
        let resident = if setup.unload_to_decode { 0 } else { self.model_bytes(setup) };
        self.state(setup) + sampling.max(resident + self.costs.vae_decoding(setup))
    }
}
