//! Accumulates the gradients of slots on one device, and recovers from out-of-memory errors and fp16 overflow.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coord_blobs::{Blob, Digest};
use coord_job::{Example, Slots, settings, validation_examples};
use coord_model::resources::{Setup, has_working_copy};
use coord_model::trainable::TrainableSpec;
use coord_proto::worker::report::Body as Report;
use coord_proto::worker::{MemoryPlan, Updated, fault};
use coord_step::{Slot, Step};
use tch::{Device, Kind, Tensor};

use crate::blockwise::BlockwiseStep;
use crate::family::TrainingSample;
use crate::fused::{self, Fusion};
use crate::inputs::{Inputs, inputs};
use crate::job::{DeviceError, Job};
use crate::loss_scale::LossScale;
use crate::memory_plans::MemoryPlans;
use crate::networks::Networks;
use crate::nn::{AttentionKernel, Placement};
use crate::pass_graphs::PassGraphs;
use crate::state::{ReducedGrad, State, norm};
use crate::streaming::{ConvertedWeights, WeightStream};
use crate::text_cache::TextCache;
use crate::torch::{Backend, catch_panic, download};
use crate::watchdog::timed;

#[derive(Debug)]
pub enum ComputeOutcome {
    /// The gradients of the first `slots` requested slots have been accumulated.
    Done { slots: usize, loss: f64 },
    /// Memory ran out or fp16 overflowed, so the gradient was zeroed. The text says how the retry will differ.
    Discarded(String),
}

/// A micro-batch whose kernels have been queued, with two scalars that are still on the device.
struct QueuedBatch {
    examples: Vec<Example>,
    loss: Tensor,
    /// The norm of the accumulated gradient after this micro-batch, at the loss scale.
    norm: Tensor,
}

pub struct TrainEngine {
    pub state: State,
    job: Arc<Job>,
    backend: Backend,
    compute: Kind,
    memory_plans: MemoryPlans,
    report: Box<dyn Fn(Report)>,
    graphs: Option<PassGraphs>,
    networks: Option<Networks>,
    /// It outlives the networks, so that loading them again converts nothing.
    converted: Rc<ConvertedWeights>,
    blockwise: BlockwiseStep,
    /// The prompts for the text cache, or `None` if the text encoders run in every pass.
    prompts: Option<Vec<(String, Option<Blob>)>>,
    slots: Slots,
    inputs: Inputs,
    loss_scale: LossScale,
    /// The loss scale by which the accumulated gradient is currently multiplied.
    grad_scale: f64,
    /// The norm of the unscaled gradient after the last pass.
    grad_norm: Option<f64>,
    /// The gradient values that the optimizer reads on the host, if the last pass completed a batch.
    grad_sample: Option<Tensor>,
    /// Whether the step in progress comes after `stop_text_encoder`.
    is_text_frozen: bool,
    unreported: Vec<Updated>,
}

impl TrainEngine {
    /// `encodings` are the blobs of the manifest's images, followed by those of its cached prompts.
    pub fn new(
        job: Arc<Job>,
        backend: Backend,
        compute: Kind,
        plans: Vec<MemoryPlan>,
        trainable: TrainableSpec,
        mut encodings: Vec<Blob>,
        report: impl Fn(Report) + 'static,
    ) -> Result<Self> {
        let mut memory_plans = MemoryPlans::new(plans)?;
        let state = loop {
            let plan = memory_plans.current;
            match catch_panic(|| {
                State::new(&job.manifest, &job.model, trainable.clone(), backend.device, plan)
            }) {
                Err(error) if backend.is_out_of_memory(&error) => {
                    let helps = |next: &MemoryPlan| {
                        backend.is_gpu() && next.host_optimizer && !plan.host_optimizer
                            || next.blockwise_update && !plan.blockwise_update
                    };
                    report(Report::Warning(memory_plans.fall_back(error, helps)?));
                    backend.release_cache()?;
                }
                outcome => break outcome?,
            }
        };
        let conversion =
            format!("{:?} {:?}", job.manifest.model.files, job.manifest.settings.train.frozen_weights);
        let mut embeddings =
            encodings.split_off(job.manifest.all_images().count().min(encodings.len())).into_iter();
        let with_blobs =
            |prompts: Vec<_>| prompts.into_iter().map(|prompt| (prompt, embeddings.next())).collect();
        Ok(Self {
            state,
            prompts: job.manifest.cached_prompts(&*job.model.spec, &trainable).map(with_blobs),
            slots: Slots::new(&job.manifest),
            inputs: inputs(job.clone(), trainable, encodings, backend.is_gpu())?,
            converted: Rc::new(ConvertedWeights::new(job.blobs.clone(), Digest::of(conversion))),
            blockwise: BlockwiseStep::default(),
            job,
            backend,
            compute,
            memory_plans,
            report: Box::new(report),
            graphs: None,
            networks: None,
            loss_scale: LossScale::new(),
            grad_scale: 1.0,
            grad_norm: None,
            grad_sample: None,
            is_text_frozen: false,
            unreported: Vec::new(),
        })
    }

