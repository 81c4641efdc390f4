//! Stable Diffusion 1.x, 2.x and SDXL: CLIP text encoders, a UNet and a KL autoencoder.

pub mod blocks;
pub mod config;
pub(crate) mod costs;
mod emphasis;
mod folder;
pub mod single_file;
mod tokenizer;
mod weights;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use blocks::BlockKind;
pub use config::{Architecture, Version};
use single_file::{KeyMap, unet_paths};
pub use tokenizer::ClipTokenizer;

use super::Family;
use crate::config::Prediction;
use crate::layer::Layer;
use crate::spec::{Costs, ExportNames, ModelSpec};
use crate::stored::{Index, TensorError};
use crate::tokens::Tokenizer;
use crate::weights::Weights;
use crate::workload::Workload;
use crate::{Component, ModelError, ModelFiles};

pub(super) const FAMILY: Family = Family {
    owns_files: |names| names.iter().any(|name| name == Component::Unet.config()),
    select_files: folder::select_files,
    read_spec: |files| Ok(Arc::new(Architecture::read(files)?)),
    owns_single_file: single_file::is_stable_diffusion,
    infer_configs: single_file::configs,
};

const STABILITY: &str = "https://github.com/Stability-AI/generative-models";

impl ModelSpec for Architecture {
    fn name(&self) -> &'static str {
        self.version.name()
    }

    fn denoiser(&self) -> Component {
        Component::Unet
    }

    fn text_encoders(&self) -> &[Component] {
        self.version.text_encoders()
    }

    fn layers(&self, component: Component) -> Vec<Layer> {
        Self::layers(self, component)
    }

    fn find_weights(&self, component: Component, files: &[&Index]) -> Result<Weights, TensorError> {
        weights::find(files, &self.layers(component), &KeyMap::new(self, component))
    }

    fn tokenizer(&self, files: &ModelFiles) -> Result<Box<dyn Tokenizer>, ModelError> {
        Ok(Box::new(ClipTokenizer::read(files, self.version, &self.texts)?))
    }

    fn native_resolution(&self) -> u32 {
        self.unet.sample_size * self.vae.scale_factor()
    }

    fn size_multiple(&self) -> u32 {
        8
    }

    fn latent_shape(&self, (width, height): (u32, u32)) -> [u32; 3] {
        [self.vae.latent_channels, height / self.vae.scale_factor(), width / self.vae.scale_factor()]
    }

    fn timesteps(&self) -> u32 {
        self.noise.num_train_timesteps
    }

    fn max_clip_skip(&self) -> u32 {
        self.texts[0].num_hidden_layers
    }

    fn uses_clip_skip(&self) -> bool {
        self.version != Version::Sdxl
    }

    fn is_inpainting(&self) -> bool {
        Self::is_inpainting(self)
    }

    fn other_layer_names(&self, component: Component) -> HashMap<String, Vec<String>> {
        let original = (component == Component::Unet).then(|| unet_paths(&self.unet));
        original.into_iter().flatten().map(|(path, original)| (path, vec![original])).collect()
    }

    /// kohya uses the original layer names for SDXL's UNet, and diffusers' names otherwise. Files use both.
    fn lora_modules(&self, component: Component) -> HashMap<String, Vec<String>> {
        let is_xl = self.version == Version::Sdxl;
        let prefix = match component {
            Component::TextEncoder if is_xl => "lora_te1_text_model",
            Component::TextEncoder => "lora_te_text_model",
            Component::TextEncoder2 => "lora_te2_text_model",
            _ => "lora_unet",
        };
        let original = unet_paths(&self.unet);
        let names = |Layer { path, .. }| {
            let (diffusers_path, original_path) = (Some(&path), original.get(&path));
            let paths = if is_xl { [original_path, diffusers_path] } else { [diffusers_path, original_path] };
            let named = |prefix| {
                paths.into_iter().flatten().map(move |path| format!("{prefix}_{}", path.replace('.', "_")))
            };
            (path.clone(), named(prefix).chain(named(component.folder())).collect())
        };
        self.layers(component).into_iter().map(names).collect()
    }

    fn embedding_tensors(&self) -> Vec<(&'static str, u32)> {
        let names: &[_] = if self.version == Version::Sdxl { &["clip_l", "clip_g"] } else { &["emb_params"] };
        names.iter().zip(&self.texts).map(|(&name, text)| (name, text.hidden_size)).collect()
    }

    fn context_widths(&self) -> BTreeSet<u32> {
        let transformers = self
            .unet
            .blocks()
            .into_iter()
            .filter(|block| matches!(block.kind, BlockKind::Transformer { .. }));
        transformers.map(|block| block.outputs).chain([self.unet.cross_attention_dim]).collect()
    }

    fn export_names(&self) -> ExportNames {
        let is_v = self.noise.prediction_type == Prediction::V;
        let (kohya_version, architecture) = match (self.version, is_v) {
            (Version::Sd1, _) => (if is_v { "sd_v1_v" } else { "sd_v1" }, "stable-diffusion-v1"),
            (Version::Sd2, false) => ("sd_v2", "stable-diffusion-v2-512"),
            (Version::Sd2, true) => ("sd_v2_v", "stable-diffusion-v2-768-v"),
            (Version::Sdxl, _) => ("sdxl_base_v1-0", "stable-diffusion-xl-v1-base"),
        };
        let python_flag = |is_set| if is_set { "True" } else { "False" }.to_owned();
        ExportNames {
            kohya_version,
            architecture,
            implementations: [if self.version == Version::Sdxl { STABILITY } else { "diffusers" }, STABILITY],
            more: vec![
                ("ss_v2", python_flag(self.version == Version::Sd2)),
                ("ss_zero_terminal_snr", python_flag(self.noise.rescale_betas_zero_snr)),
                ("modelspec.prediction_type", if is_v { "v" } else { "epsilon" }.into()),
            ],
        }
    }

    fn export_caveat(&self) -> Option<&'static str> {
        (self.version == Version::Sd1 && self.noise.prediction_type == Prediction::V).then_some(
            "this SD 1 model predicts velocity, which other tools may not see in the file. For A1111, copy the base \
             model's .yaml beside the result, under its name; in ComfyUI, add ModelSamplingDiscrete with v_prediction",
        )
    }

    fn costs(&self, workload: &Workload) -> Box<dyn Costs> {
        Box::new(costs::UnetCosts::new(self, workload))
    }
}
