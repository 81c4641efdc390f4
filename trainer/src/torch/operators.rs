//! The Rust side of operators.cpp. Like tch's own operations these fail by panicking, which
//! [`catch_panic`](super::catch_panic) catches.

use std::ffi::{c_char, c_void};
use std::ptr;

use tch::Tensor;
use torch_sys::C_tensor;

use super::failure::catch_for_libtorch;
use super::shim::{backward_from, outcome};

pub(super) type TensorPtr = *const C_tensor;

unsafe extern "C" {
    fn coord_chunked_attention(
        inputs: &[TensorPtr; 3],
        chunk: i64,
        output: &mut *mut C_tensor,
    ) -> *mut c_char;
    fn coord_lora_linear(
        inputs: &[TensorPtr; 8],
        frozen_gradient: Option<&Callback>,
        scale: f64,
        output: &mut *mut C_tensor,
    ) -> *mut c_char;
    fn coord_set_input_gradient(output: TensorPtr, input: TensorPtr, callback: &Callback) -> *mut c_char;
    fn coord_assign(to: *mut C_tensor, from: TensorPtr);
    fn coord_convolution_gradient(
        of_weight: bool,
        tensors: &[TensorPtr; 3],
        stride: i64,
        padding: i64,
        output: &mut *mut C_tensor,
    ) -> *mut c_char;
    fn coord_upload(tensor: TensorPtr, output: &mut *mut C_tensor) -> *mut c_char;
    fn coord_pinned_empty(like: TensorPtr, length: i64, output: &mut *mut C_tensor) -> *mut c_char;
    fn coord_decay_and_subtract(
        tensors: *const TensorPtr,
        keep: f64,
        changes: TensorPtr,
        scale: f64,
    ) -> *mut c_char;
    fn coord_adamw(tensors: &[TensorPtr; 5], settings: &AdamWSettings) -> *mut c_char;
}

pub(super) fn check(error: *mut c_char) {
    outcome(error).unwrap_or_else(|error| panic!("{error:?}"))
}

pub(super) fn owned_tensor(call: impl FnOnce(&mut *mut C_tensor) -> *mut c_char) -> Tensor {
    let mut output = ptr::null_mut();
    check(call(&mut output));
    // SAFETY: each function above that succeeds leaves a new `at::Tensor`, which we own.
    unsafe { Tensor::from_ptr(output) }
}

/// Differentiable attention that holds the scores of only `chunk` queries at a time.
pub fn chunked_attention(inputs: &[Tensor; 3], chunk: i64) -> Tensor {
    let inputs = inputs.each_ref().map(Tensor::as_ptr);
    // SAFETY: the tensors are live for the call.
    owned_tensor(|output| unsafe { coord_chunked_attention(&inputs, chunk.max(1), output) })
}

/// Turns the gradient of a frozen layer's output into that of its input.
pub type InputGradient = Box<dyn Fn(&Tensor) -> Tensor>;

/// An [`InputGradient`] that an autograd node owns. It need not be `Send`: a CPU's backward pass runs on the thread that
/// calls it, and [`Backend::open`](super::Backend::open) makes a GPU's do so too.
#[repr(C)]
struct Callback {
    closure: *mut c_void,
    call: unsafe extern "C" fn(*mut c_void, *mut C_tensor, *mut C_tensor) -> bool,
    release: unsafe extern "C" fn(*mut c_void),
}

impl Callback {
    fn new(closure: InputGradient) -> Self {
        unsafe extern "C" fn call(
            closure: *mut c_void,
            gradient: *mut C_tensor,
            result: *mut C_tensor,
        ) -> bool {
            // SAFETY: the node has not released the closure, and both tensors are live for the call.
            catch_for_libtorch(|| unsafe {
                let input_gradient = (*closure.cast::<InputGradient>())(&Tensor::clone_from_ptr(gradient));
                coord_assign(result, input_gradient.as_ptr());
            })
        }
        unsafe extern "C" fn release(closure: *mut c_void) {
            // SAFETY: it is the box from below, and the node releases it once.
            drop(unsafe { Box::from_raw(closure.cast::<InputGradient>()) });
        }
        Self { closure: Box::into_raw(Box::new(closure)).cast(), call, release }
    }
}

/// Links `output`, which was computed without autograd, to `input`, if that needs a gradient.
pub fn with_input_gradient(output: Tensor, input: &Tensor, backward: InputGradient) -> Tensor {
    if input.requires_grad() { with_backward(output, input, backward) } else { output }
}

/// The same for a layer with parameters, whose gradients `backward` accumulates. It runs even if `input` needs no gradient,
/// and may then return an undefined tensor.
pub fn with_backward(output: Tensor, input: &Tensor, backward: InputGradient) -> Tensor {
    // SAFETY: the tensors are live for the call.
    check(unsafe { coord_set_input_gradient(output.as_ptr(), input.as_ptr(), &Callback::new(backward)) });
    output
}

