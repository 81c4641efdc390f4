//! An adapter's three kinds of dropout: of elements, of ranks and of whole modules.
//!
//! An image's masks depend only on its slot's randomness. They are the same on every device, in any micro-batch, and
//! when gradient checkpointing recomputes a block.
//!
//! The host samples a few numbers per image and layer, and uploads them once per pass. The device computes the element
//! masks by multiply-shift hashing (Dietzfelbinger et al., "A reliable randomized algorithm for the closest-pair
//! problem", 1997): it multiplies a fixed table of random integers by an odd key, and compares the wrapped products
//! with a threshold.

use std::cell::RefCell;

use coord_job::settings::Lora;
use coord_job::{Purpose, Randomness};
use coord_model::adapter::AdapterKind;
use tch::{Device, Tensor};

use super::Placement;
use crate::torch::upload;

pub struct Dropout {
    /// The probabilities of element, rank and module dropout.
    probabilities: [f32; 3],
    /// What rank dropout means for a LoKr or a LoHa: the probability of dropping one of the change's output channels.
    channel_probability: f32,
    placement: Placement,
    /// Every adapted layer's name and rank.
    layers: RefCell<Vec<(String, i64)>>,
    /// The random integers to hash. It grows to the size of the largest mask for one image and layer.
    table: RefCell<Tensor>,
    /// Set only during a training pass.
    mask_inputs: RefCell<Option<MaskInputs>>,
}

/// The random values of one pass. Both tensors have one row per image.
struct MaskInputs {
    /// One column per rank of each layer: zero if the rank is dropped, and otherwise its scale.
    scales: Tensor,
    /// One hash key per layer.
    keys: Tensor,
}

/// A layer's columns in [`MaskInputs`].
#[derive(Clone, Copy)]
pub(super) struct Columns {
    key: i64,
    first_scale: i64,
    ranks: i64,
}

impl Dropout {
    pub fn new(lora: &Lora, placement: Placement) -> Self {
        let [element, rank, module] = [lora.dropout, lora.rank_dropout, lora.module_dropout]
            .map(|probability| probability.get() as f32);
        match lora.kind {
            AdapterKind::Lora => Self::with([element, rank, module], placement),
            _ => Self { channel_probability: rank, ..Self::with([0.0, 0.0, module], placement) },
        }
    }

    fn with(probabilities: [f32; 3], placement: Placement) -> Self {
        let table = Tensor::from_slice::<i32>(&[]).into();
        Self {
            probabilities,
            channel_probability: 0.0,
            placement,
            layers: RefCell::default(),
            table,
            mask_inputs: RefCell::default(),
        }
    }

    pub(super) fn add_layer(&self, name: &str, ranks: i64) -> Columns {
        let mut layers = self.layers.borrow_mut();
        let columns = Columns {
            key: layers.len() as i64,
            first_scale: layers.iter().map(|layer| layer.1).sum(),
            ranks,
        };
        layers.push((name.to_owned(), ranks));
        columns
    }

    /// The images' random values for [`Self::begin_pass`], unless nothing is ever dropped.
    pub fn inputs(&self, images: &[Randomness]) -> Option<[Tensor; 2]> {
        let (layers, [element_p, rank_p, module_p]) = (self.layers.borrow(), self.probabilities);
        if self.probabilities == [0.0; 3] && self.channel_probability == 0.0 || layers.is_empty() {
            return None;
        }
        let (mut scales, mut keys) = (Vec::new(), Vec::new());
        for image in images {
            for (name, ranks) in layers.iter() {
                let randomness = image.within(name);
                let mut fractions = randomness.fractions(Purpose::Dropout);
                let mut keeps =
                    |probability: f32| f32::from(probability == 0.0 || fractions.next() >= Some(probability));
                // As in kohya's trainer, a layer that is kept is not scaled up.
                let scale = keeps(module_p) / (1.0 - rank_p) / (1.0 - element_p);
                scales.extend((0..*ranks).map(|_| scale * keeps(rank_p)));
                keys.extend(randomness.integers(Purpose::DropoutHash).take(1).map(|key| key | 1));
            }
        }
        let rows = [images.len() as i64, -1];
        let keys = upload(&Tensor::from_slice(&keys).view(rows), self.placement.device);
        Some([self.placement.put(&Tensor::from_slice(&scales).view(rows)), keys])
    }

    pub fn begin_pass(&self, inputs: Option<[Tensor; 2]>) {
        self.mask_inputs.replace(inputs.map(|[scales, keys]| MaskInputs { scales, keys }));
    }

    pub fn end_pass(&self) {
        self.mask_inputs.take();
    }

    pub fn is_active(&self) -> bool {
        self.mask_inputs.borrow().is_some()
    }

    /// The mask of `layers` consecutive layers from `first`, or `None` if nothing is dropped. Dimension 0 of `size`
    /// spans the images, and dimension 1 the layers' ranks.
    pub(super) fn mask(&self, first: Columns, layers: i64, size: &[i64]) -> Option<Tensor> {
        let mask_inputs = self.mask_inputs.borrow();
        let MaskInputs { scales, keys } = mask_inputs.as_ref()?;
        let (images, ranks) = (keys.size()[0], first.ranks);
        let (rows, pixels) = (size[0] / images, size[2..].iter().product::<i64>());
        let scales = scales.narrow(1, first.first_scale, layers * ranks).view([images, 1, layers, ranks, 1]);
        let mask = match self.probabilities[0] {
            0.0 => scales.expand([images, rows, layers, ranks, pixels], false),
            probability => {
                let table = self.table(rows * ranks * pixels).view([1, rows, 1, ranks, pixels]);
                let keys = keys.narrow(1, first.key, layers).view([images, 1, layers, 1, 1]);
                is_kept(&table, &keys, probability) * scales
            }
        };
        Some(mask.reshape(size))
    }

