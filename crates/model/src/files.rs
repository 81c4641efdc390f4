//! Selects the files that make up a model. Each is named by its standard path in a diffusers folder.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::ModelError;

pub const SCHEDULER: &str = "scheduler/scheduler_config.json";
pub(crate) const VOCABULARY: &str = "tokenizer/vocab.json";
pub(crate) const MERGES: &str = "tokenizer/merges.txt";
/// transformers 5 writes only this, where earlier versions wrote the two above.
pub(crate) const TOKENIZER: &str = "tokenizer/tokenizer.json";
/// The special tokens that come with Qwen's `vocab.json`.
pub(crate) const ADDED_TOKENS: &str = "tokenizer/added_tokens.json";
/// A pipeline's own config. Only a flow-matching model keeps it.
pub const PIPELINE: &str = "model_index.json";
/// A single-file checkpoint. It supplies the weights of each component that has no file of its own.
pub const SINGLE_FILE: &str = "checkpoint";
/// The LoRA, embedding or hypernetwork that training continues from.
pub const START: &str = "start";
/// A frozen LoRA that is in place during training, and not while images are generated.
pub const ASSISTANT: &str = "assistant";

pub const TOKENIZER_FOLDERS: [&str; 3] = ["tokenizer", "tokenizer_2", "t5_tokenizer"];
/// coord reads the first four. transformers needs the others in a folder that coord exports.
const TOKENIZER_FILES: [&str; 7] = [
    "tokenizer.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

const MAX_TEXT_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Component {
    Unet,
    Vae,
    TextEncoder,
    TextEncoder2,
    Transformer,
    /// Anima's network between its text encoder and its transformer.
    TextConditioner,
}

impl Component {
    pub const ALL: [Self; 6] = [
        Self::Unet,
        Self::Vae,
        Self::TextEncoder,
        Self::TextEncoder2,
        Self::Transformer,
        Self::TextConditioner,
    ];

    /// The component's subfolder in a diffusers model.
    pub fn folder(self) -> &'static str {
        self.config().trim_end_matches("/config.json")
    }

    pub fn config(self) -> &'static str {
        match self {
            Self::Unet => "unet/config.json",
            Self::Vae => "vae/config.json",
            Self::TextEncoder => "text_encoder/config.json",
            Self::TextEncoder2 => "text_encoder_2/config.json",
            Self::Transformer => "transformer/config.json",
            Self::TextConditioner => "text_conditioner/config.json",
        }
    }

    pub fn weights(self) -> &'static str {
        match self {
            Self::Unet => "unet/diffusion_pytorch_model.safetensors",
            Self::Vae => "vae/diffusion_pytorch_model.safetensors",
            Self::TextEncoder => "text_encoder/model.safetensors",
            Self::TextEncoder2 => "text_encoder_2/model.safetensors",
            Self::Transformer => "transformer/diffusion_pytorch_model.safetensors",
            Self::TextConditioner => "text_conditioner/diffusion_pytorch_model.safetensors",
        }
    }

    pub fn is_text_encoder(self) -> bool {
        matches!(self, Self::TextEncoder | Self::TextEncoder2 | Self::TextConditioner)
    }

    /// Selects the files that hold this component's weights.
    pub fn weight_files<T>(self, files: &BTreeMap<String, T>) -> Vec<(&String, &T)> {
        let folder = self.config().trim_end_matches("config.json");
        let dedicated: Vec<_> =
            files.iter().filter(|(name, _)| name.starts_with(folder) && !is_config_file(name)).collect();
        if dedicated.is_empty() { files.get_key_value(SINGLE_FILE).into_iter().collect() } else { dedicated }
    }
}

/// Whether `name` is a config or a tokenizer file. Those are small, and are all that planning needs.
pub fn is_config_file(name: &str) -> bool {
    let is_tokenizer =
        |(folder, file)| TOKENIZER_FOLDERS.contains(&folder) && TOKENIZER_FILES.contains(&file);
    [SCHEDULER, PIPELINE].contains(&name)
        || name.split_once('/').is_some_and(is_tokenizer)
        || Component::ALL.iter().any(|component| component.config() == name)
}

/// The local path of each file, by its standard name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ModelFiles(pub BTreeMap<String, PathBuf>);

/// The weight variant to prefer when a model has both.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Variant {
    Full,
    Fp16,
}

