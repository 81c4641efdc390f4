//! Flow-matching transformers: Z-Image, FLUX.2 klein, FLUX.1, Qwen-Image, Krea 2 and Anima. They share their objective,
//! their kinds of text encoder and VAE, and how their files are found, so they are one family here.

mod costs;
pub(crate) mod folder;
pub(crate) mod kind;
pub mod names;
pub mod schedule;
mod shapes;
pub mod text;
pub mod transformer;
pub mod vae;

use std::collections::HashMap;
use std::sync::Arc;

pub use kind::{Kind, Z_IMAGE_TURBO_ASSISTANT};
use names::{Layout, NamedLayer};
use schedule::SchedulerConfig;
use serde::Deserialize;
use text::TextConfig;
use transformer::TransformerConfig;
use vae::FlowVae;

use super::Family;
use crate::adapter::LoraFormat;
use crate::config::read;
use crate::files::{PIPELINE, SCHEDULER};
use crate::layer::Layer;
use crate::spec::{Costs, ExportNames, FlowDefaults, LoraTarget, ModelSpec};
use crate::stored::{Index, TensorError};
use crate::tokens::Tokenizer;
use crate::weights::Weights;
use crate::workload::Workload;
use crate::{Component, ModelError, ModelFiles};

pub(super) const FAMILY: Family = Family {
    owns_files: |names| names.iter().any(|name| name == Component::Transformer.config()),
    select_files: folder::select_files,
    read_spec: |files| Ok(Arc::new(FlowModel::read(files)?)),
    owns_single_file: |index| transformer::recognise(index).is_some(),
    infer_configs: folder::single_file_configs,
};

/// Image pixels along each side of a token: 8 for each latent, in patches of 2.
const TOKEN_PIXELS: u32 = 16;

/// The configs of one flow-matching model.
#[derive(Clone, Debug, PartialEq)]
pub struct FlowModel {
    pub kind: Kind,
    pub transformer: TransformerConfig,
    pub text: TextConfig,
    pub vae: FlowVae,
    pub scheduler: SchedulerConfig,
    pub defaults: FlowDefaults,
}

/// The keys that coord reads in `model_index.json`.
#[derive(Default, Deserialize)]
struct PipelineConfig {
    is_distilled: Option<bool>,
    text_encoder_select_layers: Option<Vec<u32>>,
}

impl PipelineConfig {
    fn read(files: &ModelFiles) -> Result<Self, ModelError> {
        if files.path(PIPELINE).is_ok() { files.json(PIPELINE) } else { Ok(Self::default()) }
    }
}

/// A model's family and defaults. It reads only the configs of the transformer, the scheduler and the pipeline.
pub(crate) fn identify(files: &ModelFiles) -> Result<(Kind, TransformerConfig, FlowDefaults), ModelError> {
    let kind = transformer::kind_in(files)?;
    let transformer = TransformerConfig::read(files, kind)?;
    let has_guidance_input =
        matches!(&transformer, TransformerConfig::Joint(joint) if joint.has_guidance_input);
    // Z-Image's and FLUX.1's pipelines do not record distillation, but Turbo and schnell differ in their configs.
    let is_distilled = match (PipelineConfig::read(files)?.is_distilled, kind) {
        (Some(declared), _) => declared,
        (None, Kind::ZImage) => {
            read(files, SCHEDULER).is_ok_and(|config: SchedulerConfig| config.shift == 3.0)
        }
        (None, _) => kind == Kind::Flux1 && !has_guidance_input,
    };
    Ok((kind, transformer, kind.defaults(is_distilled, has_guidance_input)))
}

impl FlowModel {
    fn read(files: &ModelFiles) -> Result<Self, ModelError> {
        let ((kind, transformer, defaults), pipeline) = (identify(files)?, PipelineConfig::read(files)?);
        let (shape, parts, model) = (transformer.shape(), kind.parts(), kind.name());
        let text = TextConfig::read(files, kind, pipeline.text_encoder_select_layers)?;
        let text = text.filter(|text| match (text, &transformer) {
            (TextConfig::ClipAndT5 { clip, .. }, TransformerConfig::Joint(joint))
                if joint.pooled_width != Some(clip.hidden_size) =>
            {
                false
            }
            (TextConfig::Qwen { model, .. }, TransformerConfig::Krea2(krea))
                if model.hidden_size != krea.text_hidden_dim =>
            {
                false
            }
            _ => text.width() == shape.text_width(),
        });
        let text =
            text.ok_or(ModelError::WrongPart { model, key: "text_encoder", needed: parts.text_encoder })?;
        let vae = FlowVae::read(files, kind)?.ok_or(ModelError::WrongPart {
            model,
            key: "vae",
            needed: parts.vae,
        })?;
        if vae.sizes.latent_channels != shape.latent_channels() {
            return Err(ModelError::Unsupported(format!(
                "its transformer takes {} channels and its VAE gives {}, as with an editing or inpainting model",
                shape.latent_channels(),
                vae.sizes.latent_channels
            )));
        }
        Ok(Self { kind, transformer, text, vae, scheduler: read(files, SCHEDULER)?, defaults })
    }

