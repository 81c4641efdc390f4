use std::path::PathBuf;

use coord_download::DownloadError;

#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("the model has no {0}; `base` must be a whole diffusers model with safetensors weights")]
    Missing(String),
    #[error("the model's {file} cannot be used: {problem}")]
    File { file: String, problem: String },
    #[error("{0}; coord trains Stable Diffusion 1.x models, so choose one of those as `base`")]
    Unsupported(String),
    #[error(
        "the model folder {} does not exist; `base` is a diffusers folder, relative to job.toml, or a hub \
         id such as stable-diffusion-v1-5/stable-diffusion-v1-5",
        .0.display()
    )]
    NoFolder(PathBuf),
    #[error("{} is a single file; give a diffusers folder or a hub id as `base`", .0.display())]
    SingleFile(PathBuf),
    #[error(
        "`{id}` is no folder beside job.toml, and the hub has no such model or does not show it to you (HTTP \
         {status}). Check the spelling; for a gated model, accept its terms and set HF_TOKEN"
    )]
    NotOnHub { id: String, status: u16 },
    #[error("`{0}` is no folder and has not been downloaded, and HF_HUB_OFFLINE is set; unset it")]
    Offline(String),
    #[error("the hub's answer about `{0}` makes no sense; check HF_ENDPOINT")]
    HubAnswer(String),
    #[error(transparent)]
    Download(#[from] DownloadError),
}

impl ModelError {
    pub(crate) fn file(file: &str, problem: impl ToString) -> Self {
        Self::File { file: file.to_owned(), problem: problem.to_string() }
    }
}
