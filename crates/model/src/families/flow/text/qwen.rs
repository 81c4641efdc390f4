//! The config and layers of the language model in Qwen3, Qwen3-VL and Qwen2.5-VL. Without an image in the prompt, the
//! VL models' rotary embeddings are the ordinary ones.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Config, divides, parse};
use crate::families::flow::Kind;
use crate::families::flow::names::{NamedLayer, repeat};
use crate::families::flow::shapes::Shapes;
use crate::layer::{Layer, Role};
use crate::stored::{Index, TensorError};
use crate::{ModelError, ModelFiles};

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct QwenConfig {
    model_type: String,
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    pub num_key_value_heads: u32,
    head_dim: Option<u32>,
    pub rms_norm_eps: f64,
    rope_theta: Option<f64>,
    /// transformers 5 writes `rope_theta` here.
    rope_parameters: Option<RopeParameters>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct RopeParameters {
    rope_theta: Option<f64>,
}

impl Config for QwenConfig {
    const FIXED: &[(&str, &str)] =
        &[("attention_bias", "false"), ("hidden_act", r#""silu""#), ("use_sliding_window", "false")];

    fn is_valid(&self) -> bool {
        divides(1, self.hidden_size)
            && divides(self.num_key_value_heads, self.num_attention_heads)
            && divides(2, self.head_dim())
            && divides(1, self.num_attention_heads.saturating_mul(self.head_dim()))
            && (1..=1 << 16).contains(&self.intermediate_size)
            && (1..=1 << 20).contains(&self.vocab_size)
            && (1..=128).contains(&self.num_hidden_layers)
    }
}

impl QwenConfig {
    /// A VL model's config holds that of its language model as `text_config`. `None` for any other kind of model.
    pub(super) fn read(files: &ModelFiles, file: &str) -> Result<Option<Self>, ModelError> {
        let mut keys: serde_json::Map<String, Value> = files.json(file)?;
        if let Some(Value::Object(inner)) = keys.remove("text_config") {
            keys = inner;
        }
        let is_qwen =
            keys.get("model_type").and_then(Value::as_str).is_some_and(|kind| kind.starts_with("qwen"));
        is_qwen.then(|| parse(keys, file)).transpose()
    }

    pub fn head_dim(&self) -> u32 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn rope_theta(&self) -> f64 {
        self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(1e6)
    }

    /// Qwen3 normalises its queries and keys. Qwen2.5 gives them a bias instead.
    pub fn is_qwen3(&self) -> bool {
        self.model_type.starts_with("qwen3")
    }

    /// The layers that the first `depth` blocks need.
    pub(super) fn layers(&self, depth: u32) -> Vec<NamedLayer> {
        let (width, head_dim, mlp) = (self.hidden_size, self.head_dim(), self.intermediate_size);
        let projection = |name, heads: u32| Layer {
            bias: !self.is_qwen3(),
            ..Layer::linear(&format!("self_attn.{name}_proj"), width, heads * head_dim)
        };
        let mut block = vec![
            projection("q", self.num_attention_heads),
            projection("k", self.num_key_value_heads),
            projection("v", self.num_key_value_heads),
            Layer::matrix("self_attn.o_proj", self.num_attention_heads * head_dim, width, Role::Fixed),
            Layer::matrix("mlp.gate_proj", width, mlp, Role::Fixed),
            Layer::matrix("mlp.up_proj", width, mlp, Role::Fixed),
            Layer::matrix("mlp.down_proj", mlp, width, Role::Fixed),
            Layer::scale("input_layernorm", width),
            Layer::scale("post_attention_layernorm", width),
        ];
        if self.is_qwen3() {
            block.extend(["self_attn.q_norm", "self_attn.k_norm"].map(|path| Layer::scale(path, head_dim)));
        }
        let mut layers = vec![Layer::embedding("embed_tokens", self.vocab_size, width).into()];
        layers.extend(repeat(&Vec::from_iter(block.into_iter().map(NamedLayer::from)), depth, ["layers"; 3]));
        layers.extend((depth == self.num_hidden_layers).then(|| Layer::scale("norm", width).into()));
        layers
    }
}

/// `None` unless the files hold a language model of this layout.
pub(crate) fn infer(files: &[&Index], kind: Kind) -> Option<Result<Value, TensorError>> {
    let shapes = Shapes::beside(files, &["layers.0.input_layernorm.weight"])?;
    let config = || {
        let dim = |name, dimension| shapes.dim(&[&format!("layers.0.{name}")], dimension);
        let (is_qwen3, key_width) = (shapes.has(&["layers.0.self_attn.q_norm"]), dim("self_attn.k_proj", 0)?);
        let head_dim = if is_qwen3 { dim("self_attn.q_norm", 0)? } else { key_width.min(128) };
        Ok(json!({
            "model_type": if is_qwen3 { "qwen3" } else { "qwen2_5_vl_text" },
            "vocab_size": shapes.dim(&["embed_tokens"], 0)?,
            "hidden_size": dim("mlp.up_proj", 1)?,
            "intermediate_size": dim("mlp.up_proj", 0)?,
            "num_hidden_layers": shapes.count(&["layers"]),
            "num_attention_heads": dim("self_attn.q_proj", 0)? / head_dim,
            "num_key_value_heads": key_width / head_dim,
            "head_dim": head_dim,
            "rms_norm_eps": 1e-6,
            "rope_theta": if kind == Kind::Krea2 { 5e6 } else { 1e6 },
        }))
    };
    Some(config())
}
