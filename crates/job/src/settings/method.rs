use coord_model::trainable::Nonlinearity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Count, JobName, NonNegative, ValueError, any_case};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    #[default]
    Lora,
    #[serde(alias = "dreambooth")]
    Full,
    Embedding,
    Hypernetwork,
}

impl Method {
    /// What the method produces, for messages.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Lora => "a LoRA",
            Self::Full => "a whole model",
            Self::Embedding => "an embedding",
            Self::Hypernetwork => "a hypernetwork",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Embedding {
    /// The embedding's word in captions and prompts, where `[name]` also stands for it.
    /// Default: `name`.
    pub token: Option<JobName>,
    /// How many vectors to learn, up to 75.
    pub vectors: Count<1, 75>,
    /// The words whose vectors it starts from. `""` starts from zeros.
    pub init: String,
}

impl Default for Embedding {
    fn default() -> Self {
        Self { token: None, vectors: Count::of::<1>(), init: "*".into() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Hypernetwork {
    /// The layers' widths, as multiples of the input's.
    pub layers: LayerStructure,
    /// `"linear"`, `"relu"`, `"leakyrelu"`, `"elu"`, `"swish"` (Hardswish, as in A1111), `"tanh"`,
    /// `"sigmoid"` or `"mish"`.
    #[serde(deserialize_with = "any_case")]
    pub activation: Nonlinearity,
    /// Add a layer norm after each layer.
    pub layer_norm: bool,
}

impl Default for Hypernetwork {
    fn default() -> Self {
        Self {
            layers: LayerStructure(vec![1.0, 2.0, 1.0]),
            activation: Nonlinearity::Linear,
            layer_norm: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<NonNegative>")]
pub struct LayerStructure(Vec<f64>);

impl LayerStructure {
    pub fn multiples(&self) -> &[f64] {
        &self.0
    }
}

impl TryFrom<Vec<NonNegative>> for LayerStructure {
    type Error = ValueError;

    fn try_from(multiples: Vec<NonNegative>) -> Result<Self, Self::Error> {
        let multiples: Vec<_> = multiples.into_iter().map(NonNegative::get).collect();
        match &multiples[..] {
            [1.0, inner @ .., 1.0]
                if inner.len() <= 8 && inner.iter().all(|multiple| (0.05..=8.0).contains(multiple)) =>
            {
                Ok(Self(multiples))
            }
            _ => Err(ValueError::LayerStructure),
        }
    }
}
