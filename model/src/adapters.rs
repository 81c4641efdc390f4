use crate::blocks::{Layer, Role};
use crate::{Architecture, Network};

/// Which layers get a LoRA.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterSet {
    pub rank: u32,
    /// Also the feed-forward layers and the transformers' own projections.
    pub beyond_attention: bool,
    pub text_encoder: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AdaptedLayer {
    pub network: Network,
    pub layer: Layer,
    pub rank: u32,
}

/// The UNet's adapted layers, then the text encoder's: the order of the flat parameter buffer.
pub fn adapted_layers(architecture: &Architecture, set: AdapterSet) -> Vec<AdaptedLayer> {
    let networks = [Network::Unet].into_iter().chain(set.text_encoder.then_some(Network::TextEncoder));
    let adapted = |network| {
        let layers = architecture.layers(network).into_iter().filter(move |layer| set.includes(layer));
        layers.map(move |layer| AdaptedLayer { network, layer, rank: set.rank })
    };
    networks.flat_map(adapted).collect()
}

impl AdapterSet {
    pub(crate) fn includes(&self, layer: &Layer) -> bool {
        layer.role == Role::Attention || layer.role == Role::Projection && self.beyond_attention
    }
}

impl AdaptedLayer {
    pub fn inputs(&self) -> u32 {
        self.layer.shape[1]
    }

    pub fn outputs(&self) -> u32 {
        self.layer.shape[0]
    }

    pub fn parameters(&self) -> u64 {
        u64::from(self.rank) * u64::from(self.inputs() + self.outputs())
    }

    /// The module's name in kohya's format.
    pub fn kohya_name(&self) -> String {
        let prefix = if self.network == Network::TextEncoder { "lora_te_text_model" } else { "lora_unet" };
        format!("{prefix}_{}", self.layer.path.replace('.', "_"))
    }

    /// The shapes of `lora_down` and `lora_up` in kohya's format, where a convolution's stay 4-D.
    pub fn kohya_shapes(&self) -> [Vec<u32>; 2] {
        let kernel = &self.layer.shape[2..];
        [[&[self.rank, self.inputs()], kernel].concat(), [&[self.outputs(), self.rank], kernel].concat()]
    }
}
