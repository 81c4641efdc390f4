use std::rc::Rc;

use anyhow::{Result, ensure};
use tch::Tensor;

use super::dropout::{Columns, Dropout};
use super::weight::Weight;
use crate::torch::{Factors, project};

/// One layer's low-rank change: `scale * up * down`.
pub(super) struct LoraAdapter {
    pub down: Weight,
    pub up: Weight,
    pub scale: f64,
    pub dropout: Rc<Dropout>,
    pub columns: Columns,
}

impl LoraAdapter {
    pub fn add_to_image(&self, output: Tensor, x: &Tensor, stride: i64, padding: i64) -> Tensor {
        let mut narrow = x.conv2d(&self.down.get(), None::<&Tensor>, [stride; 2], [padding; 2], [1, 1], 1);
        if self.scale != 1.0 {
            narrow *= self.scale;
        }
        if let Some(mask) = self.dropout.mask(self.columns, 1, &narrow.size()) {
            narrow *= mask;
        }
        narrow.conv2d(&self.up.get(), None::<&Tensor>, [1, 1], [0, 0], [1, 1], 1) + output
    }
}

/// The adapters of linear layers that take the same rows, and whose outputs lie side by side.
pub(super) struct RowAdapters {
    factors: Factors,
    count: i64,
    dropout: Rc<Dropout>,
    /// The first adapter's. The others were added to `dropout` right after it.
    columns: Columns,
}

impl RowAdapters {
    pub fn join(adapters: Vec<LoraAdapter>) -> Result<Option<Self>> {
        let Some(first) = adapters.first() else { return Ok(None) };
        let batch = |part: fn(&LoraAdapter) -> Tensor| {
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
        Ok(Some(Self { factors, dropout, count: adapters.len() as i64, columns: first.columns }))
    }

    /// The answer to `rows` of the frozen layers and their adapters together.
    pub fn project(&self, rows: &Tensor, frozen: (&Tensor, Option<&Tensor>)) -> Tensor {
        let ranks = self.count * self.factors.up.size().pop().unwrap_or_default();
        let mask = self.dropout.mask(self.columns, self.count, &[rows.size()[0], ranks]);
        project(rows, frozen, &self.factors, mask.as_ref())
    }
}

/// Matrices that lie evenly spaced in a flat buffer, as one view of it.
fn as_batch(mut matrices: Vec<Tensor>) -> Result<Tensor> {
    let place = |matrix: &Tensor| (matrix.data_ptr().addr() / matrix.kind().elt_size_in_bytes()) as i64;
    let gaps: Vec<_> = matrices.windows(2).map(|pair| place(&pair[1]) - place(&pair[0])).collect();
    let (count, first) = (matrices.len() as i64, matrices.swap_remove(0));
    let Some(&gap) = gaps.first() else { return Ok(first) };
    ensure!(gap > 0 && gaps.iter().all(|&other| other == gap), "the adapters of one input are not in a row");
    let (rows, columns) = first.size2()?;
    Ok(first.as_strided([count, rows, columns], [gap, columns, 1], None))
}
