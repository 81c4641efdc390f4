use tch::{TchError, Tensor};

use crate::torch::backward_from;

/// Activation checkpointing. A forward pass is a chain of segments; with `gradient_checkpointing` only their
/// outputs are kept, and the backward pass runs each segment again, last first.
///
/// Every input of a segment that needs a gradient must be the output of another segment.
pub struct BlockRunner<'a> {
    gradient_checkpointing: bool,
    segments: Vec<(Tensor, Box<dyn FnOnce() -> Tensor + 'a>)>,
}

impl<'a> BlockRunner<'a> {
    pub fn new(gradient_checkpointing: bool) -> Self {
        Self { gradient_checkpointing, segments: Vec::new() }
    }

    /// `trains` says whether `work` uses a parameter.
    pub(crate) fn segment<const N: usize>(
        &mut self,
        trains: bool,
        inputs: [&Tensor; N],
        work: impl Fn([&Tensor; N]) -> Tensor + 'a,
    ) -> Tensor {
        if !self.gradient_checkpointing || !trains && !inputs.iter().any(|input| input.requires_grad()) {
            return work(inputs);
        }
        let output = {
            let _no_grad = tch::no_grad_guard();
            work(inputs).detach()
        };
        let output = output.set_requires_grad(true);
        let inputs = inputs.map(Tensor::shallow_clone);
        self.segments.push((output.shallow_clone(), Box::new(move || work(inputs.each_ref()))));
        output
    }

    pub fn backward(mut self, loss: Tensor) -> Result<(), TchError> {
        // It may not depend on what trains, as with an embedding that no prompt of the pass has.
        if loss.requires_grad() {
            loss.backward();
        }
        drop(loss);
        while let Some((output, again)) = self.segments.pop() {
            let gradient = output.grad();
            drop(output);
            if gradient.defined() {
                backward_from(&again(), &gradient)?;
            }
        }
        Ok(())
    }
}
