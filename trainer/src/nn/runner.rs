//! A forward pass is a chain of blocks. A runner decides which activations are saved for the backward pass.

use tch::{Device, TchError, Tensor};

use super::activations::Activations;
use crate::torch::backward_from;

/// A block must be deterministic, because gradient checkpointing runs it twice.
pub type Block<'a> = Box<dyn Fn(&[&Tensor]) -> Tensor + 'a>;

/// Every input of a block that needs a gradient must be the output of another block.
pub trait BlockRunner<'a> {
    /// `trains` says that the block is likely to use a parameter. Otherwise a runner may have to find out by running it.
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
pub struct Checkpointed<'a> {
    activations: Activations,
    recorded: Vec<Recorded<'a>>,
}

struct Recorded<'a> {
    inputs: Vec<Input>,
    block: Block<'a>,
    output: usize,
}

enum Input {
    Constant(Tensor),
    /// An index in [`Activations`].
    Output(usize),
}

impl Checkpointed<'_> {
    /// On a GPU, the outputs wait in host memory (Rhu et al., "vDNN", 2016).
    pub fn offloaded_from(device: Device) -> Self {
        Self { activations: Activations::offloaded_from(device), recorded: Vec::new() }
    }

    /// The number of blocks whose backward pass is still to come.
    pub fn blocks_left(&self) -> usize {
        self.recorded.len()
    }

    /// The backward pass of the last block that is left. That of the loss must have run.
    pub fn backward_block(&mut self) -> Result<(), TchError> {
        let Some(Recorded { inputs, block, output }) = self.recorded.pop() else { return Ok(()) };
        self.activations.finish_offloading();
        let Some(gradient) = self.activations.take_gradient(output) else { return Ok(()) };
        let on_device = |input| match input {
            Input::Constant(tensor) => Some(tensor),
            Input::Output(index) => self.activations.get(index),
        };
        let inputs = Vec::from_iter(inputs.into_iter().filter_map(on_device));
        for input in self.recorded.last().iter().flat_map(|next| &next.inputs) {
            if let Input::Output(index) = input {
                self.activations.prefetch(*index);
            }
        }
        let recomputed = block(&Vec::from_iter(&inputs));
        drop(inputs);
        // A block may be said to train although the job leaves out all of its layers.
        if recomputed.requires_grad() { backward_from(&recomputed, &gradient) } else { Ok(()) }
    }
}

impl<'a> BlockRunner<'a> for Checkpointed<'a> {
    fn run(&mut self, trains: bool, inputs: &[&Tensor], block: Block<'a>) -> Tensor {
        let output = if trains || inputs.iter().any(|input| input.requires_grad()) {
            self.activations.offload_unused();
            tch::no_grad(|| block(inputs).detach())
        } else {
            match block(inputs) {
                output if output.requires_grad() => output.detach(),
                output => return output,
            }
        };
        let output = output.set_requires_grad(true);
        let kept = |input: &&Tensor| {
            let index = input.requires_grad().then(|| self.activations.position(input)).flatten();
            index.map_or_else(|| Input::Constant(input.shallow_clone()), Input::Output)
        };
        let inputs = inputs.iter().map(kept).collect();
        self.recorded.push(Recorded { inputs, block, output: self.activations.keep(output.shallow_clone()) });
        output
    }

    fn backward(&mut self, loss: Tensor) -> Result<(), TchError> {
        Plain.backward(loss)?;
        (0..self.blocks_left()).try_for_each(|_| self.backward_block())
    }
}
