//! A 16-bit copy of the adapters' factors and gradients. Casting each factor on use, and adding each gradient to the fp32
//! buffer, takes a third of an adapted layer's kernels. With the copy, a whole pass needs five kernels for that.

use std::ops::Range;

use anyhow::Result;
use coord_model::adapter::AdapterKind;
use coord_model::parameters::{Factor, Parameter, ParameterKind, Part};
use tch::{Kind, Tensor};

use crate::parameters::Parameters;
use crate::torch::upload;

pub struct WorkingCopy {
    /// What the networks compute with. A LoRA's `down` factors come first, so those of Q, K and V form one matrix.
    pub parameters: Parameters,
    /// The fp32 values and gradients, viewed as rows that the copy keeps whole.
    master: [Tensor; 2],
    /// The master's row index for each row of the copy, and the inverse permutation. `None` if the order is the same.
    rows: Option<[Tensor; 2]>,
}

impl WorkingCopy {
    pub fn new(master: &Parameters, kind: Kind) -> Result<Self> {
        let (mut ranges, mut width, mut rows) = (Vec::from_iter(master.ranges()), 1, None);
        if master.trainable.lora().is_some_and(|lora| lora.structure.kind == AdapterKind::Lora) {
            ranges.sort_by_key(|(own, _)| {
                !matches!(own.kind, ParameterKind::Factor(Factor { part: Part::Down, .. }))
            });
            width = ranges.iter().map(|(_, range)| range.end - range.start).fold(0, greatest_common_divisor);
            let order = ranges.iter().flat_map(|(_, range)| range.start / width..range.end / width);
            let order = Tensor::from_slice(&Vec::from_iter(order));
            rows = Some([&order, &order.argsort(0, false)].map(|rows| upload(rows, master.values.device())));
        }
        let list: Vec<Parameter> = ranges.iter().map(|&(parameter, _)| parameter.clone()).collect();
        let mut parameters = master.zeros_like(list, kind);
        parameters.allocate_gradient(kind)?;
        Ok(Self {
            parameters,
            master: [&master.values, &master.grad].map(|flat| flat.view([-1, width])),
            rows,
        })
    }

    /// Copies the master's current values, and zeroes the copy's gradients.
    pub fn refresh(&self) {
        let (mut values, master) = (self.parameters.values.view_as(&self.master[0]), &self.master[0]);
        match &self.rows {
            Some([master_rows, _]) => {
                drop(master.to_kind(values.kind()).index_select_out(&values, 0, master_rows))
            }
            None => values.copy_(master),
        }
        let _ = self.parameters.grad.shallow_clone().zero_();
    }

    /// `values` must begin and end with a parameter of the master.
    pub fn add_gradients_to_master(&self, values: Range<i64>) {
        let (master, width) = (&self.master[1], self.master[1].size()[1]);
        let part = |rows: &Tensor| rows.slice(0, values.start / width, values.end / width, 1);
        let (own, mut grad) = (self.parameters.grad.view_as(master), part(master));
        grad += self
            .rows
            .as_ref()
            .map_or_else(|| part(&own), |[_, copy_rows]| own.index_select(0, &part(copy_rows)));
    }
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
