//! The `[lora]` table, which covers every kind of adapter.

use coord_model::SavedLayout;
use coord_model::adapter::{AdapterKind, LayerSettings, Pattern, Structure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conflict, Count, NonNegative, Probability, any_case, is_default};

const MAX_PATTERNS: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Lora {
    /// `"lora"`, `"lokr"` or `"loha"`. See [Adapters](adapters.md).
    /// Default: `"lora"`.
    #[serde(deserialize_with = "any_case", skip_serializing_if = "is_default")]
    pub kind: AdapterKind,
    /// From 1 to 1024. With `start`, leave it out: the kind and the ranks come from that file.
    pub rank: Count<1, 1024>,
    /// The adapter's change is scaled by `alpha / rank`. 0 means `rank`.
    /// Default: `rank`.
    pub alpha: Option<NonNegative>,
    /// LoCon: also adapt the ResNet blocks, with this rank for 3x3 convolutions.
    pub conv_rank: Option<Count<1, 1024>>,
    /// The alpha of those convolutions.
    /// Default: `conv_rank`.
    pub conv_alpha: Option<NonNegative>,
    /// Also train the norm of each row of an adapted weight. It works with every kind.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub dora: bool,
    /// The side of a LoKr's small matrix. A smaller factor gives a larger file.
    /// Default: about the square root of the layer's side.
    #[serde(skip_serializing_if = "is_default")]
    pub factor: Option<Count<1, 1024>>,
    /// Train both of a LoKr's matrices whole, whatever the rank.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub full_matrix: bool,
    /// Let a LoKr's small matrix be low-rank too.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub decompose_both: bool,
    /// Keep the kernel of a low-rank 3x3 convolution in a small core, which makes the file smaller.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub tucker: bool,
    /// `"transformer"` is kohya's set of layers, and `"attention"` is diffusers' set. `"all"` is
    /// [every layer that can be adapted](adapters.md#which-layers).
    #[serde(deserialize_with = "any_case")]
    pub targets: Targets,
    /// Of those layers, adapt only the ones that match one of these [patterns](adapters.md#patterns).
    #[serde(skip_serializing_if = "is_default", deserialize_with = "one_or_more")]
    #[schemars(with = "Vec<String>", extend("type" = ["array", "string"]))]
    pub include: Vec<Pattern>,
    /// Leave out the layers that match one of these. `["unet"]` trains the text encoders alone.
    #[serde(skip_serializing_if = "is_default", deserialize_with = "one_or_more")]
    #[schemars(with = "Vec<String>", extend("type" = ["array", "string"]))]
    pub exclude: Vec<Pattern>,
    /// Also train the norms in a UNet's adapted blocks.
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub norms: bool,
    /// The probability of dropping a value between a LoRA's two factors.
    pub dropout: Probability,
    /// The probability of dropping a LoRA's rank, or a row of a LoKr's or a LoHa's change.
    pub rank_dropout: Probability,
    /// The probability of dropping a layer's change.
    pub module_dropout: Probability,
    /// LoRA+: the learning rate of a LoRA's `up` factors is multiplied by this.
    pub plus_ratio: NonNegative,
    /// After each step, scale down every layer whose change has a larger norm than this. kohya calls it
    /// `scale_weight_norms`.
    /// Default: no limit.
    #[serde(skip_serializing_if = "is_default")]
    pub max_norm: Option<NonNegative>,
    /// Other ranks or learning rates for some layers. Of two tables that set a key for a layer, the later one wins.
    #[serde(skip_serializing_if = "is_default")]
    pub layers: Vec<LayerOverride>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LayerOverride {
    /// A [pattern](adapters.md#patterns), or a list of them.
    #[serde(rename = "match", deserialize_with = "one_or_more")]
    #[schemars(with = "Vec<String>", extend("type" = ["array", "string"]))]
    pub patterns: Vec<Pattern>,
    /// Replaces `rank`.
    pub rank: Option<Count<1, 1024>>,
    /// Replaces `alpha`.
    pub alpha: Option<NonNegative>,
    /// Replaces `conv_rank`.
    pub conv_rank: Option<Count<1, 1024>>,
    /// Replaces `conv_alpha`.
    pub conv_alpha: Option<NonNegative>,
    /// Multiplies these layers' learning rate. 0 leaves them out.
    /// Default: 1.
    pub rate: Option<NonNegative>,
    /// Replaces `plus_ratio`.
    pub plus_ratio: Option<NonNegative>,
}

fn one_or_more<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Pattern>, D::Error> {
    let written = super::OneOrMore::deserialize(deserializer)
        .map_err(|_| serde::de::Error::custom("use a pattern in quotes, or a list of them"))?;
    written.into_list().into_iter().map(|one| one.try_into().map_err(serde::de::Error::custom)).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Targets {
    /// Every projection in the transformer blocks: kohya's set.
    Transformer,
    /// Query, key, value and output only: diffusers' set.
    Attention,
    /// Also a UNet's ResNet blocks and outer layers, or the modulations, refiners and embedders of a flow-matching model.
    All,
}

impl Default for Lora {
    fn default() -> Self {
        Self {
            kind: AdapterKind::Lora,
            rank: Count::of::<16>(),
            alpha: None,
            conv_rank: None,
            conv_alpha: None,
            dora: false,
            factor: None,
            full_matrix: false,
            decompose_both: false,
            tucker: false,
            targets: Targets::Transformer,
            include: Vec::new(),
            exclude: Vec::new(),
            norms: false,
            dropout: Probability::default(),
            rank_dropout: Probability::default(),
            module_dropout: Probability::default(),
            plus_ratio: NonNegative::ONE,
            max_norm: None,
            layers: Vec::new(),
        }
    }
}

impl LayerOverride {
    pub(crate) fn settings(&self) -> LayerSettings {
        let [alpha, conv_alpha, rate, plus_ratio] = [self.alpha, self.conv_alpha, self.rate, self.plus_ratio]
            .map(|number| number.map(NonNegative::get));
        let [rank, conv_rank] = [self.rank, self.conv_rank].map(|rank| rank.map(Count::get));
        LayerSettings { rank, alpha, conv_rank, conv_alpha, rate, plus_ratio }
    }
}

impl Lora {
    pub fn structure(&self) -> Structure {
        let Self { kind, full_matrix, decompose_both, tucker, dora, norms, .. } = *self;
        Structure {
            kind,
            factor: self.factor.map(Count::get),
            full_matrix,
            decompose_both,
            tucker,
            dora,
            norms,
        }
    }

    fn set_structure(&mut self, structure: Structure) {
        let Structure { kind, factor, full_matrix, decompose_both, tucker, dora, norms } = structure;
        let factor = factor.and_then(Count::new);
        *self =
            Self { kind, factor, full_matrix, decompose_both, tucker, dora, norms, ..std::mem::take(self) };
    }

    /// The settings of the layers that no table in `layers` matches.
    pub fn defaults(&self) -> LayerSettings {
        let Self { rank, alpha, conv_rank, conv_alpha, plus_ratio, .. } = *self;
        let (rank, plus_ratio) = (Some(rank), Some(plus_ratio));
        LayerOverride { patterns: Vec::new(), rank, alpha, conv_rank, conv_alpha, rate: None, plus_ratio }
            .settings()
    }

    /// As in kohya's trainer, zero is no limit.
    pub fn max_norm(&self) -> Option<f64> {
        self.max_norm.map(NonNegative::get).filter(|&limit| limit > 0.0)
    }

    /// Settings that take every shape from a `start` file, for a job that only generates samples.
    pub fn for_sampling(&self) -> Self {
        let Self { targets, include, exclude, .. } = self.clone();
        let layers = if self.kind == AdapterKind::Lokr { self.layers.clone() } else { Vec::new() };
        Self { targets, include, exclude, layers, ..Self::default() }
    }

    /// Takes the kind and the ranks of the `start` file, and returns a line for the user if they are not the job's. Fails
    /// if the job asks for others. A value that equals the default cannot be told from none.
    pub(crate) fn take_layout(&mut self, saved: SavedLayout) -> Result<Option<String>, String> {
        let (before, default) = (self.clone(), Self::default());
        let (asked, structure) = (self.structure(), saved.structure);
        if asked.kind != default.kind && asked.kind != structure.kind {
            let [saved, asked] = [structure, asked].map(|one| one.kind.name());
            return Err(format!(
                "`start` is a {saved}, and the job trains a {asked}; remove `kind`, so that it comes from the file"
            ));
        }
        if let Some(factor) = asked.factor.filter(|_| asked.factor != structure.factor) {
            return Err(format!(
                "`start` does not have factor = {factor}; remove `factor`, so that it comes from the file"
            ));
        }
        let ranks = [
            ("rank", Some(self.rank).filter(|rank| *rank != default.rank), saved.rank),
            ("conv_rank", self.conv_rank, saved.conv_rank),
        ];
        for (key, asked, saved) in ranks {
            if let Some((asked, saved)) = asked.zip(saved).filter(|(asked, saved)| asked.get() != *saved) {
                return Err(format!(
                    "`start` has ranks up to {saved}, and the job has {key} = {}; remove `{key}`, so that the ranks come from the file",
                    asked.get()
                ));
            }
        }
        // A job may add magnitudes or norms to a file that has none.
        self.set_structure(Structure {
            dora: asked.dora || structure.dora,
            norms: asked.norms || structure.norms,
            ..structure
        });
        self.rank = saved.rank.and_then(Count::new).unwrap_or(self.rank);
        self.conv_rank = saved.conv_rank.and_then(Count::new).or(self.conv_rank);
        let [before, after] = [&before, &*self].map(|lora| serde_json::json!(lora));
        let keys = [
            "kind",
            "rank",
            "conv_rank",
            "factor",
            "full_matrix",
            "decompose_both",
            "tucker",
            "dora",
            "norms",
        ];
        let is_taken = |key: &&str| {
            !after[key].is_null()
                && if key.ends_with("rank") { !self.full_matrix } else { before[key] != after[key] }
        };
        let taken =
            Vec::from_iter(keys.into_iter().filter(is_taken).map(|key| format!("{key} = {}", after[key])));
        Ok((before != after && !taken.is_empty())
            .then(|| format!("the job takes {} from `start`", taken.join(" and "))))
    }

    pub(super) fn conflicts(&self) -> Vec<Conflict> {
        let (is_lora, is_lokr) = (self.kind == AdapterKind::Lora, self.kind == AdapterKind::Lokr);
        let has_plus_ratio =
            self.plus_ratio.get() != 1.0 || self.layers.iter().any(|own| own.plus_ratio.is_some());
        let has_conv_rank = self.conv_rank.is_some() || self.layers.iter().any(|own| own.conv_rank.is_some());
        let patterns = self.layers.iter().map(|own| own.patterns.len().max(1)).sum::<usize>();
        vec![
            (self.conv_alpha.is_some() && !has_conv_rank, "conv_alpha", "`conv_alpha` needs `conv_rank`"),
            (self.factor.is_some() && !is_lokr, "factor", "`factor` needs kind = \"lokr\""),
            (self.full_matrix && !is_lokr, "full_matrix", "`full_matrix` needs kind = \"lokr\""),
            (self.decompose_both && !is_lokr, "decompose_both", "`decompose_both` needs kind = \"lokr\""),
            (
                self.dropout.get() > 0.0 && !is_lora,
                "dropout",
                "only a LoRA has `dropout`; use `rank_dropout` or `module_dropout`",
            ),
            (has_plus_ratio && !is_lora, "plus_ratio", "`plus_ratio` needs kind = \"lora\""),
            (
                patterns + self.include.len() + self.exclude.len() > MAX_PATTERNS,
                "[lora",
                "[lora] has over 256 patterns; use `*` to match several layers with one",
            ),
        ]
    }
}
