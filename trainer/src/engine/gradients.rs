//! Accumulates the gradients of slots, in micro-batches, and redoes them after an fp16 overflow.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use coord_job::{Example, settings, validation_examples};
use coord_proto::worker::report::Body as Report;
use coord_proto::worker::{MemoryPlan, fault};
use coord_step::{Slot, Step};
use tch::{Kind, Tensor};

use super::TrainEngine;
use crate::buckets::Bucket;
use crate::family::TrainingSample;
use crate::job::DeviceError;
use crate::pass_graphs::PassGraphs;
use crate::state::{ReducedGrad, norm};
use crate::torch::{catch_panic, download};
use crate::watchdog::timed;

#[derive(Debug)]
pub enum ComputeOutcome {
    /// The gradients of the first `slots` requested slots have been accumulated.
    Done { slots: usize, loss: f64 },
    /// Memory ran out or fp16 overflowed, so the gradient was zeroed. The text says how the retry will differ.
    Discarded(String),
}

/// The buckets of a gradient that is reduced while it is computed.
pub struct Overlap {
    pub buckets: Vec<Bucket>,
    /// Takes a complete bucket, and the loss scale that is on it.
    pub send: Rc<SendBucket>,
}

type SendBucket = dyn Fn(&Bucket, f64);

/// A micro-batch whose kernels have been queued, with two scalars that are still on the device.
struct QueuedBatch {
    examples: Vec<Example>,
    loss: Tensor,
    /// The norm of the accumulated gradient after this micro-batch, at the loss scale.
    norm: Tensor,
}

impl TrainEngine {
    /// Accumulates the gradients of a prefix of `slots`. A CPU takes one micro-batch. A GPU takes all of them, because
    /// the host then synchronizes with it only once. `begin` is given each micro-batch, and says how many of its slots to
    /// take; zero ends the prefix. `overlap` applies to the pass that completes `slots`.
    pub fn compute(
        &mut self,
        step: Step,
        slots: &[Slot],
        overlap: Option<&Overlap>,
        mut begin: impl FnMut(&[Slot]) -> usize,
    ) -> Result<ComputeOutcome> {
        let scale = if self.compute == Kind::Half { self.loss_scale.get() } else { 1.0 };
        let train = &self.job.manifest.settings.train;
        self.is_text_frozen =
            train.stop_text_encoder.is_some() && train.has_stopped_text(step.0, self.job.manifest.steps());
        let (mut queued, mut taken) = (Vec::new(), 0);
        let results = catch_panic(|| {
            self.rescale_grad(scale);
            while taken == 0 || taken < slots.len() && self.backend.is_gpu() {
                let (largest, _) = self.micro_batch(step, &slots[taken..]);
                let allowed = begin(&slots[taken..][..largest]);
                let (count, examples) = self.micro_batch(step, &slots[taken..][..allowed]);
                if count == 0 {
                    break;
                }
                taken += count;
                // The next step will most likely assign the same slots to this worker.
                let (next_step, next_slots) =
                    if taken < slots.len() { (step, &slots[taken..]) } else { (step.next(), slots) };
                let (_, upcoming) = self.micro_batch(next_step, next_slots);
                self.inputs.expect(&[&examples[..], &upcoming].concat());
                queued.push(self.enqueue(examples, scale, overlap.filter(|_| taken == slots.len()))?);
            }
            if queued.is_empty() {
                return Ok(Vec::new());
            }
            self.read_results(&queued, taken == self.job.manifest.settings.train.batch.get() as usize)
        });
        let warning = match results {
            Ok(results) => {
                match results.iter().position(|pair| !pair.iter().all(|value| value.is_finite())) {
                    None => {
                        self.grad_norm = results.last().map(|[_, norm]| norm / scale).or(self.grad_norm);
                        return Ok(ComputeOutcome::Done {
                            slots: taken,
                            loss: results.iter().map(|[loss, _]| loss).sum(),
                        });
                    }
                    Some(first) => self.recover_from_overflow(step, &queued[first].examples)?,
                }
            }
            Err(error) => self.recover_from_oom(error)?,
        };
        self.clear();
        Ok(ComputeOutcome::Discarded(warning))
    }

    /// Whether one call of [`Self::compute`] can take all of `slots`.
    pub fn takes_at_once(&mut self, step: Step, slots: &[Slot]) -> bool {
        self.backend.is_gpu() || self.micro_batch(step, slots).0 == slots.len()
    }

