//! A backward pass over all of a step's micro-batches at once, which gives each parameter's gradient when it is complete.

use anyhow::Result;
use tch::{Kind, TchError, Tensor};

use super::BlockwiseStep;
use crate::networks::Networks;
use crate::nn::runner::Block;
use crate::nn::{BlockRunner, Checkpointed, Plain};
use crate::parameters::{Parameters, UseLog};
use crate::torch::set_gradient;

/// Gradient checkpointing that notes the parameters of each block, by their positions.
struct Logged<'a> {
    runner: Checkpointed<'a>,
    log: UseLog,
    in_blocks: Vec<Vec<usize>>,
    /// Those that the loss's own backward pass reaches.
    outside: Vec<usize>,
}

impl<'a> BlockRunner<'a> for Logged<'a> {
    fn run(&mut self, trains: bool, inputs: &[&Tensor], block: Block<'a>) -> Tensor {
        self.outside.extend(self.log.take(true));
        let output = self.runner.run(trains, inputs, block);
        if self.runner.blocks_left() > self.in_blocks.len() {
            self.in_blocks.push(self.log.take(true));
        }
        output
    }

    fn backward(&mut self, loss: Tensor) -> Result<(), TchError> {
        Plain.backward(loss)
    }
}

/// Calls `complete` once for each parameter, with its unscaled gradient unless no pass uses it. No later part of the
/// backward pass reads that parameter. Returns each pass's loss.
pub(super) fn backward_by_block(
    networks: &Networks,
    parameters: &Parameters,
    BlockwiseStep { passes, scale }: &BlockwiseStep,
    mut complete: impl FnMut(usize, Option<Tensor>) -> Result<()>,
) -> Result<Vec<Tensor>> {
    // A pass that failed leaves partial sums behind.
    (0..parameters.list.len())
        .try_for_each(|position| set_gradient(&parameters.leaf_at(position), &Tensor::new()))?;
    let allocate = |used: &[usize]| {
        let mut leaves =
            used.iter().map(|&position| parameters.leaf_at(position)).filter(|leaf| !leaf.grad().defined());
        leaves.try_for_each(|leaf| {
            set_gradient(&leaf, &Tensor::zeros(leaf.size(), (Kind::Float, leaf.device())))
        })
    };
    let (mut runners, mut losses, mut uses_left) = (Vec::new(), Vec::new(), vec![0; parameters.list.len()]);
    for pass in passes {
        let log = parameters.uses.clone();
        log.take(true);
        let mut runner =
            Logged { runner: networks.checkpointed(), log, in_blocks: Vec::new(), outside: Vec::new() };
        let loss = networks.loss(&mut runner, pass);
        runner.outside.extend(runner.log.take(false));
        let loss = loss?;
        losses.push(loss.detach());
        allocate(&runner.outside)?;
        runner.backward(loss * *scale)?;
        runner.in_blocks.iter().flatten().for_each(|&position| uses_left[position] += 1);
        runners.push(runner);
    }

    let mut finish = |position| {
        let leaf = parameters.leaf_at(position);
        let gradient = Some(leaf.grad()).filter(Tensor::defined);
        set_gradient(&leaf, &Tensor::new())?;
        complete(
            position,
            gradient.map(|mut sum| if *scale == 1.0 { sum } else { sum.g_div_scalar_(*scale) }),
        )
    };
    (0..uses_left.len()).filter(|&position| uses_left[position] == 0).try_for_each(&mut finish)?;
    // The passes take turns, so that a block's gradient is complete before the next block's is begun.
    while runners.iter().any(|runner| !runner.in_blocks.is_empty()) {
        for Logged { runner, in_blocks, .. } in &mut runners {
            let used = in_blocks.pop().unwrap_or_default();
            allocate(&used)?;
            runner.backward_block()?;
            for position in used {
                uses_left[position] -= 1;
                if uses_left[position] == 0 {
                    finish(position)?;
                }
            }
        }
    }
    Ok(losses)
}
