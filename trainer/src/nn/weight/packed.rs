//! A frozen weight that stays in its stored format. It is decoded for each product, and again in the backward pass.

use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::BaseWeight;
use crate::nn::adapter::ConvParams;
use crate::quantized::{Format, Packed};
use crate::torch::{InputGradient, Operand, onednn, with_input_gradient};

/// Consecutive rows of one format. The layers that are fused into a weight may differ in theirs.
pub(super) struct Part {
    pub format: Format,
    pub rows: i64,
    /// Gives the rows' bytes on the device.
    pub bytes: Box<dyn Fn() -> Tensor>,
    pub scales: Option<Tensor>,
}

impl Part {
    fn packed(&self) -> Packed {
        let scales = self.scales.as_ref().map(Tensor::shallow_clone);
        Packed { format: self.format, bytes: (self.bytes)().view([self.rows, -1]), scales }
    }
}

#[derive(Clone)]
pub(super) struct PackedWeight {
    pub shape: Vec<i64>,
    pub parts: Rc<[Part]>,
    pub compute: Kind,
    pub device: Device,
}

impl PackedWeight {
    fn input_gradient(&self) -> InputGradient {
        let weight = self.clone();
        Box::new(move |gradient| onednn::input_gradient(gradient, &weight.matrix()))
    }
}

impl BaseWeight for PackedWeight {
    fn size(&self) -> Vec<i64> {
        self.shape.clone()
    }

    fn dequantize(&self) -> Tensor {
        self.matrix().view(&self.shape[..])
    }

    fn matrix(&self) -> Tensor {
        if let [only] = &self.parts[..] {
            return only.packed().decode(self.compute);
        }
        let matrix = Tensor::empty(&self.shape, (self.compute, self.device)).flatten(1, -1);
        let rows = matrix.split_with_sizes(Vec::from_iter(self.parts.iter().map(|part| part.rows)), 0);
        self.parts.iter().zip(rows).for_each(|(part, rows)| part.packed().decode_into(&rows));
        matrix
    }

    fn rows(&self, indices: &Tensor) -> Tensor {
        match &self.parts[..] {
            [only] => only.packed().select_rows(indices).decode(self.compute),
            _ => self.matrix().index_select(0, indices),
        }
    }

    fn linear_backward(&self) -> Option<InputGradient> {
        Some(self.input_gradient())
    }

    fn linear(&self, rows: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let output = onednn::linear(&rows.detach(), self.matrix(), bias);
        with_input_gradient(output, rows, self.input_gradient())
    }

    fn convolve(&self, x: &Tensor, bias: Option<&Tensor>, params: ConvParams) -> Tensor {
        let (weight, input) = (self.clone(), x.detach());
        let output = params.convolve(&input, &self.dequantize(), bias);
        let backward = move |gradient: &Tensor| {
            params.gradient(Operand::Input, [gradient, &input, &weight.dequantize()])
        };
        with_input_gradient(output, x, Box::new(backward))
    }
}
