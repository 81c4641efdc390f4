//! What a job trains: the method, and the settings that decide the shapes of its parameters.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::layer::{Layer, Role};

#[derive(Clone, Debug, PartialEq)]
pub enum TrainableSpec {
    /// No parameters: the unmodified base model.
    Nothing,
    Lora(Lora),
    Full {
        text: bool,
    },
    Embedding {
        vectors: u32,
    },
    Hypernetwork(Hypernetwork),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lora {
    pub rank: u32,
    pub alpha: f64,
    /// Whether feed-forward layers and the transformers' `proj_in` and `proj_out` are adapted too.
    pub adapts_projections: bool,
    /// Whether the layers of [`Role::Auxiliary`] are adapted too.
    pub adapts_auxiliary: bool,
    /// LoCon: the rank and alpha of 3x3 convolutions. The other layers of a ResNet block use `rank` and `alpha`.
    pub convolutions: Option<(u32, f64)>,
    pub text: bool,
    /// Whether the `up` factors have their own learning rate, as in LoRA+ (Hayou et al., 2024).
    pub lora_plus: bool,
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
        matches!(
            self,
            Self::Lora(Lora { text: true, .. }) | Self::Full { text: true } | Self::Embedding { .. }
        )
    }

    pub(crate) fn adapts(&self, layer: &Layer) -> bool {
        let Self::Lora(lora) = self else { return false };
        match layer.role {
            Role::Fixed => false,
            Role::Attention => true,
            Role::Projection => lora.adapts_projections,
            Role::Auxiliary => lora.adapts_auxiliary,
            Role::Convolution => lora.convolutions.is_some(),
        }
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