    pub fn memory_plan(&self) -> MemoryPlan {
        self.memory_plans.current
    }

    pub fn precision(&self) -> Kind {
        self.compute
    }

    /// Loads the networks unless they are loaded.
    pub fn networks(&mut self) -> Result<&Networks> {
        let placement = Placement {
            device: self.backend.device,
            compute: self.compute,
            rounding: self.job.manifest.settings.train.frozen_weights,
            narrow_weights: self.memory_plan().narrow_weights,
            attention: if self.memory_plan().chunked_attention {
                AttentionKernel::Chunked
            } else {
                AttentionKernel::Fused
            },
            offloaded_activations: self.memory_plan().offloaded_activations,
            resident_text_bytes: self.memory_plan().resident_text_bytes,
            channels_last: self.suits_channels_last(),
            working_copy: has_working_copy(
                &self.state.parameters.trainable,
                self.state.parameters.values.numel() as u64,
                &Setup {
                    compute_bytes: self.compute.elt_size_in_bytes() as u64,
                    gradient_checkpointing: self.memory_plan().gradient_checkpointing,
                    ..Default::default()
                },
            ),
        };
        let networks = match self.networks.take() {
            Some(networks) => networks,
            None => {
                let Job { model, manifest, .. } = &*self.job;
                let cache =
                    self.prompts.as_ref().map(|prompts| TextCache::load(&self.job, prompts, placement));
                let MemoryPlan { streamed_percent, stream_buffer_bytes, .. } = self.memory_plan();
                let stream = || {
                    WeightStream::new(
                        placement.device,
                        streamed_percent,
                        stream_buffer_bytes,
                        self.converted.clone(),
                    )
                };
                Networks::load(
                    model,
                    &manifest.settings,
                    placement,
                    &self.state.parameters,
                    cache.transpose()?,
                    (streamed_percent > 0).then(stream).map(Rc::new),
                )?
            }
        };
        networks.is_text_frozen.set(self.is_text_frozen);
        Ok(self.networks.insert(networks))
    }

    /// CUDA's own group norm would copy each image to channels-first, so the fused one must serve every norm. Convolutions'
    /// weights are rearranged as they are loaded, so they must be frozen and stay on the device as they are.
    fn suits_channels_last(&self) -> bool {
        let MemoryPlan { narrow_weights, streamed_percent, .. } = self.memory_plan();
        let trains_norms = match &self.state.parameters.trainable {
            TrainableSpec::Lora(lora) => lora.structure.norms,
            other => other.is_full(),
        };
        fused::is_enabled(Fusion::GroupNorm, self.compute)
            && !(trains_norms || narrow_weights || streamed_percent > 0)
    }

    pub fn tokens(&self, prompt: &str) -> Result<Vec<u32>> {
        self.job.tokens(prompt, &self.state.parameters.trainable)
    }

    pub fn unload_for_vae(&mut self) -> Result<()> {
        if self.memory_plan().unload_to_decode { self.unload() } else { Ok(()) }
    }

    /// Runs `work` with the weights that the job exports, and retries it as [`Self::retry_on_oom`] does. The trained weights
    /// come back bit for bit, since other members go on without this.
    pub fn with_exported_weights<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        if !self.job.manifest.settings.train.exports_average() {
            return self.retry_on_oom(work);
        }
        let mut values = self.state.parameters.values.shallow_clone();
        let trained =
            self.retry_on_oom(|_| Ok(values.to_device_(Device::Cpu, values.kind(), false, true)))?;
        self.retry_on_oom(|engine| {
            let outcome = catch_panic(|| {
                engine.state.write_average();
                work(engine)
            });
            values.copy_(&trained);
            outcome
        })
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

    pub fn unload(&mut self) -> Result<()> {
        (self.graphs, self.networks) = (None, None);
        self.backend.release_cache()
    }