    /// Accumulates all of `slots`, and returns their summed loss. The gradient must start at zero.
    pub fn compute_all(&mut self, step: Step, slots: &[Slot]) -> Result<f64> {
        let (mut done, mut total_loss) = (0, 0.0);
        while done < slots.len() {
            (done, total_loss) = match self.compute(step, &slots[done..], None, <[Slot]>::len)? {
                ComputeOutcome::Done { slots, loss } => (done + slots, total_loss + loss),
                ComputeOutcome::Discarded(warning) => {
                    (self.report)(Report::Warning(warning));
                    (0, 0.0)
                }
            };
        }
        Ok(total_loss)
    }

    /// How many of `slots` one micro-batch holds, and their examples. A block-wise update takes all of them together.
    fn micro_batch(&mut self, step: Step, slots: &[Slot]) -> (usize, Vec<Example>) {
        let (mut taken, mut examples) = (0, Vec::new());
        for slot in slots {
            let group = self.slots.examples(step.0, slot.0);
            let MemoryPlan { micro_batch, blockwise_update, .. } = self.memory_plan();
            if taken > 0 && examples.len() + group.len() > micro_batch as usize && !blockwise_update {
                break;
            }
            examples.extend(group);
            taken += 1;
        }
        (taken, examples)
    }

    fn enqueue(
        &mut self,
        examples: Vec<Example>,
        scale: f64,
        overlap: Option<&Overlap>,
    ) -> Result<QueuedBatch> {
        let size = |example: &Example| self.job.manifest.image(example.image).map(|one| one.size);
        let key = (
            Vec::from_iter(examples.iter().map(size)),
            self.memory_plan(),
            self.compute,
            self.networks.is_some(),
            overlap.is_some(),
        );
        timed(key, || {
            let passes = self.passes(&examples)?;
            let (losses, norm) = match self.memory_plan() {
                MemoryPlan { blockwise_update: true, .. } => self.measure_blockwise(passes, scale)?,
                _ => {
                    let losses = (1..).zip(&passes).map(|(number, pass)| {
                        self.run_pass(pass, scale, overlap.filter(|_| number == passes.len()))
                    });
                    (losses.collect::<Result<_>>()?, norm(&self.state.parameters.grad)?)
                }
            };
            let loss = losses.into_iter().reduce(|sum, loss| sum + loss).context("a slot has no image")?;
            Ok(QueuedBatch { loss, norm, examples })
        })
    }

    fn run_pass(
        &mut self,
        samples: &[TrainingSample],
        scale: f64,
        overlap: Option<&Overlap>,
    ) -> Result<Tensor> {
        let plan = self.memory_plan();
        let inputs = self.networks()?.training_inputs(samples, scale)?;
        let networks = self.networks.as_ref().context("the networks are not loaded")?;
        if let Some(Overlap { buckets, send }) = overlap {
            let send = send.clone();
            return networks.run_pass_in_buckets(
                &inputs,
                plan.gradient_checkpointing,
                buckets,
                move |bucket| send(bucket, scale),
            );
        }
        if !(plan.graphs && plan.suits_graphs()) {
            return networks.run_pass(&inputs, plan.gradient_checkpointing);
        }
        let graphs = self
            .graphs
            .get_or_insert_with(|| PassGraphs::new(self.backend, self.compute, plan.gradient_checkpointing));
        let loss = graphs.run(networks, inputs, &self.state.parameters.grad);
        graphs.reports.drain(..).for_each(&self.report);
        loss
    }

    /// Adds `passes` to the step. Returns their losses, and the norm of the whole step's gradient.
    fn measure_blockwise(
        &mut self,
        passes: Vec<Vec<TrainingSample>>,
        scale: f64,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let earlier = self.blockwise.passes.len();
        self.blockwise.passes.extend(passes);
        self.blockwise.scale = scale;
        // Only the norm reveals that fp16 overflowed in the backward pass.
        let needs_norm =
            self.job.manifest.settings.train.max_grad_norm.get() > 0.0 || self.compute == Kind::Half;
        self.networks()?;
        let networks = self.networks.as_ref().context("the networks are not loaded")?;
        let (mut losses, norm) = self.blockwise.measure(networks, &self.state, needs_norm)?;
        Ok((losses.split_off(earlier), norm))
    }

