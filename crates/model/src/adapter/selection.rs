//! The settings that choose the layers to adapt, and each one's rank and learning rate.

use super::{Pattern, Structure};
use crate::layer::{Layer, Role};
use crate::parameters::TextRates;

/// A job's adapters, of any kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub structure: Structure,
    /// Whether feed-forward layers and the transformers' `proj_in` and `proj_out` are adapted too.
    pub adapts_projections: bool,
    /// Whether every layer is adapted that can be.
    pub adapts_all: bool,
    /// If this is not empty, only layers that match are adapted.
    pub include: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
    pub defaults: LayerSettings,
    /// Other settings for the layers that match. Of two that set a value, the later one wins.
    pub overrides: Vec<(Vec<Pattern>, LayerSettings)>,
    pub text: TextRates,
    /// Whether the norm of each layer's change is limited after every step.
    pub limits_norm: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerSettings {
    pub rank: Option<u32>,
    pub alpha: Option<f64>,
    /// LoCon: with this rank for 3x3 convolutions, the ResNet blocks are adapted. Their other layers use `rank`.
    pub conv_rank: Option<u32>,
    pub conv_alpha: Option<f64>,
    /// A multiplier of the learning rate.
    pub rate: Option<f64>,
    /// A further multiplier for the `up` factors, as in LoRA+ (Hayou et al., 2024).
    pub plus_ratio: Option<f64>,
}

impl LayerSettings {
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            rank: self.rank.or(other.rank),
            alpha: self.alpha.or(other.alpha),
            conv_rank: self.conv_rank.or(other.conv_rank),
            conv_alpha: self.conv_alpha.or(other.conv_alpha),
            rate: self.rate.or(other.rate),
            plus_ratio: self.plus_ratio.or(other.plus_ratio),
        }
    }

    /// An alpha of zero means the rank, as it does in kohya's trainer.
    pub fn rank_and_alpha(self, is_3x3: bool) -> (u32, f64) {
        let (rank, alpha) = match self.conv_rank.filter(|_| is_3x3) {
            Some(rank) => (rank, self.conv_alpha),
            None => (self.rank.unwrap_or(1), self.alpha),
        };
        (rank, alpha.filter(|&alpha| alpha > 0.0).unwrap_or(rank.into()))
    }
}

impl Lora {
    pub(crate) fn targets(&self, role: Role, settings: LayerSettings) -> bool {
        let adapts_resnets = self.adapts_all || settings.conv_rank.is_some();
        match role {
            Role::Fixed => false,
            Role::Attention => true,
            Role::Projection => self.adapts_projections,
            Role::Auxiliary => self.adapts_all,
            Role::Convolution => adapts_resnets,
            Role::TransformerNorm => self.structure.norms && self.adapts_projections,
            Role::ResnetNorm => self.structure.norms && adapts_resnets,
        }
    }

    /// The highest ranks of any layer. Memory plans assume these for all layers, and that no pattern leaves one out.
    pub(crate) fn largest(&self) -> LayerSettings {
        let all = || self.overrides.iter().map(|(_, settings)| settings).chain([&self.defaults]);
        let (rank, conv_rank) = (all().filter_map(|one| one.rank), all().filter_map(|one| one.conv_rank));
        LayerSettings { rank: rank.max(), conv_rank: conv_rank.max(), ..Default::default() }
    }

    pub(crate) fn may_adapt(&self, layer: &Layer) -> bool {
        layer.shape.len() > 1 && self.targets(layer.role, self.largest())
    }
}
