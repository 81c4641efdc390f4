use std::cell::RefCell;
use std::rc::Rc;

use coord_job::settings::Lora;
use coord_job::{Purpose, Randomness};
use tch::Tensor;

use super::weight::Weight;

/// One layer's low-rank change: `scale * up * down`.
pub(super) struct Adapter {
    pub down: Weight,
    pub up: Weight,
    pub scale: f64,
    pub name: String,
    pub dropout: Rc<Dropout>,
}

impl Adapter {
    fn between(&self, mut narrow: Tensor) -> Tensor {
        if self.scale != 1.0 {
            narrow *= self.scale;
        }
        self.dropout.apply(&self.name, narrow)
    }

    /// Adds its part to `output`, the frozen layer's answer to `rows`.
    pub fn add_to_rows(&self, mut output: Tensor, rows: &Tensor) -> Tensor {
        output.addmm_(&self.between(rows.mm(&self.down.matrix().tr())), &self.up.matrix().tr())
    }

    pub fn add_to_picture(&self, output: Tensor, x: &Tensor, stride: i64, padding: i64) -> Tensor {
        let narrow = x.conv2d(&self.down.get(), None::<&Tensor>, [stride; 2], [padding; 2], [1, 1], 1);
        self.between(narrow).conv2d(&self.up.get(), None::<&Tensor>, [1, 1], [0, 0], [1, 1], 1) + output
    }
}

/// Each picture has masks of its own, made on the host from its slot's randomness. They are the same
/// whoever computes it, beside whichever others, and when a segment is run again.
#[derive(Default)]
pub struct Dropout {
    /// Of single values, of whole ranks, and of whole layers.
    chances: [f32; 3],
    /// Those of the pass in progress; none outside training.
    pictures: RefCell<Vec<Randomness>>,
}

impl Dropout {
    pub fn new(lora: &Lora) -> Self {
        let chances =
            [lora.dropout, lora.rank_dropout, lora.module_dropout].map(|chance| chance.get() as f32);
        Self { chances, pictures: RefCell::default() }
    }

    pub fn set_pictures(&self, pictures: impl Iterator<Item = Randomness>) {
        self.pictures.replace(pictures.filter(|_| self.chances != [0.0; 3]).collect());
    }

    pub fn is_active(&self) -> bool {
        !self.pictures.borrow().is_empty()
    }

    /// `narrow` has its pictures one after another along its first side, and its ranks along its second.
    fn apply(&self, layer: &str, narrow: Tensor) -> Tensor {
        let (pictures, [of_value, of_rank, of_layer]) = (self.pictures.borrow(), self.chances);
        if pictures.is_empty() {
            return narrow;
        }
        let size = narrow.size();
        let (ranks, each) = (size[1] as usize, narrow.numel() / pictures.len());
        let run = size[2..].iter().product::<i64>() as usize;
        let mut mask = Vec::with_capacity(narrow.numel());
        for picture in pictures.iter() {
            let mut draws = picture.within(layer).fractions(Purpose::Dropout);
            let mut keeps = |chance: f32| f32::from(chance == 0.0 || draws.next() >= Some(chance));
            // As in kohya's trainer, a layer that is kept is not scaled up.
            let gain = keeps(of_layer) / (1.0 - of_rank) / (1.0 - of_value);
            let gains: Vec<_> = (0..ranks).map(|_| gain * keeps(of_rank)).collect();
            mask.extend((0..each).map(|at| gains[at / run % ranks] * keeps(of_value)));
        }
        let kind = narrow.kind();
        Tensor::from_slice(&mask).view(&size[..]).to_device(narrow.device()).to_kind(kind) * narrow
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;

    #[test]
    fn each_kind_drops_its_own_unit_as_often_as_asked() {
        let masked = |chances| {
            let dropout = Dropout { chances, ..Default::default() };
            dropout.set_pictures((0..2000).map(|turn| Randomness::new(1, "", turn)));
            dropout.apply("layer", Tensor::ones([2000 * 3, 4], tch::kind::FLOAT_CPU)).view([2000, 3, 4])
        };
        let varies = |mask: &Tensor, side: i64| !mask.amax(side, false).equal(&mask.amin(side, false));
        let cases = [
            ([0.25, 0.0, 0.0], [true, true], 1.0),
            ([0.0, 0.25, 0.0], [false, true], 1.0),
            ([0.0, 0.0, 0.25], [false, false], 0.75),
        ];
        for (chances, along, mean) in cases {
            let mask = masked(chances);
            assert_eq!([varies(&mask, 1), varies(&mask, 2)], along);
            assert!((mask.eq(0).to_kind(Kind::Float).mean(None).double_value(&[]) - 0.25).abs() < 0.03);
            assert!((mask.mean(None).double_value(&[]) - mean).abs() < 0.03);
        }
    }
}
