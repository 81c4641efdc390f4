//! Indexes a GGUF file, as ggml's `docs/gguf.md` specifies it and as ComfyUI-GGUF and llama.cpp write it.

use std::collections::HashMap;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use super::WeightFileError::{self, Malformed};
use super::{BlockFormat, Element, Index, MAX_HEADER_BYTES, TensorInfo, UnsupportedDtype};

const DEFAULT_ALIGNMENT: u64 = 32;
/// ComfyUI-GGUF reshapes a tensor whose rows are not whole blocks, and records its shape under this prefix.
const ORIGINAL_SHAPE: &str = "comfy.gguf.orig_shape.";
const MAX_DIMENSIONS: u64 = 8;

/// The metadata values that coord reads. A text encoder's vocabulary is skipped.
enum Field {
    Integer(u64),
    Text(String),
    Integers(Vec<u64>),
    Other,
}

struct Reader<R>(io::Take<R>);

impl<R: Read> Reader<R> {
    fn integer(&mut self, bytes: usize) -> Result<u64, WeightFileError> {
        let mut value = [0; 8];
        self.0.read_exact(&mut value[..bytes]).map_err(|_| Malformed)?;
        Ok(u64::from_le_bytes(value))
    }

    fn text(&mut self) -> Result<String, WeightFileError> {
        let (length, mut bytes) = (self.integer(8)?, Vec::new());
        self.0.by_ref().take(length).read_to_end(&mut bytes)?;
        if bytes.len() as u64 == length { Ok(String::from_utf8_lossy(&bytes).into()) } else { Err(Malformed) }
    }

    fn scalar(&mut self, kind: u64) -> Result<Field, WeightFileError> {
        Ok(match kind {
            0 | 1 | 7 => Field::Integer(self.integer(1)?),
            2 | 3 => Field::Integer(self.integer(2)?),
            4 | 5 => Field::Integer(self.integer(4)?),
            10 | 11 => Field::Integer(self.integer(8)?),
            6 => self.integer(4).map(|_| Field::Other)?,
            12 => self.integer(8).map(|_| Field::Other)?,
            8 => Field::Text(self.text()?),
            _ => return Err(Malformed),
        })
    }

    fn field(&mut self) -> Result<Field, WeightFileError> {
        const ARRAY: u64 = 9;
        let kind = self.integer(4)?;
        if kind != ARRAY {
            return self.scalar(kind);
        }
        let (kind, length, mut integers) = (self.integer(4)?, self.integer(8)?, Vec::new());
        for _ in 0..length {
            if let Field::Integer(value) = self.scalar(kind)?
                && length <= MAX_DIMENSIONS
            {
                integers.push(value);
            }
        }
        Ok(Field::Integers(integers))
    }
}

fn element(kind: u64) -> Result<Element, UnsupportedDtype> {
    let unsupported = |name: &str| Err(UnsupportedDtype::Other(name.into()));
    Ok(Element::Blocks(match kind {
        0 => return Ok(Element::F32),
        1 => return Ok(Element::F16),
        30 => return Ok(Element::Bf16),
        2 => BlockFormat::Q4_0,
        3 => BlockFormat::Q4_1,
        6 => BlockFormat::Q5_0,
        7 => BlockFormat::Q5_1,
        8 => BlockFormat::Q8_0,
        12 => BlockFormat::Q4K,
        13 => BlockFormat::Q5K,
        14 => BlockFormat::Q6K,
        9..=11 => return unsupported(["Q8_1", "Q2_K", "Q3_K"][kind as usize - 9]),
        15..=29 => {
            let names =
                "Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M";
            return unsupported(names.split(' ').nth(kind as usize - 15).unwrap_or_default());
        }
        34 | 35 => return unsupported(["TQ1_0", "TQ2_0"][kind as usize - 34]),
        39..=41 => return unsupported(["MXFP4", "NVFP4", "Q1_0"][kind as usize - 39]),
        _ => return unsupported(&format!("ggml's type {kind}")),
    }))
}

