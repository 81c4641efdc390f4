//! Adapters: trainable updates to a frozen layer, one module for each kind.

mod change;
mod dora;
mod loha;
mod lokr;
mod lora;
mod product;
mod strength;

use std::rc::Rc;

use anyhow::{Context, Result};
pub use change::Change;
use coord_model::adapter::{AdapterKind, LayerAdapter};
use coord_model::parameters::ParameterKind;
pub use dora::merged_norms;
pub use lora::can_fuse;
pub use product::{ConvParams, Product};
pub use strength::Strength;
use tch::Tensor;

use super::Loader;
use super::dropout::{Columns, Dropout};
use super::weight::{BaseWeight, Dense};

/// A frozen layer, as its adapter sees it.
#[derive(Clone, Copy)]
pub struct Frozen<'a> {
    pub weight: &'a Rc<dyn BaseWeight>,
    pub bias: Option<&'a Tensor>,
    pub product: Product,
}

impl Frozen<'_> {
    pub fn forward(self, x: &Tensor) -> Tensor {
        match self.product {
            Product::Linear => self.weight.linear(x, self.bias),
            Product::Conv(params) => self.weight.convolve(x, self.bias, params),
        }
    }
}

/// An adapter computes its whole layer, so that it can rescale the frozen output or fuse both into one operation.
pub trait Adapter {
    fn forward(&self, frozen: Frozen, x: &Tensor) -> Tensor;
}

/// One layer's adapter, with its parameters in the order of `adapter.parameters`.
struct Factors {
    adapter: LayerAdapter,
    tensors: Vec<Dense>,
    dropout: Rc<Dropout>,
    columns: Columns,
}

impl Factors {
    fn load(loader: &Loader) -> Option<Rc<Self>> {
        let ((adapter, tensors), dropout) = (loader.adapter()?, loader.dropout()?.clone());
        let ranks = if adapter.kind == AdapterKind::Lora { adapter.rank } else { 1 };
        let columns = dropout.add_layer(&adapter.parameters[0].name, ranks.into());
        Some(Rc::new(Self { adapter: adapter.clone(), tensors, dropout, columns }))
    }

    fn note_use(&self) {
        self.tensors.iter().for_each(Dense::note_use);
    }

    fn change(&self) -> Change {
        Change::new(&self.adapter, &[], |index| self.tensors[index].dequantize())
    }

    /// Adds the output of a LoKr's or a LoHa's change to the frozen layer's, without the channels that are dropped.
    fn add_output(&self, frozen: Tensor, changed: Tensor, product: Product) -> Tensor {
        let channels = frozen.size()[1];
        let Some(mask) = self.dropout.channel_mask(self.columns, channels) else { return frozen + changed };
        let mask = match product {
            Product::Linear => mask.unsqueeze(1),
            Product::Conv(_) => mask.view([-1, 1, channels, 1, 1]),
        };
        frozen + (changed.unflatten(0, [mask.size()[0], -1]) * mask).flatten(0, 1)
    }
}

/// Loads the adapter of one layer, or of several that [`can_fuse`]. Returns `None` if the job does not adapt them.
pub(super) fn load(layers: &[Loader], product: Product) -> Result<Option<Box<dyn Adapter>>> {
    let all = Vec::from_iter(layers.iter().filter_map(Factors::load));
    let Some(factors) = all.first().cloned() else { return Ok(None) };
    let inner: Box<dyn Adapter> = match (factors.adapter.kind, product) {
        (AdapterKind::Lora, Product::Linear) => {
            Box::new(lora::FusedLora::new(&all).context("the fused layers' adapters are not evenly spaced")?)
        }
        (AdapterKind::Lora, Product::Conv(_)) => Box::new(lora::Locon(factors.clone())),
        (AdapterKind::Lokr, _) => Box::new(lokr::Lokr(factors.clone())),
        (AdapterKind::Loha, _) => Box::new(loha::Loha(factors.clone())),
    };
    let whole = match factors.adapter.index_of(ParameterKind::Magnitude) {
        Some(magnitude) => Box::new(dora::Dora::new(inner, factors, magnitude)),
        None => inner,
    };
    Ok(Some(Box::new(strength::Scaled(whole, layers[0].strength.clone()))))
}
