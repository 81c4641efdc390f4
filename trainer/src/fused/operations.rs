//! The fused operations, as nodes of the backward pass. Each returns `None` where libtorch's kernels must do the work:
//! if it is not enabled, or if anything but its input needs a gradient.

use std::sync::Arc;

use tch::{Kind, Tensor};

use super::{Activation, Arguments, Fusion, Kernels, THREADS, address};
use crate::torch::with_input_gradient;

/// `SLICE` in kernels.cu.
const SLICE: i64 = 16;

fn kernels_for(fusion: Fusion, x: &Tensor, constants: &[&Tensor]) -> Option<Arc<Kernels>> {
    let suits = |constant: &&Tensor| {
        !constant.requires_grad() && constant.kind() == x.kind() && constant.stride().last() == Some(&1)
    };
    Kernels::enabled(fusion, x.kind())
        .filter(|_| x.device().is_cuda() && x.numel() > 0 && constants.iter().all(suits))
}

fn empty(size: &[i64], kind: Kind, beside: &Tensor) -> Tensor {
    Tensor::empty(size, (kind, beside.device()))
}

/// A matrix of the last dimension's rows, which may have gaps between them but not within.
fn as_rows(x: &Tensor) -> Tensor {
    let rows = x.detach().flatten(0, -2);
    if rows.stride()[1] == 1 { rows } else { rows.contiguous() }
}

/// The gated activations of Shazeer, "GLU Variants Improve Transformer", 2020.
#[derive(Clone, Copy)]
pub enum Gate {
    /// SiLU of the last dimension's first half, times its second.
    SwiGlu,
    /// The first half times GELU of the second.
    GeGlu,
}

pub fn gated(x: &Tensor, gate: Gate) -> Option<Tensor> {
    let kernels = kernels_for(Fusion::Gate, x, &[])?;
    let (rows, size) = (as_rows(x), x.size());
    let (count, width) = (rows.size()[0], rows.size()[1] / 2);
    let activation = if let Gate::SwiGlu = gate { Activation::Silu } else { Activation::Gelu };
    let arguments = Arguments {
        input: rows.data_ptr(),
        width,
        input_stride: rows.stride()[0],
        activation,
        ..Default::default()
    };
    let halved = [&size[..size.len() - 1], &[width]].concat();
    let output = kernels.fill("gate", count, arguments, empty(&halved, x.kind(), x));
    let backward = move |gradient: &Tensor| {
        let gradient = gradient.contiguous();
        let arguments = Arguments { gradient: gradient.data_ptr(), ..arguments };
        kernels.fill("gate_backward", count, arguments, empty(&size, rows.kind(), &rows))
    };
    Some(with_input_gradient(output, x, Box::new(backward)))
}

/// Tokens are `[batch, tokens, width]`. The scale and the shift are `[batch, 1, width]`.
pub fn modulated_layer_norm(x: &Tensor, scale: &Tensor, shift: Option<&Tensor>, eps: f64) -> Option<Tensor> {
    let constants = Vec::from_iter([scale].into_iter().chain(shift));
    let kernels = kernels_for(Fusion::Modulation, x, &constants)?;
    let (images, tokens, width) = x.size3().ok()?;
    if constants.iter().any(|constant| constant.size() != [images, 1, width]) {
        return None;
    }
    let (rows, moments, scale) = (as_rows(x), empty(&[images * tokens, 2], Kind::Float, x), scale.detach());
    let arguments = Arguments {
        input: rows.data_ptr(),
        gain: scale.data_ptr(),
        moments: moments.data_ptr(),
        rows: tokens,
        width,
        input_stride: rows.stride()[0],
        gain_stride: scale.stride()[0],
        eps: eps as f32,
        ..Default::default()
    };
    let shifted = Arguments {
        bias: address(shift),
        bias_stride: shift.map_or(0, |shift| shift.stride()[0]),
        ..arguments
    };
    let output = kernels.fill("modulate", images * tokens, shifted, empty(&x.size(), x.kind(), x));
    let backward = move |gradient: &Tensor| {
        let (gradient, _kept) = (gradient.contiguous(), [&rows, &moments, &scale]);
        let arguments = Arguments { gradient: gradient.data_ptr(), ..arguments };
        kernels.fill("modulate_backward", images * tokens, arguments, gradient.empty_like())
    };
    Some(with_input_gradient(output, x, Box::new(backward)))
}

/// Also returns `None` unless the image is channels-last.
pub fn group_norm(x: &Tensor, affine: [&Tensor; 2], groups: i64, eps: f64, silu: bool) -> Option<Tensor> {
    let kernels = kernels_for(Fusion::GroupNorm, x, &affine)?;
    let (images, width, height, columns) = x.size4().ok()?;
    let input = Some(x.detach()).filter(|x| x.permute([0, 2, 3, 1]).is_contiguous())?;
    let slices = (height * columns + SLICE - 1) / SLICE;
    let blocks = (images * slices * width + THREADS - 1) / THREADS;
    let sum_by_group = move |kernels: &Kernels, name, arguments, beside: &Tensor| {
        let by_thread = empty(&[images, slices, groups, width / groups, 2], Kind::Float, beside);
        kernels
            .fill(name, blocks, arguments, by_thread)
            .sum_dim_intlist(&[1, 3][..], false, None)
            .contiguous()
    };
    let like = |x: &Tensor| Tensor::empty_strided(x.size(), x.stride(), (x.kind(), x.device()));
    let [gain, bias] = affine.map(Tensor::detach);
    let mut arguments = Arguments {
        input: input.data_ptr(),
        gain: gain.data_ptr(),
        bias: bias.data_ptr(),
        images,
        rows: height * columns,
        width,
        groups,
        eps: eps as f32,
        activation: if silu { Activation::Silu } else { Activation::Identity },
        ..Default::default()
    };
    let moments = sum_by_group(&kernels, "group_moments", arguments, x);
    arguments.moments = moments.data_ptr();
    let output = kernels.fill("group_norm", blocks, arguments, like(x));
    let backward = move |gradient: &Tensor| {
        let (gradient, _kept) = (gradient.permute([0, 2, 3, 1]).contiguous(), [&gain, &bias, &moments]);
        let arguments = Arguments { gradient: gradient.data_ptr(), ..arguments };
        let sums = sum_by_group(&kernels, "group_gradient_sums", arguments, &input);
        kernels.fill(
            "group_norm_backward",
            blocks,
            Arguments { sums: sums.data_ptr(), ..arguments },
            like(&input),
        )
    };
    Some(with_input_gradient(output, x, Box::new(backward)))
}