    pub fn named_layers(&self, component: Component) -> Vec<NamedLayer> {
        match component {
            Component::Transformer => self.transformer.shape().layers(),
            Component::Vae => self.vae.layers(),
            text => self.text.layers(text),
        }
    }

    /// The noise level before each step of generating an image of so many tokens. `shift` replaces the scheduler's.
    pub fn sampling_sigmas(&self, steps: u32, tokens: u32, shift: Option<f64>) -> Vec<f64> {
        let own = || self.scheduler.sampling_shift(self.kind, self.defaults.is_distilled, steps, tokens);
        self.scheduler.sigmas(steps, shift.unwrap_or_else(own))
    }
}

impl ModelSpec for FlowModel {
    fn name(&self) -> &'static str {
        self.kind.name()
    }

    fn denoiser(&self) -> Component {
        Component::Transformer
    }

    fn text_encoders(&self) -> &[Component] {
        self.text.components()
    }

    fn largest_text_encoder(&self) -> Component {
        if self.kind == Kind::Flux1 { Component::TextEncoder2 } else { Component::TextEncoder }
    }

    fn layers(&self, component: Component) -> Vec<Layer> {
        self.named_layers(component).into_iter().map(|named| named.layer).collect()
    }

    fn find_weights(&self, component: Component, files: &[&Index]) -> Result<Weights, TensorError> {
        names::find(files, &self.named_layers(component))
    }

    fn tokenizer(&self, files: &ModelFiles) -> Result<Box<dyn Tokenizer>, ModelError> {
        text::read_tokenizer(files, self.kind, &self.text)
    }

    fn native_resolution(&self) -> u32 {
        1024
    }

    fn size_multiple(&self) -> u32 {
        TOKEN_PIXELS
    }

    fn latent_shape(&self, (width, height): (u32, u32)) -> [u32; 3] {
        let scale = self.vae.sizes.scale_factor();
        [self.vae.sizes.latent_channels, height / scale, width / scale]
    }

    fn timesteps(&self) -> u32 {
        1000
    }

    fn flow_matching(&self) -> Option<FlowDefaults> {
        Some(self.defaults)
    }

    fn other_layer_names(&self, component: Component) -> HashMap<String, Vec<String>> {
        let names = |named: NamedLayer| {
            let stored = [Layout::Native, Layout::Diffusers].map(|layout| named.stored(layout)).concat();
            (named.layer.path, stored.iter().map(|rows| rows.module().to_owned()).collect())
        };
        self.named_layers(component).into_iter().map(names).collect()
    }

    /// diffusers has a converter for PEFT's suffixes after native names in every family but FLUX.1.
    fn lora_format(&self) -> LoraFormat {
        if self.kind == Kind::Flux1 { LoraFormat::Kohya } else { LoraFormat::Peft }
    }

    /// ComfyUI reads the native names. For Z-Image it also reads diffusers', which keep the query, key and value apart.
    fn lora_modules(&self, component: Component) -> HashMap<String, Vec<String>> {
        let layout = if self.kind == Kind::ZImage { Layout::Diffusers } else { Layout::Native };
        let name = |named: NamedLayer| {
            let module = named.stored(layout)[0].module();
            let name = match self.lora_format() {
                LoraFormat::Kohya => format!("lora_unet_{}", module.replace('.', "_")),
                LoraFormat::Peft => format!("diffusion_model.{module}"),
            };
            (named.layer.path, vec![name])
        };
        self.named_layers(component).into_iter().map(name).collect()
    }

    fn lora_targets(&self, component: Component) -> HashMap<String, Vec<LoraTarget>> {
        let mut targets = HashMap::<_, Vec<_>>::new();
        for named in self.named_layers(component).iter().filter(|_| component == Component::Transformer) {
            for layout in [Layout::Native, Layout::Diffusers] {
                let mut first_row = 0;
                for rows in named.stored(layout) {
                    let target = LoraTarget {
                        layer: named.layer.path.clone(),
                        first_row,
                        module_rows: rows.first..rows.first + rows.count,
                        module_outputs: rows.total,
                    };
                    first_row += rows.count;
                    for prefix in ["lora_unet", "lora_transformer", component.folder()] {
                        let known = targets
                            .entry(format!("{prefix}_{}", rows.module().replace('.', "_")))
                            .or_default();
                        if !known.contains(&target) {
                            known.push(target.clone());
                        }
                    }
                }
            }
        }
        targets
    }

    fn export_names(&self) -> ExportNames {
        let [kohya_version, architecture, implementation] =
            self.kind.export_names(self.defaults.is_distilled);
        ExportNames { kohya_version, architecture, implementations: [implementation; 2], more: Vec::new() }
    }

    fn text_recipe(&self) -> Option<String> {
        let states = if let TextConfig::Qwen { states, .. } = &self.text { &states[..] } else { &[] };
        Some(format!("{} {states:?}", self.kind.class()))
    }

    fn costs(&self, workload: &Workload) -> Box<dyn Costs> {
        Box::new(costs::FlowCosts::new(self, workload))
    }
}
