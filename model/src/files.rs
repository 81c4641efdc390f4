//! Which files of a diffusers folder make up a model.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::ModelError;

pub(crate) const SCHEDULER: &str = "scheduler/scheduler_config.json";
pub(crate) const VOCABULARY: &str = "tokenizer/vocab.json";
pub(crate) const MERGES: &str = "tokenizer/merges.txt";
/// transformers 5 writes only this, where earlier versions wrote the two above.
pub(crate) const TOKENIZER: &str = "tokenizer/tokenizer.json";

const MAX_TEXT_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Unet,
    Vae,
    TextEncoder,
}

impl Network {
    pub const ALL: [Self; 3] = [Self::Unet, Self::Vae, Self::TextEncoder];

    pub fn config(self) -> &'static str {
        match self {
            Self::Unet => "unet/config.json",
            Self::Vae => "vae/config.json",
            Self::TextEncoder => "text_encoder/config.json",
        }
    }

    pub fn weights(self) -> &'static str {
        match self {
            Self::Unet => "unet/diffusion_pytorch_model.safetensors",
            Self::Vae => "vae/diffusion_pytorch_model.safetensors",
            Self::TextEncoder => "text_encoder/model.safetensors",
        }
    }
}

/// Where each file is on this machine, by its usual path in a diffusers folder.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles(pub BTreeMap<String, PathBuf>);

/// Which weights to take when a model has both.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Prefer {
    Full,
    Fp16,
}

/// Pairs each usual path with the file that stands for it. The configs come first.
pub(crate) fn select(
    has: impl Fn(&str) -> bool,
    prefer: Prefer,
) -> Result<Vec<(&'static str, String)>, ModelError> {
    let tokenizer: &[_] =
        if has(TOKENIZER) && !has(VOCABULARY) { &[TOKENIZER] } else { &[VOCABULARY, MERGES] };
    let texts =
        Network::ALL.map(Network::config).into_iter().chain([SCHEDULER]).chain(tokenizer.iter().copied());
    let weights = Network::ALL.map(Network::weights).map(|usual| {
        let fp16 = usual.replace(".safetensors", ".fp16.safetensors");
        (usual, if has(&fp16) && (prefer == Prefer::Fp16 || !has(usual)) { fp16 } else { usual.to_owned() })
    });
    let chosen: Vec<_> = texts.map(|usual| (usual, usual.to_owned())).chain(weights).collect();
    match chosen.iter().find(|(_, actual)| !has(actual)) {
        Some((missing, _)) => Err(ModelError::Missing((*missing).to_owned())),
        None => Ok(chosen),
    }
}

impl ModelFiles {
    pub fn in_folder(folder: &Path) -> Result<Self, ModelError> {
        let chosen = select(|file| folder.join(file).is_file(), Prefer::Full)?;
        Ok(Self::under(folder, &chosen))
    }

    pub(crate) fn under(folder: &Path, chosen: &[(&str, String)]) -> Self {
        Self(chosen.iter().map(|(usual, actual)| ((*usual).to_owned(), folder.join(actual))).collect())
    }

    pub(crate) fn path(&self, file: &str) -> Result<&Path, ModelError> {
        self.0.get(file).map(PathBuf::as_path).ok_or_else(|| ModelError::Missing(file.to_owned()))
    }

    pub(crate) fn text(&self, file: &str) -> Result<String, ModelError> {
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