/// Runs a backward pass from within the `backward` of [`with_backward`].
pub fn backward_within(output: &Tensor, gradient: &Tensor) {
    backward_from(output, gradient).unwrap_or_else(|error| panic!("{error:?}"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Input,
    Weight,
}

/// `tensors` are the gradient of a convolution's output, its input and its weight.
pub fn convolution_gradient(of: Operand, tensors: [&Tensor; 3], stride: i64, padding: i64) -> Tensor {
    let (of_weight, tensors) = (of == Operand::Weight, tensors.map(Tensor::as_ptr));
    // SAFETY: the tensors are live for the call.
    owned_tensor(|output| unsafe { coord_convolution_gradient(of_weight, &tensors, stride, padding, output) })
}

/// The factors of one LoRA adapter, or of several stacked along dimension 0, and their gradient buffers.
pub struct LoraFactors {
    pub down: Tensor,
    pub up: Tensor,
    pub down_grad: Tensor,
    pub up_grad: Tensor,
    pub scale: f64,
}

/// A frozen linear layer and its LoRA adapters, as one autograd node. The outputs of several adapters are concatenated,
/// and so are their ranks in `mask`, which multiplies the activations between `down` and `up`. With a `frozen_gradient`, the
/// node does not keep the weight.
pub fn lora_linear(
    rows: &Tensor,
    (weight, bias): (&Tensor, Option<&Tensor>),
    frozen_gradient: Option<InputGradient>,
    factors: &LoraFactors,
    mask: Option<&Tensor>,
) -> Tensor {
    let LoraFactors { down, up, down_grad, up_grad, scale } = factors;
    let inputs = [Some(rows), Some(weight), bias, Some(down), Some(up), Some(down_grad), Some(up_grad), mask]
        .map(|tensor| tensor.map_or(ptr::null(), Tensor::as_ptr));
    let callback = frozen_gradient.map(Callback::new);
    // SAFETY: the tensors are live for the call, and only those two that may be null are.
    owned_tensor(|output| unsafe { coord_lora_linear(&inputs, callback.as_ref(), *scale, output) })
}

/// Queues a copy to the GPU, through pinned memory.
pub(super) fn upload_pinned(tensor: &Tensor) -> Tensor {
    // SAFETY: the tensor is live for the call.
    owned_tensor(|output| unsafe { coord_upload(tensor.as_ptr(), output) })
}

/// An uninitialized pinned buffer with the dtype of `like`.
pub(super) fn pinned_empty(like: &Tensor, length: i64) -> Tensor {
    // SAFETY: the tensor is live for the call.
    owned_tensor(|output| unsafe { coord_pinned_empty(like.as_ptr(), length, output) })
}

/// `tensor = keep * tensor - scale * change` for each tensor and its row of `changes`. A GPU does many in one kernel.
pub fn decay_and_subtract(tensors: &[Tensor], keep: f64, changes: &Tensor, scale: f64) {
    assert_eq!(changes.size()[0], tensors.len() as i64);
    let tensors = Vec::from_iter(tensors.iter().map(Tensor::as_ptr));
    // SAFETY: the tensors are live for the call, and there is one for each row.
    check(unsafe { coord_decay_and_subtract(tensors.as_ptr(), keep, changes.as_ptr(), scale) })
}

#[repr(C)]
pub struct AdamWSettings {
    pub rate: f64,
    pub betas: [f64; 2],
    pub weight_decay: f64,
    pub eps: f64,
}

/// libtorch's fused AdamW kernel. `tensors` are the parameters, the gradient, the two moments and the step number.
pub fn fused_adamw(tensors: [&Tensor; 5], settings: &AdamWSettings) {
    // SAFETY: the tensors are live for the call.
    check(unsafe { coord_adamw(&tensors.map(Tensor::as_ptr), settings) })
}

#[cfg(test)]
mod tests {
    use tch::Kind;
    use tch::kind::FLOAT_CPU;

    use super::*;

    #[test]
    fn lora_linear_matches_its_formula_in_values_and_gradients() {
        tch::manual_seed(1);
        // The wide layer goes through oneDNN on a CPU that it suits.
        let cases = [
            (Kind::Float, 1e-5, 256, 272),
            (Kind::Float, 1e-5, 24, 40),
            (Kind::Half, 3e-3, 24, 40),
            (Kind::BFloat16, 2e-2, 24, 40),
        ];
        for ((kind, bound, inputs, outputs), adapters) in
            cases.into_iter().flat_map(|case| [(case, 1), (case, 3)])
        {
            let leaf = |size: &[i64]| Tensor::randn(size, FLOAT_CPU).set_requires_grad(true);
            let (rows, down, up) =
                (leaf(&[70, inputs]), leaf(&[adapters, 4, inputs]), leaf(&[adapters, outputs, 4]));
            let [weight, bias, mask, probe] = [
                &[adapters * outputs, inputs][..],
                &[adapters * outputs],
                &[70, adapters * 4],
                &[70, adapters * outputs],
            ]
            .map(|size| Tensor::randn(size, FLOAT_CPU));
            let change = |at| (rows.mm(&down.get(at).tr()) * mask.narrow(1, 4 * at, 4)).mm(&up.get(at).tr());
            let expected = rows.linear(&weight, Some(&bias))
                + Tensor::cat(&Vec::from_iter((0..adapters).map(change)), 1) * 0.5;
            (&expected * &probe).sum(None).backward();

            let [own_down, own_up] = [&down, &up].map(|factor| factor.detach().squeeze_dim(0));
            let (down_grad, up_grad) = (own_down.ones_like(), own_up.ones_like());
            let factors = LoraFactors { down: own_down, up: own_up, down_grad, up_grad, scale: 0.5 };
            let own_rows = rows.detach().set_requires_grad(true);
            let [input, weight, bias, mask] =
                [&own_rows, &weight, &bias, &mask].map(|tensor| tensor.to_kind(kind));
            let projected =
                lora_linear(&input, (&weight, Some(&bias)), None, &factors, Some(&mask)).to_kind(Kind::Float);
            (&projected * &probe).sum(None).backward();

            let pairs = [
                (projected, expected),
                (own_rows.grad(), rows.grad()),
                (factors.down_grad - 1.0, down.grad()),
                (factors.up_grad - 1.0, up.grad()),
            ];
            for (at, (ours, theirs)) in pairs.into_iter().enumerate() {
                let error = ((ours - &theirs).norm() / theirs.norm()).double_value(&[]);
                assert!(error < bound, "{kind:?}, {adapters} adapters, result {at}: {error}");
            }
        }
    }
}
