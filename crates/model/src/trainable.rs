//! What a job trains: a list of tensors, in the order of the trainer's flat buffer.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::blocks::{BlockKind, Layer, Role};
use crate::single::unet_paths;
use crate::{Architecture, Family, Network};

#[derive(Clone, Debug, PartialEq)]
pub enum TrainableSpec {
    /// The base model as it is.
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
    /// Also the feed-forward layers and the transformers' own projections.
    pub beyond_attention: bool,
    /// LoCon: the rank and alpha of 3x3 convolutions. The layers beside them get the ordinary ones.
    pub convolutions: Option<(u32, f64)>,
    pub text: bool,
    /// LoRA+: whether the `up` factors have a rate of their own.
    pub is_plus: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hypernetwork {
    /// Each layer's width, as a multiple of the context's. The first and the last are 1.
    pub layers: Vec<f64>,
    pub activation: Nonlinearity,
    pub layer_norm: bool,
}

/// Those that both A1111 and ComfyUI have.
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// With the LoRA's alpha for that layer.
    Down(f64),
    Up,
    /// One of the model's own.
    Weight,
    Vectors,
    HyperWeight,
    HyperGain,
    HyperBias,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub network: Network,
    /// Where the network looks for it.
    pub path: String,
    /// In the result.
    pub name: String,
    pub shape: Vec<u32>,
    pub part: Part,
    pub is_boosted: bool,
}

impl Parameter {
    fn new(network: Network, name: String, shape: Vec<u32>, part: Part) -> Self {
        Self { network, path: name.clone(), name, shape, part, is_boosted: false }
    }

    pub fn count(&self) -> u64 {
        self.shape.iter().map(|&side| u64::from(side)).product()
    }

    /// Parameters of one group lie together, and share a learning rate.
    pub fn group(&self) -> (bool, bool) {
        (self.network.is_text() && self.part != Part::Vectors, self.is_boosted)
    }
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
            Role::Projection => lora.beyond_attention,
            Role::Convolution => lora.convolutions.is_some(),
        }
    }

    /// A bias that only shifts all the keys alike changes no attention. Its gradient is nothing but
    /// rounding, which differs between fleets and which Adam would enlarge to whole steps.
    pub fn is_idle(&self, parameter: &Parameter) -> bool {
        match (self, &Vec::from_iter(parameter.path.split('.'))[..]) {
            (Self::Full { .. }, [.., "k_proj", "bias"]) => true,
            (Self::Hypernetwork(shape), [_, "0", _, module, "bias"]) => {
                let last = shape.stages().last().map(|stage| stage.norm.unwrap_or(stage.linear));
                module.parse().ok() == last || shape.activation == Nonlinearity::Linear && !shape.layer_norm
            }
            _ => false,
        }
    }

    pub fn parameters(&self, architecture: &Architecture) -> Vec<Parameter> {
        let family = architecture.family;
        let networks = [Network::Unet]
            .into_iter()
            .chain(family.text_encoders().iter().copied().filter(|_| self.changes_text()));
        let layers = networks
            .flat_map(|network| architecture.layers(network).into_iter().map(move |layer| (network, layer)));
        let mut parameters: Vec<_> = match self {
            Self::Nothing => Vec::new(),
            Self::Lora(lora) => {
                let original =
                    if family == Family::Sdxl { unet_paths(&architecture.unet) } else { Default::default() };
                let factors = |(network, layer): (_, Layer)| {
                    let module =
                        kohya_module(family, network, original.get(&layer.path).unwrap_or(&layer.path));
                    lora.factors(network, &layer, &module)
                };
                layers.filter(|(_, layer)| self.adapts(layer)).flat_map(factors).collect()
            }
            Self::Full { .. } => {
                let own = |(network, layer): (_, Layer)| {
                    layer
                        .tensors()
                        .map(move |(name, shape)| Parameter::new(network, name, shape, Part::Weight))
                };
                layers.flat_map(own).collect()
            }
            &Self::Embedding { vectors } => {
                let names: &[_] =
                    if family == Family::Sdxl { &["clip_l", "clip_g"] } else { &["emb_params"] };
                let rows = |(&network, &name): (_, &&str)| Parameter {
                    path: Self::VECTORS.into(),
                    ..Parameter::new(
                        network,
                        name.into(),
                        vec![vectors, architecture.text(network).hidden_size],
                        Part::Vectors,
                    )
                };
                family.text_encoders().iter().zip(names).map(rows).collect()
            }
            Self::Hypernetwork(shape) => {
                Hypernetwork::widths(architecture).into_iter().flat_map(|width| shape.pair(width)).collect()
            }
        };
        parameters.sort_by_key(Parameter::group);
        parameters
    }
}

