//! What a job trains: the method, and the settings that decide the shapes of its parameters.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::adapter::{AdapterKind, ExtraCost, Lora};
use crate::layer::Layer;
use crate::parameters::TextRates;

#[derive(Clone, Debug, PartialEq)]
pub enum TrainableSpec {
    /// No parameters: the unmodified base model.
    Nothing,
    Lora(Lora),
    Full {
        text: TextRates,
    },
    Embedding {
        vectors: u32,
    },
    Hypernetwork(Hypernetwork),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hypernetwork {
    /// Each layer's width, as a multiple of the input dimension. The first and the last are 1.
    pub layers: Vec<f64>,
    pub activation: Nonlinearity,
    pub layer_norm: bool,
}

/// The activation functions that both A1111 and ComfyUI support.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Nonlinearity {
    Linear,
    Relu,
    Leakyrelu,
    Elu,
    /// Hardswish, despite its name.
    Swish,
    Tanh,
    Sigmoid,
    Mish,
}

impl TrainableSpec {
    pub const VECTORS: &str = "embeddings.new";

    pub fn is_full(&self) -> bool {
        matches!(self, Self::Full { .. })
    }

    pub fn changes_text(&self) -> bool {
        match self {
            Self::Lora(Lora { text, .. }) | Self::Full { text } => *text != TextRates::default(),
            other => matches!(other, Self::Embedding { .. }),
        }
    }

    pub fn lora(&self) -> Option<&Lora> {
        if let Self::Lora(lora) = self { Some(lora) } else { None }
    }

    /// Whether the layer has an adapter, if no pattern leaves it out.
    pub(crate) fn adapts(&self, layer: &Layer) -> bool {
        self.lora().is_some_and(|lora| lora.may_adapt(layer))
    }

    /// The highest rank of a linear layer's adapter, or zero.
    pub(crate) fn largest_rank(&self) -> u64 {
        // A LoKr's rank does not decide its activations in the same way, so `extra_cost` has all of those.
        let lora = self.lora().filter(|lora| lora.structure.kind == AdapterKind::Lora);
        lora.and_then(|lora| lora.largest().rank).map_or(0, u64::from)
    }

    pub(crate) fn extra_cost(&self, layer: &Layer) -> ExtraCost {
        self.lora().map(|lora| lora.extra_cost(layer)).unwrap_or_default()
    }
}

/// One layer of a hypernetwork, with the indices of its modules in A1111's `nn.Sequential`.
pub struct Stage {
    pub linear: usize,
    pub has_activation: bool,
    pub norm: Option<usize>,
}

impl Hypernetwork {
    /// The indices also count activations, which have no parameters.
    pub fn stages(&self) -> Vec<Stage> {
        let mut next = 0;
        let stage = |layer| {
            let has_activation = self.activation != Nonlinearity::Linear && layer + 1 < self.layers.len();
            let (linear, norm) = (next, next + 1 + usize::from(has_activation));
            next = norm + usize::from(self.layer_norm);
            Stage { linear, has_activation, norm: self.layer_norm.then_some(norm) }
        };
        (1..self.layers.len()).map(stage).collect()
    }
}
