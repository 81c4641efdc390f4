//! What a job asks of a device.

use coord_model::needs::Workload;
use coord_model::{AdapterSet, Architecture, Network};

use crate::Manifest;
use crate::settings::{FrozenWeights, Optimizer, Settings, Targets};

impl Settings {
    pub fn adapter_set(&self) -> AdapterSet {
        AdapterSet {
            rank: self.lora.rank.get(),
            beyond_attention: self.lora.targets == Targets::Transformer,
            text_encoder: self.train.text_rate().is_some(),
        }
    }
}

impl Manifest {
    /// Needs the model's configs, but of its weights only their sizes, so a job can be planned
    /// before they are uploaded.
    pub fn workload(&self, architecture: Architecture) -> Workload {
        let train = &self.settings.train;
        let weight_bytes = |network: Network| match train.frozen_weights {
            FrozenWeights::Saved => {
                let values: u64 = architecture.layers(network).iter().map(|layer| layer.weights()).sum();
                let file = self.model.files.get(network.weights()).map_or(0, |blob| blob.size);
                if file < 4 * values { 2 } else { 4 }
            }
            FrozenWeights::Fp16 | FrozenWeights::Bf16 => 2,
            FrozenWeights::Int8 => 1,
        };
        let sizes = self.all_pictures().map(|picture| picture.size).chain([self.resolution()]);
        Workload {
            adapters: self.settings.adapter_set(),
            weight_bytes: [Network::Unet, Network::TextEncoder].map(weight_bytes),
            optimizer_bytes: if train.optimizer == Optimizer::Adamw8bit { 2 } else { 8 },
            size: sizes
                .map(|size| (size.width, size.height))
                .max_by_key(|size| size.0 * size.1)
                .unwrap_or_default(),
            prompts: self.prompts().len(),
            draws_samples: !self.settings.samples.prompts.is_empty(),
            tiled_vae: train.tiled_vae,
            architecture,
        }
    }
}
