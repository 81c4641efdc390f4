//! Adapters: which layers get one, and the tensors that each consists of. The names and shapes are those of kohya's
//! trainer and of LyCORIS (Yeh et al., "Navigating Text-To-Image Customization", 2023).

mod cost;
mod pattern;
mod selection;
mod tensors;

pub(crate) use cost::ExtraCost;
pub use pattern::Pattern;
use schemars::JsonSchema;
pub use selection::{LayerSettings, Lora};
use serde::{Deserialize, Serialize};
pub(crate) use tensors::factorize;

use crate::Component;
use crate::layer::Layer;
use crate::parameters::{Factor, Init, Parameter, ParameterKind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AdapterKind {
    #[default]
    #[serde(alias = "locon")]
    Lora,
    Lokr,
    Loha,
}

impl AdapterKind {
    pub fn name(self) -> &'static str {
        ["LoRA", "LoKr", "LoHa"][self as usize]
    }
}

/// What all of a job's adapters have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Structure {
    pub kind: AdapterKind,
    /// The longest side that a LoKr's small matrix may have.
    pub factor: Option<u32>,
    /// Whether neither of a LoKr's matrices is low-rank.
    pub full_matrix: bool,
    /// Whether a LoKr's small matrix may be low-rank too.
    pub decompose_both: bool,
    /// Whether the kernel of a low-rank 3x3 convolution is in a core between its two factors.
    pub tucker: bool,
    pub dora: bool,
    /// Whether the norms in adapted blocks are trained too.
    pub norms: bool,
}

impl Structure {
    /// Whether files have only `down` and `up` factors, which every tool reads.
    pub fn is_plain_lora(self) -> bool {
        self == Self::default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoraFormat {
    /// `lora_down`, `lora_up` and `alpha`.
    Kohya,
    /// `lora_A` and `lora_B`, with `alpha / rank` folded into the latter.
    Peft,
}

impl LoraFormat {
    pub(crate) fn factor_name(self, is_up: bool) -> &'static str {
        let names = if self == Self::Kohya { ["lora_down", "lora_up"] } else { ["lora_A", "lora_B"] };
        names[usize::from(is_up)]
    }
}

/// The adapter of one layer.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerAdapter {
    pub component: Component,
    pub layer: Layer,
    /// Its name in the exported file.
    pub module: String,
    pub kind: AdapterKind,
    pub rank: u32,
    pub alpha: f64,
    /// Whether the file has an `alpha`. PEFT's format has none, so the scale is exported as part of `up`.
    pub exports_alpha: bool,
    pub parameters: Vec<Parameter>,
}

impl LayerAdapter {
    /// The multiplier of the layer's change.
    pub fn scale(&self) -> f64 {
        self.alpha / f64::from(self.rank)
    }

    /// Each factor with its index in `parameters`. A norm's adapter has none.
    pub fn factors(&self) -> impl Iterator<Item = (usize, Factor)> {
        self.parameters.iter().enumerate().filter_map(|(index, parameter)| match parameter.kind {
            ParameterKind::Factor(factor) => Some((index, factor)),
            _ => None,
        })
    }

    /// The values that finding the change's norm works on. A LoHa's change must be built for that.
    pub fn values_for_norm(&self) -> u64 {
        match self.kind {
            AdapterKind::Loha => self.layer.weights(),
            _ => self.parameters.iter().map(Parameter::count).sum(),
        }
    }

    pub fn index_of(&self, kind: ParameterKind) -> Option<usize> {
        self.parameters.iter().position(|parameter| parameter.kind == kind)
    }

    /// The index of the factor that starts at zero. A scale that a file cannot express is multiplied into it.
    pub fn scaled_factor(&self) -> Option<usize> {
        self.factors().find(|(_, factor)| factor.init == Init::Zero).map(|(index, _)| index)
    }
}
