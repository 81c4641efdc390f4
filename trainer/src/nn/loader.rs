use std::rc::Rc;

use anyhow::{Context, Result};
use coord_job::settings::FrozenWeights;
use coord_model::blocks::join;
use coord_model::trainable::{Parameter, Part, TrainableSpec};
use coord_model::{Model, Network, TensorInfo, Weights};
use tch::{Device, Kind, Tensor};

use super::AttentionKernel;
use super::dropout::Dropout;
use super::hypernetwork::Mlp;
use super::lora::LoraAdapter;
use super::stored::{read_named, read_onto};
use super::weight::Weight;
use crate::parameters::Parameters;
use crate::torch::upload;

/// Where and how a network runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub device: Device,
    pub compute: Kind,
    pub rounding: FrozenWeights,
    /// Leave 8- and 16-bit weights as they are, and widen each only while it is used.
    pub narrow_weights: bool,
    pub attention: AttentionKernel,
    /// Compute with one 16-bit copy of all the parameters, instead of converting each where it is used.
    pub working_copy: bool,
}

impl Placement {
    pub fn plain(device: Device) -> Self {
        Self {
            device,
            compute: Kind::Float,
            rounding: FrozenWeights::Saved,
            narrow_weights: false,
            attention: AttentionKernel::Fused,
            working_copy: false,
        }
    }

    pub fn put(&self, tensor: &Tensor) -> Tensor {
        upload(&tensor.to_kind(self.compute), self.device)
    }
}

/// A position among a network's weights.
#[derive(Clone)]
pub struct Loader<'a> {
    weights: &'a Weights,
    network: Network,
    training: Option<(&'a Parameters, &'a Rc<Dropout>)>,
    pub(super) placement: Placement,
    path: String,
}

impl<'a> Loader<'a> {
    pub fn new(model: &'a Model, network: Network, placement: Placement) -> Self {
        Self { weights: model.weights(network), network, training: None, placement, path: String::new() }
    }

    pub fn training(self, parameters: &'a Parameters, dropout: &'a Rc<Dropout>) -> Self {
        Self { training: Some((parameters, dropout)), ..self }
    }

    pub(super) fn at(&self, name: &str) -> Self {
        Self { path: join(&self.path, name), ..self.clone() }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.weights.info(&join(&self.path, name)).is_some() || self.parameter(name).is_some()
    }

    /// Whether anything from here down trains.
    pub(super) fn trains(&self) -> bool {
        let is_within = |path: &str| {
            self.path.is_empty() || path.strip_prefix(&self.path).is_some_and(|rest| rest.starts_with('.'))
        };
        let mut list = self.training.iter().flat_map(|(parameters, _)| &parameters.list);
        list.any(|parameter| parameter.network == self.network && is_within(&parameter.path))
    }

    pub(super) fn parameter(&self, name: &str) -> Option<(&'a Parameter, Weight)> {
        let (parameter, leaf) = self.training?.0.leaf(self.network, join(&self.path, name))?;
        Some((parameter, Weight::whole(leaf, self.placement.compute)))
    }

    pub(super) fn adapter(&self) -> Option<LoraAdapter> {
        let ((parameter, down), (_, up)) = self.parameter("down").zip(self.parameter("up"))?;
        let Part::Down(alpha) = parameter.part else { return None };
        let (rank, dropout) = (parameter.shape[0], self.training?.1.clone());
        let columns = dropout.add_layer(&parameter.name, rank.into());
        Some(LoraAdapter { down, up, scale: alpha / f64::from(rank), dropout, columns })
    }

    /// For the keys and for the values, of whatever the layer `to_keys` takes.
    pub(super) fn hypernetwork(&self, to_keys: &str) -> Result<Option<[Mlp; 2]>> {
        match self.training.map(|(parameters, _)| &parameters.trainable) {
            Some(TrainableSpec::Hypernetwork(shape)) if self.network == Network::Unet => {
                let weight = self.weights.info(&join(&self.at(to_keys).path, "weight"));
                let width = weight.and_then(|info| info.shape.get(1)).context("the model lacks a layer")?;
                let side = |side| Mlp::load(Self { path: format!("{width}.{side}"), ..self.clone() }, shape);
                Ok(Some([side(0)?, side(1)?]))
            }
            _ => Ok(None),
        }
    }

    /// A bias or a gain, which is never rounded.
    pub(super) fn small(&self, name: &str) -> Result<Weight> {
        let Placement { device, compute, .. } = self.placement;
        self.weight_or(name, |saved| Ok(Weight::whole(read_onto(saved, compute, device)?, compute)))
    }

    pub(super) fn large(&self, name: &str) -> Result<Weight> {
        self.weight_or(name, |saved| Weight::frozen(saved, self.placement))
    }

    fn weight_or(&self, name: &str, freeze: impl FnOnce(&TensorInfo) -> Result<Weight>) -> Result<Weight> {
        self.parameter(name).map_or_else(
            || read_named(self.weights, &join(&self.path, name), freeze),
            |(_, trained)| Ok(trained),
        )
    }
}
