//! Divides the gradient into buckets, and finds each one's end during the backward pass, so that its all-reduce can overlap
//! the rest of that pass (Li et al., "PyTorch Distributed", 2020).

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use tch::{TchError, Tensor};

use crate::nn::runner::{Block, BlockRunner};
use crate::parameters::{Parameters, UseLog};
use crate::torch::with_input_gradient;

/// Neighbouring parameters in the flat buffers.
#[derive(Clone, Debug)]
pub struct Bucket {
    pub positions: Range<usize>,
    pub values: Range<i64>,
}

/// At most `count` buckets of about one size. They are in the order in which a backward pass is likely to finish them, which
/// depends only on the job, since every member must reduce them in the same order.
pub fn buckets(parameters: &Parameters, count: u32) -> Vec<Bucket> {
    let (ranges, total) = (Vec::from_iter(parameters.ranges().enumerate()), parameters.values.numel() as i64);
    let number = |range: &Range<i64>| range.start * i64::from(count) / total;
    let parts = ranges.chunk_by(|(_, (_, a)), (_, (_, b))| number(a) == number(b));
    let mut buckets = Vec::from_iter(parts.map(|part| {
        let ((first, (_, start)), (last, (_, end))) = (&part[0], &part[part.len() - 1]);
        Bucket { positions: *first..last + 1, values: start.start..end.end }
    }));
    buckets.sort_by_key(|Bucket { positions, .. }| {
        let has_text = parameters.list[positions.clone()].iter().any(|own| own.component.is_text_encoder());
        (has_text, Reverse(positions.start))
    });
    buckets
}

/// The buckets whose gradients are not yet complete, in order.
struct Progress {
    pending: VecDeque<Bucket>,
    /// For each parameter that the forward pass has used, the first block that did.
    first_use: HashMap<usize, usize>,
}

/// What a [`Reporting`] runner must know of the networks' parameters.
pub struct Uses {
    log: UseLog,
    /// For each position in the gradient buffer's list, that in the log. `None` for a parameter that gets no gradient.
    positions: Vec<Option<usize>>,
}

impl Uses {
    /// `used` is `master`, or its working copy.
    pub fn new(master: &Parameters, used: &Parameters) -> Self {
        let positions = master.list.iter().map(|own| {
            used.position(own.component, own.path.clone()).filter(|&at| used.leaf_at(at).requires_grad())
        });
        Self { log: used.uses.clone(), positions: positions.collect() }
    }
}

/// Wraps a runner, and reports each bucket but the last as soon as its gradient and those before it are complete.
///
/// Autograd runs its nodes in the reverse order of their creation. So when it reaches a block's output, it has finished all
/// parameters that only later blocks use. A parameter whose use was not logged is never taken for finished.
pub struct Reporting<'r, 'a> {
    inner: &'r mut dyn BlockRunner<'a>,
    uses: Rc<Uses>,
    progress: Rc<RefCell<Progress>>,
    report: Rc<dyn Fn(&Bucket)>,
    blocks: usize,
}

impl<'r, 'a> Reporting<'r, 'a> {
    pub fn new(
        inner: &'r mut dyn BlockRunner<'a>,
        uses: Rc<Uses>,
        buckets: &[Bucket],
        report: impl Fn(&Bucket) + 'static,
    ) -> Self {
        uses.log.take(true);
        let progress = Progress { pending: buckets.iter().cloned().collect(), first_use: HashMap::new() };
        Self { inner, uses, progress: Rc::new(progress.into()), report: Rc::new(report), blocks: 0 }
    }

    pub fn unreported(&self) -> Vec<Bucket> {
        self.progress.borrow().pending.iter().cloned().collect()
    }

    fn end_block(&mut self, is_last: bool) {
        for position in self.uses.log.take(!is_last) {
            self.progress.borrow_mut().first_use.entry(position).or_insert(self.blocks);
        }
        self.blocks += 1;
    }
}

impl<'a> BlockRunner<'a> for Reporting<'_, 'a> {
    fn run(&mut self, trains: bool, inputs: &[&Tensor], block: Block<'a>) -> Tensor {
        let (number, uses, progress, report) =
            (self.blocks, self.uses.clone(), self.progress.clone(), self.report.clone());
        let reached = move |gradient: &Tensor| {
            let Progress { pending, first_use } = &mut *progress.borrow_mut();
            let is_complete = |bucket: &mut Bucket| {
                let mut positions = uses.positions[bucket.positions.clone()].iter().flatten();
                positions.all(|position| first_use.get(position).is_some_and(|&first| first > number))
            };
            while pending.len() > 1
                && let Some(bucket) = pending.pop_front_if(is_complete)
            {
                report(&bucket);
            }
            gradient.shallow_clone()
        };
        let marked = move |inputs: &[&Tensor]| {
            let output = block(inputs);
            with_input_gradient(output.detach(), &output, Box::new(reached.clone()))
        };
        let output = self.inner.run(trains, inputs, Box::new(marked));
        self.end_block(false);
        output
    }

    fn backward(&mut self, loss: Tensor) -> Result<(), TchError> {
        self.end_block(true);
        self.inner.backward(loss)
    }
}

impl Drop for Reporting<'_, '_> {
    fn drop(&mut self) {
        self.uses.log.take(false);
    }
}
