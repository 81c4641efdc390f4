//! The parameters that train, as views into one flat fp32 buffer. Their gradients add up in a
//! second buffer of the same layout, so reducing, clipping and updating each see one tensor.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use coord_job::{Purpose, Randomness};
use coord_model::{AdaptedLayer, Network};
use tch::{Device, Kind, Tensor};

use crate::torch::set_gradient;

/// One layer's low-rank change: `scale * up * down`.
pub struct Adapter {
    pub down: Tensor,
    pub up: Tensor,
    scale: f64,
}

impl Adapter {
    /// Adds its part to `output`, the frozen layer's answer to `rows`.
    pub fn add_to(&self, mut output: Tensor, rows: &Tensor) -> Tensor {
        let kind = output.kind();
        let transposed =
            |factor: &Tensor| if kind == Kind::Float { factor.tr() } else { factor.to_kind(kind).tr() };
        let mut narrow = rows.mm(&transposed(&self.down));
        if self.scale != 1.0 {
            narrow *= self.scale;
        }
        output.addmm_(&narrow, &transposed(&self.up))
    }
}

pub struct Adapters {
    pub parameters: Tensor,
    /// The sum of the gradients of this worker's slots.
    pub sum: Tensor,
    pub layers: Vec<AdaptedLayer>,
    pub alpha: f64,
    by_path: HashMap<String, Adapter>,
}

impl Adapters {
    /// Starts as kohya's and PEFT's do: `down` uniform within 1/sqrt(inputs), `up` zero.
    pub fn new(layers: Vec<AdaptedLayer>, alpha: f64, seed: u64, device: Device) -> Result<Self> {
        let count: u64 = layers.iter().map(AdaptedLayer::parameters).sum();
        let [parameters, sum] = [(); 2].map(|()| Tensor::zeros([count as i64], (Kind::Float, device)));
        let mut by_path = HashMap::new();
        for (layer, ([mut down, up], gradients)) in
            layers.iter().zip(factors(&layers, &parameters).zip(factors(&layers, &sum)))
        {
            let bound = (layer.inputs() as f32).sqrt().recip();
            let start = Randomness::new(seed, &layer.kohya_name(), 0).uniform(
                Purpose::Initialization,
                down.numel(),
                bound,
            );
            down.copy_(&Tensor::from_slice(&start).view_as(&down));
            let [down, up] = [down, up].map(|view| view.detach().set_requires_grad(true));
            set_gradient(&down, &gradients[0])?;
            set_gradient(&up, &gradients[1])?;
            by_path
                .insert(layer.layer.path.clone(), Adapter { down, up, scale: alpha / f64::from(layer.rank) });
        }
        Ok(Self { parameters, sum, layers, alpha, by_path })
    }

    /// The UNet's paths and the text encoder's have no prefix in common.
    pub fn adapter(&self, path: &str) -> Option<Adapter> {
        let Adapter { down, up, scale } = self.by_path.get(path)?;
        Some(Adapter { down: down.shallow_clone(), up: up.shallow_clone(), scale: *scale })
    }

    /// The part of the flat buffers that belongs to a network.
    pub fn range(&self, network: Network) -> Range<i64> {
        let size = |layer: &AdaptedLayer| layer.parameters() as i64;
        let start: i64 = self.layers.iter().take_while(|layer| layer.network != network).map(size).sum();
        start..start + self.layers.iter().filter(|layer| layer.network == network).map(size).sum::<i64>()
    }

    /// Every layer's `down` and `up` within `flat`, under their names and in their shapes in kohya's format.
    pub fn named(&self, flat: &Tensor) -> Vec<(String, Tensor)> {
        let name = |(layer, views): (&AdaptedLayer, [Tensor; 2])| {
            let module = layer.kohya_name();
            let parts = ["down", "up"].into_iter().zip(views).zip(layer.kohya_shapes());
            parts.map(move |((part, view), shape)| {
                let shape: Vec<_> = shape.into_iter().map(i64::from).collect();
                (format!("{module}.lora_{part}.weight"), view.view(&shape[..]))
            })
        };
        self.layers.iter().zip(factors(&self.layers, flat)).flat_map(name).collect()
    }
}

fn factors<'a>(layers: &'a [AdaptedLayer], flat: &'a Tensor) -> impl Iterator<Item = [Tensor; 2]> + 'a {
    let mut offset = 0;
    layers.iter().map(move |layer| {
        [[layer.rank, layer.inputs()], [layer.outputs(), layer.rank]].map(|shape| {
            let [rows, columns] = shape.map(i64::from);
            offset += rows * columns;
            flat.narrow(0, offset - rows * columns, rows * columns).view([rows, columns])
        })
    })
}
