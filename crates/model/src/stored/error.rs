use std::io;

const READABLE: &str = "use a file in bf16, fp16, fp32, fp8 or ComfyUI's int8, or a GGUF file in Q8_0, Q6_K, Q5_K, \
                        Q5_0, Q5_1, Q4_K, Q4_0 or Q4_1";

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
    #[error(
        "it is a GGUF file of version {0}, and coord reads versions 2 and 3 in little-endian; use another file"
    )]
    GgufVersion(u64),
    #[error("its weights are quantised as {0}; {READABLE}")]
    Quantization(String),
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
    #[error("{name} is stored as {dtype}; {READABLE}")]
    Dtype { name: String, dtype: UnsupportedDtype },
}

/// A dtype that no weight may have. A file can still hold such tensors, as counters or a LoRA's alpha.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnsupportedDtype {
    #[error("int8 without a scale")]
    I8,
    #[error("I64")]
    I64,
    #[error("F64")]
    F64,
    #[error("{0}")]
    Other(String),
}