pub(crate) fn kohya_module(family: Family, network: Network, path: &str) -> String {
    let prefix = match network {
        Network::TextEncoder if family == Family::Sdxl => "lora_te1_text_model",
        Network::TextEncoder => "lora_te_text_model",
        Network::TextEncoder2 => "lora_te2_text_model",
        Network::Unet | Network::Vae => "lora_unet",
    };
    format!("{prefix}_{}", path.replace('.', "_"))
}

impl Lora {
    /// In kohya's shapes, where a convolution's stay 4-D and only `down` has its kernel.
    fn factors(&self, network: Network, layer: &Layer, module: &str) -> [Parameter; 2] {
        let kernel = &layer.shape[2..];
        let (rank, alpha) = self.convolutions.filter(|_| kernel == [3, 3]).unwrap_or((self.rank, self.alpha));
        let down = ("down", [&[rank, layer.shape[1]], kernel].concat(), Part::Down(alpha));
        let up = ("up", [vec![layer.shape[0], rank], vec![1; kernel.len()]].concat(), Part::Up);
        [down, up].map(|(factor, shape, part)| Parameter {
            path: format!("{}.{factor}", layer.path),
            is_boosted: self.is_plus && part == Part::Up,
            ..Parameter::new(network, format!("{module}.lora_{factor}.weight"), shape, part)
        })
    }
}

/// One layer of a hypernetwork, by the numbers that A1111 gives its modules.
pub struct Stage {
    pub linear: usize,
    pub is_activated: bool,
    pub norm: Option<usize>,
}

impl Hypernetwork {
    /// Of everything that the UNet attends to.
    pub fn widths(architecture: &Architecture) -> BTreeSet<u32> {
        let transformers = architecture
            .unet
            .blocks()
            .into_iter()
            .filter(|block| matches!(block.kind, BlockKind::Transformer { .. }));
        transformers.map(|block| block.outputs).chain([architecture.unet.cross_attention_dim]).collect()
    }

    /// The numbers also count modules that have no parameters.
    pub fn stages(&self) -> Vec<Stage> {
        let mut next = 0;
        let stage = |layer| {
            let is_activated = self.activation != Nonlinearity::Linear && layer + 1 < self.layers.len();
            let (linear, norm) = (next, next + 1 + usize::from(is_activated));
            next = norm + usize::from(self.layer_norm);
            Stage { linear, is_activated, norm: self.layer_norm.then_some(norm) }
        };
        (1..self.layers.len()).map(stage).collect()
    }

    /// The network for the keys, then that for the values.
    fn pair(&self, width: u32) -> Vec<Parameter> {
        let mut parameters = Vec::new();
        for side in 0..2 {
            let mut add = |module, shape: Vec<u32>, part| {
                let name = |tensor| format!("{width}.{side}.linear.{module}.{tensor}");
                parameters.push(Parameter::new(
                    Network::Unet,
                    name("bias"),
                    shape[..1].into(),
                    Part::HyperBias,
                ));
                parameters.push(Parameter::new(Network::Unet, name("weight"), shape, part));
            };
            for (stage, sides) in self.stages().into_iter().zip(self.layers.windows(2)) {
                let [inputs, outputs] =
                    [sides[0], sides[1]].map(|multiple| ((f64::from(width) * multiple) as u32).max(1));
                add(stage.linear, vec![outputs, inputs], Part::HyperWeight);
                stage.norm.into_iter().for_each(|norm| add(norm, vec![outputs], Part::HyperGain));
            }
        }
        parameters
    }
}
