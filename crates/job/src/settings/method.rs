use coord_model::SavedRanks;
use coord_model::trainable::Nonlinearity;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Count, JobName, NonNegative, Probability, ValueError, any_case};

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
pub struct Lora {
    /// From 1 to 1024. With `start`, leave it out: the ranks come from that file.
    pub rank: Count<1, 1024>,
    /// The LoRA's change is scaled by `alpha / rank`. 0 means `rank`.
    /// Default: `rank`.
    pub alpha: Option<NonNegative>,
    /// `"transformer"` is kohya's set of layers, and `"attention"` is diffusers' set. For flow matching, `"all"` adds
    /// [the remaining linear layers](flow-models.md#defaults).
    #[serde(deserialize_with = "any_case")]
    pub targets: Targets,
    /// LoCon: also adapt the ResNet blocks, with this rank for 3x3 convolutions.
    pub conv_rank: Option<Count<1, 1024>>,
    /// The alpha of those convolutions.
    /// Default: `conv_rank`.
    pub conv_alpha: Option<NonNegative>,
    /// The probability of dropping a value between the two factors.
    pub dropout: Probability,
    /// The probability of dropping a rank.
    pub rank_dropout: Probability,
    /// The probability of dropping a layer's adapter.
    pub module_dropout: Probability,
    /// LoRA+: the `up` factors' learning rate is multiplied by this.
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

/// An alpha of zero means the rank, as it does in kohya's trainer.
fn alpha_or_rank(alpha: Option<NonNegative>, rank: u32) -> f64 {
    alpha.map(NonNegative::get).filter(|&alpha| alpha > 0.0).unwrap_or(rank.into())
}

impl Lora {
    pub fn alpha(&self) -> f64 {
        alpha_or_rank(self.alpha, self.rank.get())
    }

    /// Takes the ranks of the `start` file, and returns a line for the user if they are not the job's. Fails if
    /// the job asks for others. A `rank` that equals the default cannot be told from none.
    pub(crate) fn take_ranks(&mut self, saved: SavedRanks) -> Result<Option<String>, String> {
        let asked = [
            ("rank", Some(self.rank).filter(|rank| *rank != Self::default().rank), saved.rank),
            ("conv_rank", self.conv_rank, saved.conv_rank),
        ];
        for (key, asked, saved) in asked {
            if let Some((asked, saved)) = asked.zip(saved).filter(|(asked, saved)| asked.get() != *saved) {
                return Err(format!(
                    "`start` has ranks up to {saved}, and the job has {key} = {}; remove `{key}`, so that the ranks come from the file",
                    asked.get()
                ));
            }
        }
        let before = (self.rank, self.conv_rank);
        self.rank = saved.rank.and_then(Count::new).unwrap_or(self.rank);
        self.conv_rank = saved.conv_rank.and_then(Count::new).or(self.conv_rank);
        let convolutions =
            self.conv_rank.map(|rank| format!(" and conv_rank = {}", rank.get())).unwrap_or_default();
        Ok((before != (self.rank, self.conv_rank))
            .then(|| format!("the job takes rank = {}{convolutions} from `start`", self.rank.get())))
    }

    /// The rank and alpha for 3x3 convolutions, if they are adapted.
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
    /// Also the modulation layers, the refiners and the embedders of a flow-matching transformer.
    All,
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
