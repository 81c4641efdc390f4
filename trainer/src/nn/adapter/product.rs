//! How a layer applies its weight, so that an adapter can treat linear layers and convolutions alike.

use tch::Tensor;

use crate::torch::{Operand, convolution_gradient};

/// A convolution's kernel size, stride and padding, which are the same for height and width.
#[derive(Clone, Copy)]
pub struct ConvParams {
    pub kernel: i64,
    pub stride: i64,
    pub padding: i64,
}

impl ConvParams {
    pub fn convolve(self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        x.conv2d(weight, bias, [self.stride; 2], [self.padding; 2], [1, 1], 1)
    }

    /// `tensors` are the gradient of the convolution's output, its input and its weight.
    pub fn gradient(self, of: Operand, tensors: [&Tensor; 3]) -> Tensor {
        convolution_gradient(of, tensors, self.stride, self.padding)
    }

    fn as_kernel(self, matrix: &Tensor) -> Tensor {
        matrix.unflatten(1, [-1, self.kernel, self.kernel])
    }
}

/// Inputs and outputs have their channels along dimension 1, and a weight is a matrix with a row for each output.
#[derive(Clone, Copy)]
pub enum Product {
    Linear,
    Conv(ConvParams),
}

impl Product {
    pub fn apply(self, x: &Tensor, matrix: &Tensor, bias: Option<&Tensor>) -> Tensor {
        match self {
            Self::Linear => x.linear(matrix, bias),
            Self::Conv(params) => params.convolve(x, &params.as_kernel(matrix), bias),
        }
    }

    /// The product that only mixes channels.
    pub fn pointwise(self) -> Self {
        match self {
            Self::Linear => self,
            Self::Conv(_) => Self::Conv(ConvParams { kernel: 1, stride: 1, padding: 0 }),
        }
    }

    /// Views one value for each channel so that it broadcasts over an output.
    pub fn per_channel(self, values: &Tensor) -> Tensor {
        if let Self::Linear = self { values.shallow_clone() } else { values.view([-1, 1, 1]) }
    }

    /// The gradient of `x` or of `matrix`, given that of the output.
    pub fn gradient(self, of: Operand, [output, x, matrix]: [&Tensor; 3]) -> Tensor {
        match (self, of) {
            (Self::Linear, Operand::Input) => output.mm(matrix),
            (Self::Linear, Operand::Weight) => output.tr().mm(x),
            (Self::Conv(params), Operand::Input) => {
                params.gradient(of, [output, x, &params.as_kernel(matrix)])
            }
            (Self::Conv(params), Operand::Weight) => {
                params.gradient(of, [output, x, &params.as_kernel(matrix)]).flatten(1, -1)
            }
        }
    }
}