/// `size` is that of the whole file. `start` needs to hold only its header.
pub(crate) fn index(start: impl Read, size: u64, path: Arc<Path>) -> Result<Index, WeightFileError> {
    let mut reader = Reader(start.take(MAX_HEADER_BYTES));
    let (_magic, version) = (reader.integer(4)?, reader.integer(4)?);
    if !(2..=3).contains(&version) {
        return Err(WeightFileError::GgufVersion(version));
    }
    let (tensor_count, field_count) = (reader.integer(8)?, reader.integer(8)?);
    let fields: HashMap<_, _> = (0..field_count)
        .map(|_| Ok((reader.text()?, reader.field()?)))
        .collect::<Result<_, WeightFileError>>()?;
    let mut listed = Vec::new();
    for _ in 0..tensor_count {
        let (name, count) = (reader.text()?, reader.integer(4)?);
        if count > MAX_DIMENSIONS {
            return Err(Malformed);
        }
        // ggml lists the dimension that varies fastest first.
        let mut dims: Vec<_> = (0..count).map(|_| reader.integer(8)).collect::<Result<_, _>>()?;
        dims.reverse();
        listed.push((name, dims, element(reader.integer(4)?), reader.integer(8)?));
    }
    let alignment = match fields.get("general.alignment") {
        Some(&Field::Integer(alignment)) => alignment,
        _ => DEFAULT_ALIGNMENT,
    };
    let data = (MAX_HEADER_BYTES - reader.0.limit()).checked_next_multiple_of(alignment).ok_or(Malformed)?;
    let architecture = match fields.get("general.architecture") {
        Some(Field::Text(name)) => name.as_str(),
        _ => "",
    };

    let mut index = Index::default();
    for (name, dims, element, offset) in listed {
        let original = match fields.get(&format!("{ORIGINAL_SHAPE}{name}")) {
            Some(Field::Integers(original)) => original,
            _ => &dims,
        };
        let count = |dims: &[u64]| dims.iter().try_fold(1u64, |product, &dim| product.checked_mul(dim));
        let values = count(&dims).filter(|&values| count(original) == Some(values)).ok_or(Malformed)?;
        let shape = original.iter().map(|&dim| u32::try_from(dim).ok()).collect::<Option<_>>();
        let bytes = element.as_ref().map_or(0, |element| element.bytes_of(values));
        let offset = data.checked_add(offset).filter(|offset| offset.saturating_add(bytes) <= size);
        let tensor =
            TensorInfo::contiguous(element, shape.ok_or(Malformed)?, path.clone(), offset.ok_or(Malformed)?);
        index.tensors.insert(transformers_name(architecture, &name).unwrap_or(name), tensor);
    }
    Ok(index)
}

/// llama.cpp renames a text encoder's tensors. It does not reorder the rows of T5's or Qwen's.
fn transformers_name(architecture: &str, name: &str) -> Option<String> {
    let (module, suffix) = name.rsplit_once('.')?;
    let parts = Vec::from_iter(module.split('.'));
    let module = match (architecture.starts_with("t5"), architecture.starts_with("qwen"), &parts[..]) {
        (true, _, ["token_embd"]) => "shared".into(),
        (true, _, ["enc", "output_norm"]) => "encoder.final_layer_norm".into(),
        (true, _, ["enc", "blk", number, layer]) => {
            let layer = match *layer {
                "attn_q" => "0.SelfAttention.q",
                "attn_k" => "0.SelfAttention.k",
                "attn_v" => "0.SelfAttention.v",
                "attn_o" => "0.SelfAttention.o",
                "attn_rel_b" => "0.SelfAttention.relative_attention_bias",
                "attn_norm" => "0.layer_norm",
                "ffn_gate" => "1.DenseReluDense.wi_0",
                "ffn_up" => "1.DenseReluDense.wi_1",
                "ffn_down" => "1.DenseReluDense.wo",
                "ffn_norm" => "1.layer_norm",
                _ => return None,
            };
            format!("encoder.block.{number}.layer.{layer}")
        }
        (_, true, ["token_embd"]) => "model.embed_tokens".into(),
        (_, true, ["output_norm"]) => "model.norm".into(),
        (_, true, ["blk", number, layer]) => {
            let layer = match *layer {
                "attn_q" => "self_attn.q_proj",
                "attn_k" => "self_attn.k_proj",
                "attn_v" => "self_attn.v_proj",
                "attn_output" => "self_attn.o_proj",
                "attn_q_norm" => "self_attn.q_norm",
                "attn_k_norm" => "self_attn.k_norm",
                "attn_norm" => "input_layernorm",
                "ffn_gate" => "mlp.gate_proj",
                "ffn_up" => "mlp.up_proj",
                "ffn_down" => "mlp.down_proj",
                "ffn_norm" => "post_attention_layernorm",
                _ => return None,
            };
            format!("model.layers.{number}.{layer}")
        }
        _ => return None,
    };
    Some(format!("{module}.{suffix}"))
}
