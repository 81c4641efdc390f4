use std::path::PathBuf;

use coord_download::DownloadError;

use crate::stored::{TensorError, WeightFileError};

/// Why a model cannot be found, downloaded or opened. The messages use the keys of job.toml.
#[derive(Debug, thiserror::Error)]
pub enum ModelError {
    #[error("the model has no {0}; `base` must be a whole model, as a diffusers folder or in one file")]
    Missing(String),
    #[error("`{place}` has no diffusers model, only single files; name one of them, as in {place}/{}{}", files[0], others(&files[1..]))]
    OnlySingleFiles { place: String, files: Vec<String> },
    #[error("the model's {file} cannot be used: {problem}")]
    File { file: String, problem: String },
    #[error(
        "the model cannot be trained: {0}. \
         Choose SD 1.x, SD 2.x, SDXL, Z-Image, FLUX.2 klein, FLUX.1, Qwen-Image, Krea 2 or Anima as `base`"
    )]
    Unsupported(String),
    #[error(
        "`base` is {0}, not a whole model. Name the model that it was made for; to continue training it, \
         name it as `start`"
    )]
    AdapterAsBase(&'static str),
    #[error("the model's file has no VAE; name one with vae = \"...\" under [model]")]
    NoVae,
    #[error(
        "this {model} model has no `{key}`; under [model], set {key} to {needed}, or to a whole diffusers pipeline"
    )]
    MissingPart { model: &'static str, key: &'static str, needed: &'static str },
    #[error("{name}, which the job names as `{key}`, {problem}; {model} needs {needed}")]
    NotThePart {
        name: String,
        key: &'static str,
        problem: &'static str,
        model: &'static str,
        needed: &'static str,
    },
    #[error("the `{key}` does not fit this {model} model, which needs {needed}")]
    WrongPart { model: &'static str, key: &'static str, needed: &'static str },
    #[error(
        "the model has no tokenizer, and that of {repository} cannot be fetched; download its tokenizer.json, and name \
         it as `tokenizer` under [model]. The error was: {cause}"
    )]
    NoTokenizer { repository: &'static str, cause: Box<ModelError> },
    #[error("`{key}` under [model] means nothing for {model}; remove it")]
    UnusedKey { model: &'static str, key: &'static str },
    #[error("`assistant` does not fit this model: {0}")]
    Assistant(StartError),
    #[error("`start` does not fit this job: {0}")]
    Start(#[from] StartError),
    #[error(
        "the model {} does not exist; name a diffusers folder or a .safetensors, .gguf or .ckpt file, relative to \
         job.toml, or a hub id such as stable-diffusion-v1-5/stable-diffusion-v1-5",
        .0.display()
    )]
    NoSuchPath(PathBuf),
    #[error(
        "`{id}` is not a folder beside job.toml, and the hub has no such model or does not show it to you (HTTP \
         {status}). Check the spelling and `revision`; for a gated model, accept its terms and set HF_TOKEN"
    )]
    NotOnHub { id: String, status: u16 },
    #[error(
        "`{id}` is gated (HTTP {status}); accept its terms at https://huggingface.co/{id}, and set HF_TOKEN to a token \
         from https://huggingface.co/settings/tokens"
    )]
    Gated { id: String, status: u16 },
    #[error("`{0}` is not on this machine, and HF_HUB_OFFLINE is set; unset it to download the model")]
    Offline(String),
    #[error("the hub's response for `{0}` is not a list of a model's files; check HF_ENDPOINT")]
    HubAnswer(String),
    #[error(
        "{0} would have to be downloaded whole to be checked; choose a model in safetensors or GGUF, or use `coord submit`"
    )]
    NoHeader(String),
    #[error("the job names a path on the hub that is not of the form OWNER/MODEL/resolve/COMMIT/FILE")]
    BadHubPath,
    #[error(transparent)]
    Download(#[from] DownloadError),
}

fn others(files: &[String]) -> String {
    if files.is_empty() { String::new() } else { format!(". The others are {}", files.join(", ")) }
}

impl ModelError {
    pub(crate) fn file(file: &str, problem: impl ToString) -> Self {
        Self::File { file: file.to_owned(), problem: problem.to_string() }
    }
}

/// Why the file that a job names as `start` cannot initialize its parameters.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{}: {}", .0.display(), .1)]
    Unreadable(PathBuf, WeightFileError),
    #[error("to continue training a full model, name it as `base`")]
    FullModel,
    #[error("it has no tensors")]
    Empty,
    #[error(
        "it has {found} tensors but the job expects {expected}; its method, model family or layout differs"
    )]
    TensorCount { found: usize, expected: usize },
    #[error(transparent)]
    Tensor(#[from] TensorError),
    #[error("it is not a LoRA, LoKr or LoHa for this {model} model: {cause}")]
    OtherFamily { model: &'static str, cause: TensorError },
    #[error("it has {module}, which the job does not train; set {}", if *.is_text_encoder {
        "`text_encoder_learning_rate` under [train], and check `include` and `exclude`"
    } else {
        "`targets`, `conv_rank`, `include` or `exclude` to the values that it was trained with"
    })]
    Untrained { module: String, is_text_encoder: bool },
    #[error("it is a {saved}, and the job trains a {wanted}; remove `kind`, so that it comes from the file")]
    Kind { saved: &'static str, wanted: &'static str },
    #[error("{0}; set the keys under [lora] to the values that it was trained with")]
    Settings(TensorError),
    #[error("no `factor` gives the shapes of all its layers; continue it with the trainer that made it")]
    Factor,
    #[error(
        "its {0} is not exactly one of the model's layers, and only a plain LoRA can be split or joined; \
         continue it with the trainer that made it"
    )]
    OtherLayout(String),
    #[error(
        "its DoRA has a magnitude for each input, and coord trains one for each output; continue it with the trainer that made it"
    )]
    DoraByInput,
    #[error("its {0} is not a plain LoRA")]
    NotPlain(String),
    #[error("it lacks the `down` or `up` factor for {0}")]
    Incomplete(String),
    #[error("it has rank {rank} in {name}; `{key}` under [lora] must be at least that, and at most 1024")]
    Rank { name: String, key: &'static str, rank: u32 },
}
