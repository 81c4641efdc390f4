//! A frozen weight that stays in its stored format. It is decoded for each product, and again in the backward pass.

use std::rc::Rc;

use tch::{Device, Kind, Tensor};

use super::BaseWeight;
use crate::nn::adapter::ConvParams;
use crate::quantized::{Format, Packed};
use crate::torch::{InputGradient, convolution_input_gradient, with_input_gradient};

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
        let weight = self.clone();
        Some(Box::new(move |gradient| gradient.mm(&weight.matrix())))
    }

    fn linear(&self, rows: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let output = rows.detach().linear(&self.matrix(), bias);
        self.linear_backward()
            .into_iter()
            .fold(output, |output, backward| with_input_gradient(output, rows, backward))
    }

    fn convolve(&self, x: &Tensor, bias: &Tensor, params: ConvParams) -> Tensor {
        let (weight, input) = (self.clone(), x.detach());
        let output = params.convolve(&input, &self.dequantize(), Some(bias));
        let backward = move |gradient: &Tensor| {
            convolution_input_gradient(
                [gradient, &input, &weight.dequantize()],
                params.stride,
                params.padding,
            )
        };
        with_input_gradient(output, x, Box::new(backward))
    }
}
