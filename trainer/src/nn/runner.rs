//! A forward pass is a chain of blocks. A runner decides which activations are saved for the backward pass.

use tch::{TchError, Tensor};

use crate::torch::backward_from;

/// A block must be deterministic, because gradient checkpointing runs it twice.
pub type Block<'a> = Box<dyn Fn(&[&Tensor]) -> Tensor + 'a>;

/// Every input of a block that needs a gradient must be the output of another block.
pub trait BlockRunner<'a> {
    /// `trains` says whether the block uses a parameter.
    fn run(&mut self, trains: bool, inputs: &[&Tensor], block: Block<'a>) -> Tensor;

    /// Adds the gradients of `loss` to those of the parameters.
    fn backward(&mut self, loss: Tensor) -> Result<(), TchError>;
}

impl<'a> dyn BlockRunner<'a> + '_ {
    /// [`BlockRunner::run`] for a closure that names its inputs.
    pub fn block<const N: usize>(
        &mut self,
        trains: bool,
        inputs: [&Tensor; N],
        block: impl Fn([&Tensor; N]) -> Tensor + 'a,
    ) -> Tensor {
        self.run(trains, &inputs, Box::new(move |inputs| block(std::array::from_fn(|index| inputs[index]))))
    }
}

/// Saves all activations, as autograd does by default.
pub struct Plain;

impl<'a> BlockRunner<'a> for Plain {
    fn run(&mut self, _trains: bool, inputs: &[&Tensor], block: Block<'a>) -> Tensor {
        block(inputs)
    }

    fn backward(&mut self, loss: Tensor) -> Result<(), TchError> {
        // The loss may depend on no parameter, as when no prompt in this pass has the trained embedding's token.
        if loss.requires_grad() {
            loss.backward();
        }
        Ok(())
    }
}

/// Gradient checkpointing (Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016). It saves only the
/// blocks' outputs, and the backward pass recomputes the blocks in reverse order.
#[derive(Default)]
pub struct Checkpointed<'a>(Vec<Recorded<'a>>);

struct Recorded<'a> {
    inputs: Vec<Tensor>,
    block: Block<'a>,
    output: Tensor,
}

impl<'a> BlockRunner<'a> for Checkpointed<'a> {
    fn run(&mut self, trains: bool, inputs: &[&Tensor], block: Block<'a>) -> Tensor {
        if !trains && !inputs.iter().any(|input| input.requires_grad()) {
            return block(inputs);
        }
        let output = {
            let _no_grad = tch::no_grad_guard();
            block(inputs).detach()
        };
        let output = output.set_requires_grad(true);
        let inputs = inputs.iter().map(|input| input.shallow_clone()).collect();
        self.0.push(Recorded { inputs, block, output: output.shallow_clone() });
        output
    }

    fn backward(&mut self, loss: Tensor) -> Result<(), TchError> {
        Plain.backward(loss)?;
        while let Some(Recorded { inputs, block, output }) = self.0.pop() {
            let gradient = output.grad();
            drop(output);
            if gradient.defined() {
                let recomputed = block(&Vec::from_iter(&inputs));
                drop(inputs);
                backward_from(&recomputed, &gradient)?;
            }
        }
        Ok(())
    }
}
