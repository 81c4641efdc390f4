//! Large fp32 matrix products through oneDNN, on AMD's CPUs that have AVX-512.
//!
//! libtorch multiplies with MKL, which uses only AVX2 on those, at under half of oneDNN's speed. The choice depends on the
//! CPU and not on a timing, so that a job's rounding is the same in every run.

use std::ffi::c_char;
use std::ptr;

use tch::Tensor;
use torch_sys::C_tensor;

use super::operators::{TensorPtr, check, owned_tensor, with_input_gradient};

unsafe extern "C" {
    fn coord_onednn_is_faster(rows: TensorPtr, weight: TensorPtr, answer: &mut bool) -> *mut c_char;
    fn coord_onednn_linear(args: &[TensorPtr; 3], output: &mut *mut C_tensor) -> *mut c_char;
    fn coord_onednn_attention(inputs: &[TensorPtr; 3], output: &mut *mut C_tensor) -> *mut c_char;
}

/// Without a weight, only the device and the dtype count.
fn is_faster(rows: &Tensor, weight: Option<&Tensor>) -> bool {
    let mut answer = false;
    // SAFETY: the tensors are live for the call, and the weight may be null.
    check(unsafe {
        coord_onednn_is_faster(rows.as_ptr(), weight.map_or(ptr::null(), Tensor::as_ptr), &mut answer)
    });
    answer
}

fn product(rows: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let args = [rows.as_ptr(), weight.as_ptr(), bias.map_or(ptr::null(), Tensor::as_ptr)];
    // SAFETY: the tensors are live for the call, and the bias may be null.
    owned_tensor(|output| unsafe { coord_onednn_linear(&args, output) })
}

fn frozen_linear(rows: &Tensor, weight: Tensor, bias: Option<&Tensor>) -> Tensor {
    let output = product(rows, &weight, bias);
    with_input_gradient(output, rows, Box::new(move |gradient| product(gradient, &weight.tr(), None)))
}

/// [`Tensor::linear`], through oneDNN if the layer is frozen and that is faster.
pub fn linear(rows: &Tensor, weight: Tensor, bias: Option<&Tensor>) -> Tensor {
    if is_faster(rows, Some(&weight)) && !weight.requires_grad() && !bias.is_some_and(Tensor::requires_grad) {
        frozen_linear(rows, weight, bias)
    } else {
        rows.linear(&weight, bias)
    }
}

/// The gradient of a linear layer's input, given that of its output.
pub fn input_gradient(gradient: &Tensor, weight: &Tensor) -> Tensor {
    if is_faster(gradient, Some(weight)) {
        product(gradient, &weight.tr(), None)
    } else {
        gradient.mm(weight)
    }
}

fn attend(inputs: &[Tensor; 3]) -> Tensor {
    let inputs = inputs.each_ref().map(Tensor::as_ptr);
    // SAFETY: the tensors are live for the call.
    owned_tensor(|output| unsafe { coord_onednn_attention(&inputs, output) })
}

/// `None` where libtorch's fused attention is faster, as it is with few keys or narrow heads.
pub fn attention(inputs: &[Tensor; 3]) -> Option<Tensor> {
    let key = &inputs[1];
    (is_faster(key, None) && matches!(key.size()[..], [_, _, (512..), (32..)])).then(|| attend(inputs))
}

#[cfg(test)]
mod tests {
    use tch::kind::FLOAT_CPU;

    use super::*;

    /// Compares the outputs, and the gradients of the leaves.
    fn assert_same(leaves: &[&Tensor], ours: Tensor, theirs: Tensor) {
        let probe = theirs.randn_like().detach();
        let [ours, theirs] = [ours, theirs].map(|output| {
            let mut results = Tensor::run_backward(&[(&output * &probe).sum(None)], leaves, true, false);
            results.push(output);
            results
        });
        for (at, (ours, theirs)) in ours.iter().zip(&theirs).enumerate() {
            let error = ((ours - theirs).norm() / theirs.norm()).double_value(&[]);
            assert!(error < 1e-5, "result {at}: {error}");
        }
    }

    #[test]
    fn a_frozen_layer_matches_libtorchs() {
        let [rows, weight, bias] =
            [&[300, 70][..], &[260, 300], &[260]].map(|size| Tensor::randn(size, FLOAT_CPU));
        let leaf = rows.set_requires_grad(true);
        for bias in [Some(&bias), None] {
            assert_same(
                &[&leaf],
                frozen_linear(&leaf.tr(), weight.shallow_clone(), bias),
                leaf.tr().linear(&weight, bias),
            );
        }
    }

    #[test]
    fn attention_matches_libtorchs_over_several_chunks() {
        let leaves = [700, 530, 530]
            .map(|tokens| Tensor::randn([2, tokens, 3, 40], FLOAT_CPU).set_requires_grad(true));
        let inputs = leaves.each_ref().map(|leaf| leaf.transpose(1, 2));
        let [query, key, value] = &inputs;
        let expected = (query.matmul(&key.transpose(2, 3)) / 40f64.sqrt()).softmax(-1, None).matmul(value);
        assert_same(&leaves.each_ref(), attend(&inputs), expected);
    }
}
