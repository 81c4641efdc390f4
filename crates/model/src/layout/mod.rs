//! The tensors that a job trains, in the order of the trainer's flat buffer. That order is part of the
//! checkpoint format.

mod adapters;

use crate::Component;
use crate::parameters::{Parameter, ParameterKind, Rate, RateSource, TextRates};
use crate::spec::ModelSpec;
use crate::trainable::{Hypernetwork, Nonlinearity, TrainableSpec};

impl TextRates {
    /// The components that train.
    pub(crate) fn with_denoiser(self, spec: &dyn ModelSpec) -> impl Iterator<Item = (Component, RateSource)> {
        let encoders = spec.text_encoders().iter().zip(self.0);
        let trained = encoders.filter_map(|(&component, source)| Some((component, source?)));
        [(spec.denoiser(), RateSource::Main)].into_iter().chain(trained)
    }
}

impl TrainableSpec {
    /// Whether all of a component's weights are parameters.
    pub(crate) fn trains_whole(&self, spec: &dyn ModelSpec, component: Component) -> bool {
        matches!(self, Self::Full { text } if text.with_denoiser(spec).any(|(own, _)| own == component))
    }

    pub fn parameters(&self, spec: &dyn ModelSpec) -> Vec<Parameter> {
        let mut parameters: Vec<_> = match self {
            Self::Nothing => Vec::new(),
            Self::Lora(lora) => {
                lora.adapters(spec).into_iter().flat_map(|adapter| adapter.parameters).collect()
            }
            Self::Full { text } => {
                let weights = |(component, source)| {
                    let tensors = spec.layers(component).into_iter().flat_map(|layer| layer.tensors());
                    tensors.map(move |(name, shape)| {
                        let weight = Parameter::new(component, name, shape, ParameterKind::Weight);
                        Parameter { rate: Rate { source, ..weight.rate }, ..weight }
                    })
                };
                text.with_denoiser(spec).flat_map(weights).collect()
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
        parameters.sort_by_key(|Parameter { rate, .. }| {
            (rate.source, rate.factor.to_bits(), rate.plus_ratio != 1.0, rate.plus_ratio.to_bits())
        });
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