    /// Reads each micro-batch's loss and gradient norm. This is the only device synchronization in a single worker's
    /// step, so if `is_whole_batch` it also fetches what the optimizer will need.
    fn read_results(&mut self, queued: &[QueuedBatch], is_whole_batch: bool) -> Result<Vec<[f64; 2]>> {
        let mut tensors =
            vec![Tensor::stack(&Vec::from_iter(queued.iter().flat_map(|one| [&one.loss, &one.norm])), 0)];
        if is_whole_batch {
            let grad = self.grad();
            tensors.extend(self.state.sample(&grad));
        }
        let size = |example: &Example| self.job.manifest.image(example.image).map(|one| one.size);
        let sizes = BTreeSet::from_iter(queued.iter().flat_map(|one| &one.examples).map(size));
        let activity = self.graphs.as_mut().map(|graphs| std::mem::take(&mut graphs.activity));
        let mut fetched =
            timed(("wait", sizes, queued.len(), activity, self.memory_plan()), || download(&tensors));
        self.grad_sample = fetched.drain(1..).next();
        Ok(Vec::<f64>::try_from(&fetched[0])?.as_chunks().0.into())
    }

    /// The examples' samples, in groups that can share a pass: up to a micro-batch of one size and context length.
    fn passes(&mut self, examples: &[Example]) -> Result<Vec<Vec<TrainingSample>>> {
        let mut groups = BTreeMap::<_, Vec<Vec<_>>>::new();
        for example in examples {
            let sample = self.inputs.take(example)?;
            let passes = groups
                .entry((sample.input.size(), self.job.model.tokenizer.context_length(&sample.prompt)))
                .or_default();
            match passes.last_mut().filter(|pass| pass.len() < self.memory_plan().micro_batch as usize) {
                Some(pass) => pass.push(sample),
                None => passes.push(vec![sample]),
            }
        }
        Ok(groups.into_values().flatten().collect())
    }

    fn recover_from_overflow(&mut self, step: Step, examples: &[Example]) -> Result<String> {
        if self.compute == Kind::Half && self.loss_scale.overflowed() {
            return Ok(format!(
                "fp16 overflowed in step {step}; redoing it at loss scale {}",
                self.loss_scale.get()
            ));
        }
        let may_use_fp32 = self.job.manifest.settings.train.precision == settings::Precision::Auto;
        if self.compute == Kind::Half && may_use_fp32 {
            self.compute = Kind::Float;
            self.unload()?;
            return Ok(format!("fp16 keeps overflowing in step {step}; going on in fp32"));
        }
        let name = |example: &Example| Ok(self.job.image(example.image)?.name.as_str());
        let names = examples.iter().map(name).collect::<Result<Vec<_>>>()?.join(", ");
        let hint = if self.compute == Kind::Half { ", or set precision = \"auto\"" } else { "" };
        bail!(DeviceError(
            fault::Kind::NotFinite,
            format!(
                "the loss or its gradient is not finite in step {step}, on {names}; lower `learning_rate`{hint}"
            )
        ))
    }

    fn rescale_grad(&mut self, scale: f64) {
        if scale != self.grad_scale {
            self.state.parameters.grad *= scale / self.grad_scale;
            self.grad_scale = scale;
        }
    }

    /// The accumulated gradient, with the loss scale removed. More slots may still be added.
    pub fn grad(&mut self) -> Tensor {
        self.rescale_grad(1.0);
        self.state.parameters.grad.shallow_clone()
    }

    /// The accumulated gradient of a worker that has computed the whole batch, and so needs no all-reduce.
    pub fn grad_as_reduced(&mut self) -> ReducedGrad {
        let mut reduced = ReducedGrad::new(self.grad(), self.grad_norm);
        reduced.sample = self.grad_sample.take();
        reduced
    }

    pub fn clear(&mut self) {
        let _ = self.state.parameters.grad.zero_();
        (self.grad_norm, self.grad_sample) = (None, None);
        self.blockwise.passes.clear();
    }

    /// The mean loss on the validation images.
    pub fn validate(&mut self) -> Result<f64> {
        let (examples, mut sum) = (validation_examples(&self.job.manifest), 0.0);
        for examples in examples
            .chunk_by(|a, b| a.image == b.image)
            .flat_map(|group| group.chunks(self.memory_plan().micro_batch.max(1) as usize))
            .collect::<Vec<_>>()
        {
            for pass in self.passes(examples)? {
                sum += self.networks()?.evaluate(&pass)?;
            }
        }
        Ok(sum / examples.len() as f64)
    }
}
