//! What is known of each family beyond its configs: where its parts are published, and what people train it with.

use crate::spec::{FlowDefaults, Shift};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    ZImage,
    Klein,
    Flux1,
    QwenImage,
    Krea2,
    Anima,
}

/// The parts that a single transformer file lacks, under the names that ComfyUI's users know them by.
pub struct Parts {
    pub text_encoder: &'static str,
    pub vae: &'static str,
}

/// A repository on the hub that needs no login, and has the `tokenizer.json` of every T5.
pub(crate) const T5_TOKENIZER_REPOSITORY: &str = "google-t5/t5-small";

/// ostris's LoRA that undoes Z-Image Turbo's distillation while another is trained.
pub const Z_IMAGE_TURBO_ASSISTANT: &str =
    "ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors";

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::ZImage, Self::Klein, Self::Flux1, Self::QwenImage, Self::Krea2, Self::Anima];

    pub fn name(self) -> &'static str {
        match self {
            Self::ZImage => "Z-Image",
            Self::Klein => "FLUX.2 klein",
            Self::Flux1 => "FLUX.1",
            Self::QwenImage => "Qwen-Image",
            Self::Krea2 => "Krea 2",
            Self::Anima => "Anima",
        }
    }

    /// The transformer's class in diffusers.
    pub(crate) fn class(self) -> &'static str {
        match self {
            Self::ZImage => "ZImageTransformer2DModel",
            Self::Klein => "Flux2Transformer2DModel",
            Self::Flux1 => "FluxTransformer2DModel",
            Self::QwenImage => "QwenImageTransformer2DModel",
            Self::Krea2 => "Krea2Transformer2DModel",
            Self::Anima => "CosmosTransformer3DModel",
        }
    }

    pub fn parts(self) -> Parts {
        const FLUX1_VAE: &str = "FLUX.1's VAE (ae.safetensors)";
        const QWEN_VAE: &str = "Qwen-Image's VAE (qwen_image_vae.safetensors)";
        let (text_encoder, vae) = match self {
            Self::ZImage => ("Qwen3-4B (qwen_3_4b.safetensors, in Comfy-Org/z_image on the hub)", FLUX1_VAE),
            Self::Klein => (
                "Qwen3-4B for klein 4B, or Qwen3-8B for klein 9B (Qwen/Qwen3-4B or Qwen/Qwen3-8B on the hub)",
                "FLUX.2's VAE (flux2-vae.safetensors)",
            ),
            Self::Flux1 => (
                "a list of CLIP-L and T5-XXL (clip_l.safetensors and t5xxl_fp16.safetensors, in \
                 comfyanonymous/flux_text_encoders on the hub)",
                FLUX1_VAE,
            ),
            Self::QwenImage => (
                "Qwen2.5-VL-7B (qwen_2.5_vl_7b.safetensors, in Comfy-Org/Qwen-Image_ComfyUI on the hub)",
                QWEN_VAE,
            ),
            Self::Krea2 => ("Qwen3-VL-4B (Qwen/Qwen3-VL-4B-Instruct on the hub)", QWEN_VAE),
            Self::Anima => (
                "Qwen3-0.6B-Base (qwen_3_06b_base.safetensors, in circlestone-labs/Anima on the hub)",
                QWEN_VAE,
            ),
        };
        Parts { text_encoder, vae }
    }

    /// A repository on the hub that needs no login, and has the `tokenizer.json` of the family's Qwen.
    pub(crate) fn qwen_tokenizer_repository(self) -> Option<&'static str> {
        match self {
            Self::ZImage | Self::Klein | Self::Krea2 | Self::Anima => Some("Qwen/Qwen3-4B"),
            Self::QwenImage => Some("Qwen/Qwen2.5-VL-7B-Instruct"),
            Self::Flux1 => None,
        }
    }

    /// The folder of the T5 tokenizer, for a family that has one.
    pub(crate) fn t5_tokenizer_folder(self) -> Option<&'static str> {
        match self {
            Self::Flux1 => Some("tokenizer_2"),
            Self::Anima => Some("t5_tokenizer"),
            _ => None,
        }
    }

    /// Whether a file of this name is a checkpoint that was distilled to few steps. Its tensors do not tell.
    pub(crate) fn is_distilled_name(self, file_name: &str) -> bool {
        let name = file_name.to_lowercase().replace(['-', '_', ' '], "");
        match self {
            Self::Klein => name.contains("klein") && !name.contains("base"),
            _ => name.contains("turbo") && !name.contains("deturbo"),
        }
    }

    /// The shifts are those of the examples of kohya's trainers, and the sampling settings those of the models' authors.
    pub(super) fn defaults(self, is_distilled: bool, has_guidance_input: bool) -> FlowDefaults {
        let (shift, sampling, distilled_steps) = match self {
            Self::ZImage => (Shift::Fixed(2.0), (30, 4.0), 8),
            Self::Klein => (Shift::ByResolution, (30, 4.0), 4),
            Self::Flux1 => (Shift::ByResolution, (28, 3.5), 4),
            Self::QwenImage => (Shift::ByResolution, (30, 4.0), 8),
            Self::Krea2 => (Shift::Fixed(2.5), (28, 5.5), 8),
            Self::Anima => (Shift::Fixed(1.0), (30, 4.0), 8),
        };
        let (sample_steps, guidance) = if is_distilled { (distilled_steps, 1.0) } else { sampling };
        let rank = if self == Self::Krea2 { 32 } else { 16 };
        FlowDefaults { shift, sample_steps, guidance, rank, is_distilled, has_guidance_input }
    }

    /// `ss_base_model_version`, `modelspec.architecture` and `modelspec.implementation`.
    pub(super) fn export_names(self, is_distilled: bool) -> [&'static str; 3] {
        const FLUX1: &str = "https://github.com/black-forest-labs/flux";
        match self {
            Self::ZImage => ["z_image", "Z-Image", "https://github.com/Tongyi-MAI/Z-Image"],
            Self::Klein => ["flux2_klein", "Flux.2-klein", "https://github.com/black-forest-labs/flux2"],
            Self::Flux1 => ["flux1", if is_distilled { "flux-1-schnell" } else { "flux-1-dev" }, FLUX1],
            Self::QwenImage => ["qwen_image", "Qwen-Image", "https://github.com/QwenLM/Qwen-Image"],
            Self::Krea2 => ["krea2", "Krea-2", "diffusers"],
            Self::Anima => ["anima", "Anima", "diffusers"],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_name_tells_a_distilled_checkpoint() {
        let cases = [
            (Kind::ZImage, "z_image_turbo_bf16.safetensors", true),
            (Kind::ZImage, "z_image_de_turbo_v1_bf16.safetensors", false),
            (Kind::ZImage, "z_image_bf16.safetensors", false),
            (Kind::Klein, "flux-2-klein-4b.safetensors", true),
            (Kind::Klein, "flux-2-klein-base-9b.safetensors", false),
            (Kind::Klein, "portraits.safetensors", false),
        ];
        for (kind, name, expected) in cases {
            assert_eq!(kind.is_distilled_name(name), expected, "{name}");
        }
    }
}
