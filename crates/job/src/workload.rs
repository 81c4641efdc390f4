//! What a job asks of a device.

use coord_model::files::{ASSISTANT, START};
use coord_model::layer::total_weights;
use coord_model::parameters::{RateSource, TextRates};
use coord_model::resources::{OptimizerSize, Workload};
use coord_model::trainable::{self, TrainableSpec};
use coord_model::{Component, ModelSpec, TokenizeOptions, WeightBits, adapter};

use crate::Manifest;
use crate::manifest::max_cached_prompts;
use crate::settings::{Method, Optimizer, Settings, Size, SyncMode, Targets, TrainedWeights};

impl Settings {
    pub fn trainable(&self) -> TrainableSpec {
        let Self { lora, hypernetwork, train, .. } = self;
        let second = if train.text_encoder_2_learning_rate.is_some() {
            RateSource::SecondText
        } else {
            RateSource::Text
        };
        let text = TextRates([
            train.text_rate().map(|_| RateSource::Text),
            train.second_text_rate().map(|_| second),
        ]);
        match self.method {
            Method::Lora => TrainableSpec::Lora(adapter::Lora {
                structure: lora.structure(),
                adapts_projections: lora.targets != Targets::Attention,
                adapts_all: lora.targets == Targets::All,
                include: lora.include.clone(),
                exclude: lora.exclude.clone(),
                defaults: lora.defaults(),
                overrides: lora.layers.iter().map(|own| (own.patterns.clone(), own.settings())).collect(),
                text,
                limits_norm: lora.max_norm().is_some(),
            }),
            Method::Full => TrainableSpec::Full { text },
            Method::Embedding => TrainableSpec::Embedding { vectors: self.embedding.vectors.get() },
            Method::Hypernetwork => TrainableSpec::Hypernetwork(trainable::Hypernetwork {
                layers: hypernetwork.layers.multiples().into(),
                activation: hypernetwork.activation,
                layer_norm: hypernetwork.layer_norm,
            }),
        }
    }
}

impl Manifest {
    pub fn trainable(&self) -> TrainableSpec {
        if self.only_samples && !self.model.files.contains_key(START) {
            TrainableSpec::Nothing
        } else {
            self.settings.trainable()
        }
    }

    /// A trained embedding's word in captions and prompts.
    pub fn token(&self) -> &str {
        self.settings.embedding.token.as_ref().unwrap_or(&self.name).as_str()
    }

    /// How prompts are tokenized while `trainable` is in place.
    pub fn tokenize_options(&self, trainable: &TrainableSpec) -> TokenizeOptions<'_> {
        let placeholder = if let TrainableSpec::Embedding { vectors } = *trainable {
            Some((self.token(), vectors))
        } else {
            None
        };
        let train = &self.settings.train;
        TokenizeOptions {
            chunks: train.max_tokens.chunks() as usize,
            placeholder,
            is_weighted: train.weighted_captions,
        }
    }

    /// The prompts whose text embeddings are cached while `trainable` is in place, in a fixed order. `None` if the
    /// text encoders must run in every step, because they train or because there are too many prompts.
    pub fn cached_prompts(&self, spec: &dyn ModelSpec, trainable: &TrainableSpec) -> Option<Vec<String>> {
        let prompts = match trainable {
            // The base model only generates images, so it needs no captions.
            TrainableSpec::Nothing => {
                self.generations().flat_map(|one| [one.prompt, one.negative_prompt]).collect()
            }
            _ => self.prompts(spec)?,
        };
        (prompts.len() <= max_cached_prompts(spec) && !trainable.changes_text())
            .then(|| prompts.into_iter().collect())
    }

    /// Needs the model's configs but not its weights, so a job can be planned before they are uploaded.
    pub fn workload(&self, spec: &dyn ModelSpec) -> Workload {
        let train = &self.settings.train;
        let bits = |position: usize, component: Component| match self.model.weight_bytes {
            Some(known) => f64::from(8 * known[position].get()),
            None => {
                let values = total_weights(&spec.layers(component));
                let files = component.weight_files(&self.model.files).into_iter().map(|(_, blob)| blob.size);
                if files.fold(0, u64::saturating_add) < 4 * values { 16.0 } else { 32.0 }
            }
        };
        let weight_bits = self.model.weight_bits.unwrap_or_else(|| {
            let (blocks, text_encoder) = (bits(0, spec.denoiser()), bits(1, spec.largest_text_encoder()));
            WeightBits { blocks, outer_layers: blocks, text_encoder }
        });
        let largest = |sizes: Vec<Size>| {
            sizes.into_iter().map(|size| (size.width, size.height)).max_by_key(|size| size.0 * size.1)
        };
        let generated_size = largest(self.generations().map(|generation| generation.size).collect());
        Workload {
            trainable: self.trainable(),
            trains: !self.only_samples,
            weight_bits,
            frozen_weights: train.frozen_weights,
            parameter_bytes: if train.trained_weights == TrainedWeights::Bf16 { 2 } else { 4 },
            // `local` keeps its own copies of the weights.
            method_allows_blockwise: self.trainable().is_full()
                && self.settings.cluster.sync != SyncMode::Local,
            has_ema: train.ema_decay().is_some(),
            exports_average: train.exports_average(),
            clips_gradient: train.max_grad_norm.get() > 0.0,
            optimizer: match train.optimizer {
                Optimizer::Adamw | Optimizer::Adamwschedulefree => OptimizerSize::BytesPerParameter(8),
                Optimizer::Adamw8bit => OptimizerSize::BytesPerParameter(2),
                Optimizer::Lion => OptimizerSize::BytesPerParameter(4),
                Optimizer::Prodigy | Optimizer::Dadaptadam => OptimizerSize::EstimatesRate,
                Optimizer::Came => OptimizerSize::FactoredWithMomentum,
                Optimizer::Adafactor => OptimizerSize::Factored,
            },
            size: largest(self.all_images().map(|image| image.size).collect())
                .or(generated_size)
                .unwrap_or((64, 64)),
            prompts: self.prompts(spec).map(|prompts| prompts.len()),
            prompt_tokens: self.prompt_tokens.unwrap_or(u32::MAX).min(4096),
            assistant_values: self.model.files.get(ASSISTANT).map_or(0, |blob| blob.size.min(1 << 40) / 2),
            chunks: train.max_tokens.chunks(),
            generated_size,
            sync_bytes_per_parameter: match self.settings.cluster.sync {
                SyncMode::Exact => [0, 4],
                SyncMode::Compressed => [0, 10],
                SyncMode::Local => [12, 20],
            },
            tiled_vae: train.tiled_vae,
        }
    }
}
