//! A 16-bit copy of a LoRA's factors and gradients. Casting each factor on use, and adding each gradient to the fp32
//! buffer, takes a third of an adapted layer's kernels. With the copy, a whole pass needs five kernels for that.

use anyhow::Result;
use coord_model::parameters::{Parameter, ParameterKind};
use tch::{Kind, Tensor};

use crate::parameters::Parameters;
use crate::torch::upload;

pub struct WorkingCopy {
    /// What the networks compute with. All `down` factors come first, so those of Q, K and V form one matrix.
    pub parameters: Parameters,
    /// The fp32 values and gradients, viewed as rows that each lie within one parameter.
    master: [Tensor; 2],
    /// The master's row index for each row of the copy. `copy_rows` is the inverse permutation.
    master_rows: Tensor,
    copy_rows: Tensor,
}

impl WorkingCopy {
    pub fn new(master: &Parameters, kind: Kind) -> Result<Self> {
        let mut ranges: Vec<_> = master.ranges().collect();
        ranges.sort_by_key(|(parameter, _)| !matches!(parameter.kind, ParameterKind::Down(_)));
        let width = ranges.iter().map(|(_, range)| range.end - range.start).fold(0, greatest_common_divisor);
        let rows = ranges.iter().flat_map(|(_, range)| range.start / width..range.end / width);
        let (rows, device) = (Tensor::from_slice(&Vec::from_iter(rows)), master.values.device());
        let list: Vec<Parameter> = ranges.iter().map(|&(parameter, _)| parameter.clone()).collect();
        let mut parameters = Parameters::zeros(master.trainable.clone(), list, (kind, device));
        parameters.allocate_gradient(kind)?;
        Ok(Self {
            parameters,
            master: [&master.values, &master.grad].map(|flat| flat.view([-1, width])),
            master_rows: upload(&rows, device),
            copy_rows: upload(&rows.argsort(0, false), device),
        })
    }

    /// Copies the master's current values, and zeroes the copy's gradients.
    pub fn refresh(&self) {
        let (values, master) = (&self.parameters.values, &self.master[0]);
        let _ = master.to_kind(values.kind()).index_select_out(&values.view_as(master), 0, &self.master_rows);
        let _ = self.parameters.grad.shallow_clone().zero_();
    }

    pub fn add_gradients_to_master(&self) {
        let mut grad = self.master[1].shallow_clone();
        grad += self.parameters.grad.view_as(&grad).index_select(0, &self.copy_rows);
    }
}

fn greatest_common_divisor(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