    /// For each image, the mask of the output channels of a layer that was added with one rank. As in LyCORIS, the channels
    /// that are kept are not scaled up.
    pub(super) fn channel_mask(&self, layer: Columns, channels: i64) -> Option<Tensor> {
        let mask_inputs = self.mask_inputs.borrow();
        let MaskInputs { scales, keys } = mask_inputs.as_ref()?;
        let scales = scales.narrow(1, layer.first_scale, 1);
        Some(match self.channel_probability {
            0.0 => scales.expand([-1, channels], false),
            probability => {
                is_kept(&self.table(channels), &keys.narrow(1, layer.key, 1), probability) * scales
            }
        })
    }

    /// A longer table may replace this one, so whatever records its address must keep it.
    pub fn current_table(&self) -> Tensor {
        self.table.borrow().shallow_clone()
    }

    fn table(&self, length: i64) -> Tensor {
        let mut table = self.table.borrow_mut();
        if table.size()[0] < length {
            *table = hash_table(length, self.placement.device);
        }
        table.narrow(0, 0, length)
    }
}

/// Returns `length` fixed random integers. A shorter table is a prefix of a longer one.
pub fn hash_table(length: i64, device: Device) -> Tensor {
    let integers = Randomness::new(0, "dropout", 0).integers(Purpose::DropoutHash).take(length as usize);
    upload(&Tensor::from_slice(&Vec::from_iter(integers)), device)
}

pub fn is_kept(table: &Tensor, keys: &Tensor, probability: f32) -> Tensor {
    let threshold = i64::from(i32::MIN) + (f64::from(probability) * f64::from(u32::MAX)) as i64;
    (table * keys).ge(threshold)
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;

    /// Begins a pass with two layers of rank 4, and one image for each of `turns`.
    fn in_pass(probabilities: [f32; 3], turns: std::ops::Range<u64>) -> (Dropout, [Columns; 2]) {
        let dropout = Dropout::with(probabilities, Placement::plain(Device::Cpu));
        let layers = ["first", "second"].map(|name| dropout.add_layer(name, 4));
        dropout.begin_pass(dropout.inputs(&Vec::from_iter(turns.map(|turn| Randomness::new(1, "", turn)))));
        (dropout, layers)
    }

    fn mean(tensor: &Tensor) -> f64 {
        tensor.mean(Kind::Double).double_value(&[])
    }

    #[test]
    fn each_dropout_drops_its_unit_with_the_given_probability() {
        let varies = |mask: &Tensor, dim: i64| !mask.amax(dim, false).equal(&mask.amin(dim, false));
        let cases = [
            ([0.25, 0.0, 0.0], [true, true], 1.0),
            ([0.0, 0.25, 0.0], [false, true], 1.0),
            ([0.0, 0.0, 0.25], [false, false], 0.75),
        ];
        for (probabilities, along, expected) in cases {
            let (dropout, [layer, _]) = in_pass(probabilities, 0..2000);
            let mask = dropout.mask(layer, 1, &[2000 * 3, 4]).unwrap().view([2000, 3, 4]);
            assert_eq!([varies(&mask, 1), varies(&mask, 2)], along);
            assert!((mean(&mask.eq(0)) - 0.25).abs() < 0.03);
            assert!((mean(&mask) - expected).abs() < 0.03);
        }
    }

    #[test]
    fn a_lokr_drops_channels_for_each_image_and_does_not_scale_the_others() {
        let lora =
            serde_json::from_str(r#"{"kind": "lokr", "rank_dropout": 0.25, "module_dropout": 0.5}"#).unwrap();
        let dropout = Dropout::new(&lora, Placement::plain(Device::Cpu));
        let layer = dropout.add_layer("only", 1);
        dropout
            .begin_pass(dropout.inputs(&Vec::from_iter((0..2000).map(|turn| Randomness::new(1, "", turn)))));
        let mask = dropout.channel_mask(layer, 64).unwrap();
        assert!((mean(&mask.amax(1, false)) - 0.5).abs() < 0.03 && mean(&mask.max()) == 1.0);
        assert!((mean(&mask) / mean(&mask.amax(1, false)) - 0.75).abs() < 0.01);
    }

    #[test]
    fn the_masks_of_different_images_and_layers_are_independent() {
        let (dropout, [first, _]) = in_pass([0.25, 0.0, 0.0], 0..16);
        let mask = dropout.mask(first, 2, &[16 * 10_000, 8]).unwrap().view([16, 10_000, 2, 4]);
        let dropped = mask.transpose(1, 2).reshape([32, -1]).eq(0).to_kind(Kind::Float);
        // The standard deviation of a correlation over 40,000 values is 0.005.
        let correlations = dropped.corrcoef() - Tensor::eye(32, tch::kind::FLOAT_CPU);
        assert!(correlations.abs().max().double_value(&[]) < 0.025);
    }

    #[test]
    fn a_mask_does_not_depend_on_other_images_or_layers() {
        let (together, [first, _]) = in_pass([0.2; 3], 0..8);
        drop(together.mask(first, 1, &[8, 4, 30, 30]));
        let of_second = together.mask(first, 2, &[8 * 50, 8]).unwrap().narrow(1, 4, 4);
        assert!(of_second.count_nonzero(None).int64_value(&[]) > 0);
        for image in 0..8 {
            let (alone, [_, second]) = in_pass([0.2; 3], image..image + 1);
            assert_eq!(of_second.narrow(0, image as i64 * 50, 50), alone.mask(second, 1, &[50, 4]).unwrap());
        }
    }
}