    /// Accumulates the gradients of a prefix of `slots`. A CPU takes one micro-batch. A GPU takes all of them, because
    /// the host then synchronizes with it only once. `begin` is given each micro-batch, and says how many of its slots to
    /// take; zero ends the prefix.
    pub fn compute(
        &mut self,
        step: Step,
        slots: &[Slot],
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
                queued.push(self.enqueue(examples, scale)?);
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

    /// Accumulates all of `slots`, and returns their summed loss. The gradient must start at zero.
    pub fn compute_all(&mut self, step: Step, slots: &[Slot]) -> Result<f64> {
        let (mut done, mut total_loss) = (0, 0.0);
        while done < slots.len() {
            (done, total_loss) = match self.compute(step, &slots[done..], <[Slot]>::len)? {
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

    fn enqueue(&mut self, examples: Vec<Example>, scale: f64) -> Result<QueuedBatch> {
        let size = |example: &Example| self.job.manifest.image(example.image).map(|one| one.size);
        let key = (
            Vec::from_iter(examples.iter().map(size)),
            self.memory_plan(),
            self.compute,
            self.networks.is_some(),
        );
        timed(key, || {
            let passes = self.passes(&examples)?;
            let (losses, norm) = match self.memory_plan() {
                MemoryPlan { blockwise_update: true, .. } => self.measure_blockwise(passes, scale)?,
                _ => {
                    let losses = passes.iter().map(|pass| self.run_pass(pass, scale));
                    (losses.collect::<Result<_>>()?, norm(&self.state.parameters.grad)?)
                }
            };
            let loss = losses.into_iter().reduce(|sum, loss| sum + loss).context("a slot has no image")?;
            Ok(QueuedBatch { loss, norm, examples })
        })
    }

    fn run_pass(&mut self, samples: &[TrainingSample], scale: f64) -> Result<Tensor> {
        let plan = self.memory_plan();
        let inputs = self.networks()?.training_inputs(samples, scale)?;
        let networks = self.networks.as_ref().context("the networks are not loaded")?;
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

    fn apply_blockwise(&mut self, step: u32, norm: f64) -> Result<f64> {
        self.retry_on_oom(|engine| engine.networks().map(drop))?;
        let networks = self.networks.as_ref().context("the networks are not loaded")?;
        let sizes =
            Vec::from_iter(self.blockwise.passes.iter().map(|pass| (pass.len(), pass[0].input.size())));
        let apply = || self.blockwise.apply(networks, &mut self.state, &self.job.manifest, step, norm);
        catch_panic(|| timed(("block-wise update", sizes), apply))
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

    /// Falls back to the next memory plan if `error` is an out-of-memory error. Other errors are returned.
    fn recover_from_oom(&mut self, error: anyhow::Error) -> Result<String> {
        if !self.backend.is_out_of_memory(&error) {
            return Err(error);
        }
        let warning = self.memory_plans.fall_back(error, |_| true)?;
        (self.graphs, self.networks) = (None, None);
        self.state.shrink_to(self.memory_plan())?;
        self.unload().map(|()| warning)
    }

    /// Runs `work`, and retries it with the next memory plan each time that memory runs out.
    pub fn retry_on_oom<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            match catch_panic(|| work(self)) {
                Ok(done) => return Ok(done),
                Err(error) => {
                    let warning = self.recover_from_oom(error)?;
                    (self.report)(Report::Warning(warning));
                }
            }
        }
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

    pub fn apply(&mut self, reduced: ReducedGrad) -> Result<()> {
        self.update(self.state.step + 1, reduced)?;
        self.state.step += 1;
        Ok(())
    }

    /// The figures of this worker's updates since the last call, without those of speculative steps.
    pub fn take_updates(&mut self) -> Vec<Updated> {
        self.unreported.extract_if(.., |update| update.step <= self.state.step).collect()
    }

    /// Takes a whole optimizer step on this worker's weights, and returns the mean loss. The gradient must be zero.
    pub fn local_step(&mut self, step: Step, rate_scale: f64) -> Result<f64> {
        self.state.rate_scale = rate_scale;
        let slots: Vec<_> = (0..self.job.manifest.settings.train.batch.get()).map(Slot).collect();
        let (loss, reduced) = (self.compute_all(step, &slots)?, self.grad_as_reduced());
        self.update(step.0, reduced).map(|()| loss / slots.len() as f64)
    }

    fn update(&mut self, step: u32, mut reduced: ReducedGrad) -> Result<()> {
        let norm = match reduced.norm.filter(|_| !self.blockwise.passes.is_empty()) {
            Some(norm) => self.apply_blockwise(step, norm)?,
            None => self.retry_on_oom(|engine| {
                let key = ("update", reduced.values.device(), engine.memory_plan().host_optimizer);
                timed(key, || engine.state.update(&engine.job.manifest, step, &mut reduced))?;
                reduced.norm()
            })?,
        };
        let manifest = &self.job.manifest;
        self.unreported.push(Updated {
            step,
            learning_rate: self.state.applied_rate(manifest, step),
            gradient_norm: norm / f64::from(manifest.settings.train.batch.get()),
        });
        self.loss_scale.step_ended();
        self.clear();
        Ok(())
    }
}
