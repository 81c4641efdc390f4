use std::io;

/// Why a weight file cannot be indexed. The caller's message names the file.
#[derive(Debug, thiserror::Error)]
pub enum WeightFileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is cut short or is not a weight file; download it again")]
    Malformed,
    #[error("it is a bare pickle, as PyTorch wrote before 2020; convert it to safetensors")]
    LegacyPickle,
    #[error("it is a Git LFS pointer, not the weights; run `git lfs pull` in the model's folder")]
    LfsPointer,
    #[error("it is a GGUF file, whose weights are quantised; use the original")]
    Gguf,
    #[error("it is a web page, not the weights; download the file again, logged in")]
    WebPage,
    #[error("it has been compressed again since PyTorch saved it; convert it to safetensors")]
    Recompressed,
    #[error("it is a zip that PyTorch did not write; unpack it, and name the model in it")]
    OtherZip,
    #[error("its pickle is damaged; download it again")]
    DamagedPickle,
    #[error("it is a pickle that calls code ({0}), which coord never runs; use a safetensors file")]
    ForbiddenGlobal(String),
}

/// Why a stored tensor cannot serve as a parameter.
#[derive(Debug, thiserror::Error)]
pub enum TensorError {
    #[error("it has no tensor {0}")]
    Missing(String),
    #[error("it has a tensor {}", .0.escape_debug())]
    Unexpected(String),
    #[error("{name} has the shape {found:?}, where {expected:?} is needed")]
    Shape { name: String, found: Vec<u32>, expected: Vec<u32> },
    #[error(
        "{name} is stored as {dtype}; use fp32, fp16 or bf16 weights, with frozen_weights = \"int8\" if memory is short"
    )]
    Dtype { name: String, dtype: UnsupportedDtype },
}

/// A dtype that no weight may have. A file can still hold such tensors, as counters or a LoRA's alpha.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnsupportedDtype {
    #[error("I64")]
    I64,
    #[error("F64")]
    F64,
    #[error("{0}")]
    Other(String),
}
