//! Hypernetworks, as A1111 implements them.

use anyhow::Result;
use coord_model::trainable::{Hypernetwork, Nonlinearity};
use tch::Tensor;

use super::layers::{LAYER_NORM_EPS, LayerNorm, Linear};
use super::loader::Loader;

/// A residual MLP that transforms the attention context before the key or value projection.
pub struct Mlp {
    stages: Vec<(Linear, Nonlinearity, Option<LayerNorm>)>,
}

impl Mlp {
    pub fn load(loader: Loader, config: &Hypernetwork) -> Result<Self> {
        let module = |number: usize| loader.child(&format!("linear.{number}"));
        let stages = config.stages().into_iter().map(|stage| {
            let norm =
                stage.norm.map(|number| LayerNorm::load(module(number), LAYER_NORM_EPS)).transpose()?;
            Ok((
                Linear::load(module(stage.linear))?,
                if stage.has_activation { config.activation } else { Nonlinearity::Linear },
                norm,
            ))
        });
        Ok(Self { stages: stages.collect::<Result<_>>()? })
    }

    pub fn forward(&self, context: &Tensor) -> Tensor {
        let residual =
            self.stages.iter().fold(context.shallow_clone(), |rows, (linear, activation, norm)| {
                let rows = linear.forward(&rows);
                let rows = match activation {
                    Nonlinearity::Linear => rows,
                    Nonlinearity::Relu => rows.relu(),
                    Nonlinearity::Leakyrelu => rows.leaky_relu(),
                    Nonlinearity::Elu => rows.elu(),
                    Nonlinearity::Swish => rows.hardswish(),
                    Nonlinearity::Tanh => rows.tanh(),
                    Nonlinearity::Sigmoid => rows.sigmoid(),
                    Nonlinearity::Mish => rows.mish(),
                };
                norm.as_ref().map_or_else(|| rows.shallow_clone(), |norm| norm.forward(&rows))
            });
        residual + context
    }
}