/// Pairs of a standard name and the file's actual relative path.
pub(crate) type SelectedFiles = Vec<(String, String)>;

/// Selects one variant of a component's weights in `folder`: a single file, or all of its shards.
pub(crate) fn select_weights(
    listed: &[String],
    folder: &str,
    component: Component,
    prefer: Variant,
) -> Result<SelectedFiles, ModelError> {
    let variants = if prefer == Variant::Fp16 { [".fp16", ""] } else { ["", ".fp16"] };
    for (extension, variant) in [".safetensors", ".bin"]
        .into_iter()
        .flat_map(|extension| variants.map(|variant| (extension, variant)))
    {
        let is_wanted = |file: &&String| {
            let stem =
                file.strip_prefix(folder).and_then(|file| file.strip_suffix(extension)).unwrap_or_default();
            let plain = stem.replace(".fp16", "");
            let base_name = plain.split_once("-0").map_or(&*plain, |(base_name, _)| base_name);
            ["diffusion_pytorch_model", "pytorch_model", "model"].contains(&base_name)
                && (plain != stem) == (variant == ".fp16")
                && !plain.contains(['/', '\\'])
        };
        let mut files: Vec<_> = listed.iter().filter(is_wanted).collect();
        files.sort();
        let standard_name = |shard| {
            if shard == 0 { component.weights().into() } else { format!("{}.{shard}", component.weights()) }
        };
        if !files.is_empty() {
            return Ok(files
                .into_iter()
                .zip(0..)
                .map(|(file, shard)| (standard_name(shard), file.clone()))
                .collect());
        }
    }
    Err(ModelError::Missing(component.weights().into()))
}

/// Lists the files in a folder and in its direct subfolders.
pub(crate) fn list(folder: &Path) -> Vec<String> {
    let names = |folder: &Path| {
        Vec::from_iter(
            std::fs::read_dir(folder)
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.ok()?.file_name().into_string().ok()),
        )
    };
    let children =
        |outer: String| names(&folder.join(&outer)).into_iter().map(move |name| format!("{outer}/{name}"));
    let all = names(folder).into_iter().flat_map(|name| children(name.clone()).chain([name]));
    all.filter(|name| folder.join(name).is_file()).collect()
}

impl ModelFiles {
    pub(crate) fn under(folder: &Path, selected: &SelectedFiles) -> Self {
        Self(
            selected
                .iter()
                .map(|(standard_name, actual)| (standard_name.clone(), folder.join(actual)))
                .collect(),
        )
    }

    pub(crate) fn path(&self, file: &str) -> Result<&Path, ModelError> {
        self.0.get(file).map(PathBuf::as_path).ok_or_else(|| ModelError::Missing(file.to_owned()))
    }

    pub fn text(&self, file: &str) -> Result<String, ModelError> {
        let mut text = String::new();
        File::open(self.path(file)?)
            .and_then(|opened| opened.take(MAX_TEXT_BYTES).read_to_string(&mut text))
            .map_err(|error| ModelError::file(file, error))?;
        Ok(text)
    }

    pub(crate) fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T, ModelError> {
        serde_json::from_str(self.text(file)?.trim_start_matches('\u{feff}'))
            .map_err(|e| ModelError::file(file, e))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selects_all_shards_of_one_variant_and_prefers_safetensors() {
        let selected = |files: &[&str], prefer| {
            let listed: Vec<_> =
                files.iter().map(|file| format!("unet/diffusion_pytorch_model{file}")).collect();
            let selected = select_weights(&listed, "unet/", Component::Unet, prefer).unwrap();
            Vec::from_iter(
                selected.into_iter().map(|(_, file)| file.replace("unet/diffusion_pytorch_model", "")),
            )
        };
        let shards = ["-00001-of-00002.safetensors", "-00002-of-00002.safetensors"];
        let all = [
            &shards[..],
            &[".bin", ".non_ema.safetensors", ".safetensors.index.json", ".fp16-00001-of-00001.safetensors"],
        ]
        .concat();
        assert_eq!(selected(&all, Variant::Full), shards);
        assert_eq!(selected(&all, Variant::Fp16), [".fp16-00001-of-00001.safetensors"]);
        assert_eq!(selected(&[".fp16.bin", ".non_ema.safetensors"], Variant::Full), [".fp16.bin"]);
    }
}
