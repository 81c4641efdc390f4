use coord_model::trainee::Nonlinearity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Chance, Count, JobName, NonNegative};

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
    /// What it makes.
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
pub struct Lora {
    pub rank: Count<1, 1024>,
    pub alpha: Option<NonNegative>,
    pub targets: Targets,
    pub conv_rank: Option<Count<1, 1024>>,
    pub conv_alpha: Option<NonNegative>,
    /// Of single values between the two factors, of whole ranks, and of whole layers.
    pub dropout: Chance,
    pub rank_dropout: Chance,
    pub module_dropout: Chance,
    /// LoRA+: how many times the learning rate the `up` factors get.
    pub plus_ratio: NonNegative,
}

impl Default for Lora {
    fn default() -> Self {
        let (alpha, conv_rank, conv_alpha, dropout, rank_dropout, module_dropout) = Default::default();
        let (rank, targets, plus_ratio) = (Count::of::<16>(), Targets::Transformer, NonNegative::ONE);
        Self {
            rank,
            alpha,
            targets,
            conv_rank,
            conv_alpha,
            dropout,
            rank_dropout,
            module_dropout,
            plus_ratio,
        }
    }
}

/// Zero means the rank, as it does in kohya's trainer.
fn alpha_or_rank(alpha: Option<NonNegative>, rank: u32) -> f64 {
    alpha.map(NonNegative::get).filter(|&alpha| alpha > 0.0).unwrap_or(rank.into())
}

impl Lora {
    pub fn alpha(&self) -> f64 {
        alpha_or_rank(self.alpha, self.rank.get())
    }

    /// Their rank and alpha.
    pub fn convolutions(&self) -> Option<(u32, f64)> {
        self.conv_rank.map(|rank| (rank.get(), alpha_or_rank(self.conv_alpha, rank.get())))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Targets {
    /// Every projection in the transformer blocks: kohya's set.
    Transformer,
    /// Query, key, value and output only: diffusers' set.
    Attention,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Embedding {
    /// Its word in captions and prompts; by default the job's name.
    pub token: Option<JobName>,
    pub vectors: Count<1, 75>,
    /// The words whose vectors it starts from; zeros if there are none.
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
    pub layers: LayerStructure,
    pub activation: Nonlinearity,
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
    type Error = &'static str;

    fn try_from(multiples: Vec<NonNegative>) -> Result<Self, Self::Error> {
        let multiples: Vec<_> = multiples.into_iter().map(NonNegative::get).collect();
        match &multiples[..] {
            [1.0, inner @ .., 1.0]
                if inner.len() <= 8 && inner.iter().all(|multiple| (0.05..=8.0).contains(multiple)) =>
            {
                Ok(Self(multiples))
            }
            _ => Err("use up to ten widths from 0.05 to 8 that begin and end with 1, such as [1, 2, 1]"),
        }
    }
}
