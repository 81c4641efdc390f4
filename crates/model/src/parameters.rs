//! The tensors that a job trains, in the order of the trainer's flat buffer. That order is part of the
//! checkpoint format.

use crate::Component;
use crate::layer::Layer;
use crate::spec::{LoraFormat, ModelSpec};
use crate::trainable::{Hypernetwork, Lora, Nonlinearity, TrainableSpec};

/// A parameter's role, which decides its initial value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ParameterKind {
    /// A LoRA's `down` factor, with that layer's alpha.
    Down(f64),
    Up,
    /// One of the base model's own weights.
    Weight,
    /// A textual inversion's vectors.
    Vectors,
    HyperWeight,
    HyperNormWeight,
    HyperBias,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub component: Component,
    /// The name under which the trainer loads the parameter.
    pub path: String,
    /// The parameter's name in the exported file.
    pub name: String,
    pub shape: Vec<u32>,
    pub kind: ParameterKind,
    /// Whether LoRA+ raises this parameter's learning rate.
    pub has_lora_plus_rate: bool,
}

impl Parameter {
    fn new(component: Component, name: String, shape: Vec<u32>, kind: ParameterKind) -> Self {
        Self { component, path: name.clone(), name, shape, kind, has_lora_plus_rate: false }
    }

    pub fn count(&self) -> u64 {
        self.shape.iter().map(|&dim| u64::from(dim)).product()
    }

    /// The parameter group, as (text encoder, LoRA+). A group is contiguous and shares a learning rate.
    pub fn group(&self) -> (bool, bool) {
        (self.component.is_text_encoder() && self.kind != ParameterKind::Vectors, self.has_lora_plus_rate)
    }
}

impl TrainableSpec {
    pub fn parameters(&self, spec: &dyn ModelSpec) -> Vec<Parameter> {
        let text_encoders = spec.text_encoders().iter().copied().filter(|_| self.changes_text());
        let components = [spec.denoiser()].into_iter().chain(text_encoders);
        let mut parameters: Vec<_> = match self {
            Self::Nothing => Vec::new(),
            Self::Lora(lora) => {
                let factors = |component| {
                    let modules = spec.lora_modules(component);
                    let adapted = spec.layers(component).into_iter().filter(|layer| self.adapts(layer));
                    adapted.flat_map(move |layer| {
                        lora.factors(component, &layer, &modules[&layer.path][0], spec.lora_format())
                    })
                };
                components.flat_map(factors).collect()
            }
            Self::Full { .. } => {
                let weights = |component| {
                    let tensors = spec.layers(component).into_iter().flat_map(|layer| layer.tensors());
                    tensors.map(move |(name, shape)| {
                        Parameter::new(component, name, shape, ParameterKind::Weight)
                    })
                };
                components.flat_map(weights).collect()
            }
            &Self::Embedding { vectors } => {
                let rows = |(&component, (name, width)): (_, (&str, _))| Parameter {
                    path: Self::VECTORS.into(),
                    ..Parameter::new(component, name.into(), vec![vectors, width], ParameterKind::Vectors)
                };
                spec.text_encoders().iter().zip(spec.embedding_tensors()).map(rows).collect()
            }
            Self::Hypernetwork(config) => spec
                .context_widths()
                .into_iter()
                .flat_map(|width| config.key_value_mlps(spec.denoiser(), width))
                .collect(),
        };
        parameters.sort_by_key(Parameter::group);
        parameters
    }

    /// Whether this is a bias that shifts all keys equally, which softmax ignores. Its gradient is only rounding error,
    /// which differs between devices and which Adam would amplify to full-size updates.
    pub fn is_redundant(&self, parameter: &Parameter) -> bool {
        match (self, &Vec::from_iter(parameter.path.split('.'))[..]) {
            (Self::Full { .. }, [.., "k_proj", "bias"]) => true,
            (Self::Hypernetwork(config), [_, "0", _, module, "bias"]) => {
                let last = config.stages().last().map(|stage| stage.norm.unwrap_or(stage.linear));
                module.parse().ok() == last || config.activation == Nonlinearity::Linear && !config.layer_norm
            }
            _ => false,
        }
    }
}

impl Lora {
    /// The two factors, in kohya's shapes: for a convolution both are 4-D, and only `down` has the kernel's size.
    fn factors(
        &self,
        component: Component,
        layer: &Layer,
        module: &str,
        format: LoraFormat,
    ) -> [Parameter; 2] {
        let kernel = &layer.shape[2..];
        let (rank, alpha) = self.convolutions.filter(|_| kernel == [3, 3]).unwrap_or((self.rank, self.alpha));
        let down = ("down", [&[rank, layer.shape[1]], kernel].concat(), ParameterKind::Down(alpha));
        let up = ("up", [vec![layer.shape[0], rank], vec![1; kernel.len()]].concat(), ParameterKind::Up);
        [down, up].map(|(factor, shape, kind)| Parameter {
            path: format!("{}.{factor}", layer.path),
            has_lora_plus_rate: self.lora_plus && kind == ParameterKind::Up,
            ..Parameter::new(
                component,
                format!("{module}.{}.weight", format.factor_name(kind == ParameterKind::Up)),
                shape,
                kind,
            )
        })
    }
}

impl Hypernetwork {
    /// The parameters of the keys' MLP, then those of the values' MLP.
    fn key_value_mlps(&self, component: Component, width: u32) -> Vec<Parameter> {
        let mut parameters = Vec::new();
        for mlp in 0..2 {
            let mut add = |module, shape: Vec<u32>, kind| {
                let name = |tensor| format!("{width}.{mlp}.linear.{module}.{tensor}");
                parameters.push(Parameter::new(
                    component,
                    name("bias"),
                    shape[..1].into(),
                    ParameterKind::HyperBias,
                ));
                parameters.push(Parameter::new(component, name("weight"), shape, kind));
            };
            for (stage, multiples) in self.stages().into_iter().zip(self.layers.windows(2)) {
                let [inputs, outputs] = [multiples[0], multiples[1]]
                    .map(|multiple| ((f64::from(width) * multiple) as u32).max(1));
                add(stage.linear, vec![outputs, inputs], ParameterKind::HyperWeight);
                stage
                    .norm
                    .into_iter()
                    .for_each(|norm| add(norm, vec![outputs], ParameterKind::HyperNormWeight));
            }
        }
        parameters
    }
}
