use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use coord_job::settings::Lora;
use coord_job::{Purpose, Randomness};
use tch::Tensor;

use super::weight::Weight;
use crate::torch::{Factors, project, upload};

/// One layer's low-rank change: `scale * up * down`.
pub(super) struct Adapter {
    pub down: Weight,
    pub up: Weight,
    pub scale: f64,
    pub name: String,
    pub dropout: Rc<Dropout>,
}

impl Adapter {
    pub fn add_to_picture(&self, output: Tensor, x: &Tensor, stride: i64, padding: i64) -> Tensor {
        let mut narrow = x.conv2d(&self.down.get(), None::<&Tensor>, [stride; 2], [padding; 2], [1, 1], 1);
        if self.scale != 1.0 {
            narrow *= self.scale;
        }
        if self.dropout.is_active() {
            narrow =
                upload(&self.dropout.mask(&self.name, &narrow.size()).to_kind(x.kind()), x.device()) * narrow;
        }
        narrow.conv2d(&self.up.get(), None::<&Tensor>, [1, 1], [0, 0], [1, 1], 1) + output
    }
}

/// The adapters of linear layers that take the same rows, and whose outputs lie side by side.
pub(super) struct RowAdapters {
    factors: Factors,
    names: Vec<String>,
    dropout: Rc<Dropout>,
}

impl RowAdapters {
    pub fn join(adapters: Vec<Adapter>) -> Result<Option<Self>> {
        let Some(first) = adapters.first() else { return Ok(None) };
        let batch = |part: fn(&Adapter) -> Tensor| {
            as_batch(Vec::from_iter(adapters.iter().map(|adapter| part(adapter).flatten(1, -1))))
        };
        let factors = Factors {
            down: batch(|adapter| adapter.down.leaf().detach())?,
            up: batch(|adapter| adapter.up.leaf().detach())?,
            down_sum: batch(|adapter| adapter.down.leaf().grad())?,
            up_sum: batch(|adapter| adapter.up.leaf().grad())?,
            scale: first.scale,
        };
        let dropout = first.dropout.clone();
        Ok(Some(Self { factors, dropout, names: adapters.into_iter().map(|adapter| adapter.name).collect() }))
    }

    /// The answer to `rows` of the frozen layers and their adapters together.
    pub fn project(&self, rows: &Tensor, frozen: (&Tensor, Option<&Tensor>)) -> Tensor {
        let mask = self.dropout.is_active().then(|| {
            let ranks = self.factors.up.size().pop().unwrap_or_default();
            let masks = self.names.iter().map(|name| self.dropout.mask(name, &[rows.size()[0], ranks]));
            upload(&Tensor::cat(&Vec::from_iter(masks), 1).to_kind(rows.kind()), rows.device())
        });
        project(rows, frozen, &self.factors, mask.as_ref())
    }
}

/// Matrices that lie evenly spaced in a flat buffer, as one view of it.
fn as_batch(mut matrices: Vec<Tensor>) -> Result<Tensor> {
    let place = |matrix: &Tensor| (matrix.data_ptr().addr() / size_of::<f32>()) as i64;
    let gaps: Vec<_> = matrices.windows(2).map(|pair| place(&pair[1]) - place(&pair[0])).collect();
    let (count, first) = (matrices.len() as i64, matrices.swap_remove(0));
    let Some(&gap) = gaps.first() else { return Ok(first) };
    ensure!(gap > 0 && gaps.iter().all(|&other| other == gap), "the adapters of one input are not in a row");
    let (rows, columns) = first.size2()?;
    Ok(first.as_strided([count, rows, columns], [gap, columns, 1], None))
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

    /// The pictures lie one after another along the first side, and the ranks along the second.
    fn mask(&self, layer: &str, size: &[i64]) -> Tensor {
        let (pictures, [of_value, of_rank, of_layer]) = (self.pictures.borrow(), self.chances);
        let count = size.iter().product::<i64>() as usize;
        let (ranks, each) = (size[1] as usize, count / pictures.len());
        let run = size[2..].iter().product::<i64>() as usize;
        let mut mask = Vec::with_capacity(count);
        for picture in pictures.iter() {
            let mut draws = picture.within(layer).fractions(Purpose::Dropout);
            let mut keeps = |chance: f32| f32::from(chance == 0.0 || draws.next() >= Some(chance));
            // As in kohya's trainer, a layer that is kept is not scaled up.
            let gain = keeps(of_layer) / (1.0 - of_rank) / (1.0 - of_value);
            let gains: Vec<_> = (0..ranks).map(|_| gain * keeps(of_rank)).collect();
            mask.extend((0..each).map(|at| gains[at / run % ranks] * keeps(of_value)));
        }
        Tensor::from_slice(&mask).view(size)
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
            dropout.mask("layer", &[2000 * 3, 4]).view([2000, 3, 4])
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
