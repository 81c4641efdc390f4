//! One device's work on a job: summing the gradients of slots, within its memory and precision.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coord_blobs::Blob;
use coord_job::{Example, Slots, settings, validation_examples};
use coord_model::needs::{Setup, has_working_copy};
use coord_model::trainee::Trainee;
use coord_proto::worker::{Savers, fault};
use coord_step::{Slot, Step};
use tch::{Device, Kind, Tensor};

use crate::family::{Lesson, TextCache};
use crate::job::{DeviceError, Job};
use crate::latents::Latent;
use crate::loss_scale::LossScale;
use crate::networks::Networks;
use crate::nn::{AttentionKernel, Placement};
use crate::state::{State, norm};
use crate::torch::{Backend, attempt};
use crate::watchdog::timed;

#[derive(Debug)]
pub enum Pass {
    /// The first `slots` of those asked for are now in the sum.
    Done { slots: usize, loss: f64 },
    /// The sum was spoilt and is zero again. The next try will go differently, as this says.
    Spoilt(String),
}

pub struct Learner {
    pub state: State,
    job: Arc<Job>,
    backend: Backend,
    compute: Kind,
    savers: Savers,
    fallbacks: VecDeque<Savers>,
    networks: Option<Networks>,
    text: TextCache,
    slots: Slots,
    latents: Vec<Blob>,
    loss_scale: LossScale,
    /// The loss scale that the sum is in at the moment.
    sum_scale: f64,
    /// That of the true gradients, as of the last pass.
    sum_norm: Option<f64>,
}

impl Learner {
    pub fn new(
        job: Arc<Job>,
        backend: Backend,
        compute: Kind,
        ladder: Vec<Savers>,
        trainee: Trainee,
        latents: Vec<Blob>,
    ) -> Result<Self> {
        let mut fallbacks = VecDeque::from(ladder);
        let savers = fallbacks.pop_front().context("no way of running the job was planned")?;
        let (manifest, device) = (&job.manifest, optimizer_device(backend, savers));
        Ok(Self {
            state: State::new(manifest, &job.model, trainee, backend.device, device)?,
            text: TextCache::default(),
            slots: Slots::new(&job.manifest),
            job,
            backend,
            compute,
            savers,
            fallbacks,
            networks: None,
            latents,
            loss_scale: LossScale::new(),
            sum_scale: 1.0,
            sum_norm: None,
        })
    }

    pub fn savers(&self) -> Savers {
        self.savers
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
            narrow_weights: self.savers.narrow_weights,
            attention: if self.savers.chunked_attention {
                AttentionKernel::Chunked
            } else {
                AttentionKernel::Fused
            },
            working_copy: has_working_copy(
                &self.state.parameters.trainee,
                self.state.parameters.values.numel() as u64,
                &Setup {
                    compute_bytes: self.compute.elt_size_in_bytes() as u64,
                    recompute: self.savers.recompute,
                    ..Default::default()
                },
            ),
        };
        let networks = match self.networks.take() {
            Some(networks) => networks,
            None => {
                let Job { model, manifest, .. } = &*self.job;
                let tokens =
                    |prompts: BTreeSet<String>| prompts.iter().map(|prompt| self.tokens(prompt)).collect();
                let prompts: Option<Result<Vec<_>>> = manifest.prompts().map(tokens);
                Networks::load(
                    model,
                    &manifest.settings,
                    placement,
                    &self.state.parameters,
                    (prompts.transpose()?.as_deref(), &self.text),
                )?
            }
        };
        Ok(self.networks.insert(networks))
    }

    pub fn tokens(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(self
            .job
            .model
            .tokenizer
            .encode(prompt, self.job.manifest.reading(&self.state.parameters.trainee))?
            .ids)
    }

    pub fn make_room_for_vae(&mut self) -> Result<()> {
        if self.savers.unload_to_decode { self.unload() } else { Ok(()) }
    }

    /// The mean loss on the held-out pictures.
    pub fn validate(&mut self) -> Result<f64> {
        let (examples, mut sum) = (validation_examples(&self.job.manifest), 0.0);
        for examples in examples
            .chunk_by(|a, b| a.picture == b.picture)
            .flat_map(|own| own.chunks(self.savers.micro_batch.max(1) as usize))
            .collect::<Vec<_>>()
        {
            let lessons = self.lessons(examples)?;
            sum += self.networks()?.evaluate(&lessons)?;
        }
        Ok(sum / examples.len() as f64)
    }

    pub fn unload(&mut self) -> Result<()> {
        self.networks = None;
        self.backend.release_cache()
    }

    /// Adds as many of `slots` to the sum as one micro-batch holds.
    pub fn compute(&mut self, step: Step, slots: &[Slot]) -> Result<Pass> {
        let mut examples = Vec::new();
        let mut taken = 0;
        for slot in slots {
            let own = self.slots.examples(step.0, slot.0);
            if taken > 0 && examples.len() + own.len() > self.savers.micro_batch as usize {
                break;
            }
            examples.extend(own);
            taken += 1;
        }
        let size =
            |example: &Example| self.job.manifest.picture(example.picture).map(|one| one.size.to_string());
        let sizes: Vec<_> = examples.iter().map(size).collect();
        let kind = (sizes, self.savers, self.compute, self.networks.is_some());
        let remedy = match timed(kind, || attempt(|| self.learn(&examples))) {
            Ok(loss) if loss.is_finite() => return Ok(Pass::Done { slots: taken, loss }),
            Ok(_) => self.after_overflow(step, &examples)?,
            Err(error) => self.after_failure(error)?,
        };
        self.clear();
        Ok(Pass::Spoilt(remedy))
    }

    /// The examples' loss, or something that is not finite if any gradient is not.
    fn learn(&mut self, examples: &[Example]) -> Result<f64> {
        let scale = if self.compute == Kind::Half { self.loss_scale.get() } else { 1.0 };
        self.scale_sum(scale);
        let mut lessons = self.lessons(examples)?;
        lessons.sort_by_key(|lesson| lesson.input.size());

        let Savers { micro_batch, recompute, .. } = self.savers;
        let networks = self.networks()?;
        let buckets = lessons.chunk_by(|a, b| a.input.size() == b.input.size());
        let passes = buckets.flat_map(|bucket| bucket.chunks(micro_batch.max(1) as usize));
        let losses = passes.map(|pass| networks.learn(pass, recompute, scale)).collect::<Result<Vec<_>>>()?;
        // The only time in a lone worker's step that the host waits for the device.
        let loss = Tensor::stack(&losses, 0).sum(Kind::Double);
        let both = Vec::<f64>::try_from(
            Tensor::stack(&[loss, norm(&mut self.state.parameters.sum)?], 0).to_device(Device::Cpu),
        )?;
        self.sum_norm = Some(both[1] / scale);
        Ok(if both[1].is_finite() { both[0] } else { f64::NAN })
    }

    fn lessons(&mut self, examples: &[Example]) -> Result<Vec<Lesson>> {
        let mut lesson = |example: &Example| {
            let latent = self.latents.get(example.picture).context("a picture has not been encoded")?;
            let latent = Latent::read_one(&self.job.blobs.read(latent)?, example.randomness)?;
            let picture = self.job.picture(example.picture)?;
            let prompt = self
                .tokens(&self.job.manifest.variety(picture).prompt(&picture.caption, example.randomness))?;
            Ok(self.networks()?.family.lesson(example, &latent, prompt))
        };
        examples.iter().map(&mut lesson).collect()
    }

    fn after_overflow(&mut self, step: Step, examples: &[Example]) -> Result<String> {
        if self.compute == Kind::Half && self.loss_scale.overflowed() {
            return Ok(format!(
                "fp16 overflowed in step {step}; redoing it at loss scale {}",
                self.loss_scale.get()
            ));
        }
        let may_widen = self.job.manifest.settings.train.precision == settings::Precision::Auto;
        if self.compute == Kind::Half && may_widen {
            (self.compute, self.text) = (Kind::Float, TextCache::default());
            self.unload()?;
            return Ok(format!("fp16 keeps overflowing in step {step}; going on in fp32"));
        }
        let name = |example: &Example| Ok(self.job.picture(example.picture)?.name.as_str());
        let names = examples.iter().map(name).collect::<Result<Vec<_>>>()?.join(", ");
        let or_widen = if self.compute == Kind::Half { ", or set precision = \"auto\"" } else { "" };
        bail!(DeviceError(
            fault::Kind::NotFinite,
            format!(
                "the loss or its gradient is not finite in step {step}, on {names}; lower `learning_rate`{or_widen}"
            )
        ))
    }

    /// Moves one rung down the ladder if the failure was for want of memory.
    pub fn after_failure(&mut self, error: anyhow::Error) -> Result<String> {
        if !self.backend.is_out_of_memory(&error) {
            return Err(error);
        }
        let Some(savers) = self.fallbacks.pop_front() else {
            return Err(error.context("memory ran out with every saver on; free some, or lower `resolution`"));
        };
        self.savers = savers;
        self.unload()?;
        self.state.move_optimizer(optimizer_device(self.backend, savers));
        Ok(format!("memory ran out; going on with {}", savers.describe()))
    }

    fn scale_sum(&mut self, scale: f64) {
        if scale != self.sum_scale {
            self.state.parameters.sum *= scale / self.sum_scale;
            self.sum_scale = scale;
        }
    }

    /// The sum of the true gradients so far. More slots may still be added.
    pub fn sum(&mut self) -> Tensor {
        self.scale_sum(1.0);
        self.state.parameters.sum.shallow_clone()
    }

    pub fn clear(&mut self) {
        let _ = self.state.parameters.sum.zero_();
        self.sum_norm = None;
    }

    pub fn apply(&mut self, total: Tensor) -> Result<()> {
        self.update(self.state.step + 1, total)?;
        self.state.step += 1;
        Ok(())
    }

    /// Moves this worker's own weights by a whole step, and returns its loss. The sum must be zero.
    pub fn take_step_alone(&mut self, step: Step, warn: impl Fn(String)) -> Result<f64> {
        let slots: Vec<_> = (0..self.job.manifest.settings.train.batch.get()).map(Slot).collect();
        let (mut done, mut total_loss) = (0, 0.0);
        while done < slots.len() {
            (done, total_loss) = match self.compute(step, &slots[done..])? {
                Pass::Done { slots, loss } => (done + slots, total_loss + loss),
                Pass::Spoilt(remedy) => {
                    warn(remedy);
                    (0, 0.0)
                }
            };
        }
        let sum = self.sum();
        self.update(step.0, sum).map(|()| total_loss / slots.len() as f64)
    }

    fn update(&mut self, step: u32, total: Tensor) -> Result<()> {
        let known_norm = self.sum_norm.filter(|_| total.data_ptr() == self.state.parameters.sum.data_ptr());
        timed(("update", total.device()), || self.state.update(&self.job.manifest, step, total, known_norm))?;
        self.loss_scale.step_ended();
        self.clear();
        Ok(())
    }
}

fn optimizer_device(backend: Backend, savers: Savers) -> Device {
    if savers.host_optimizer { Device::Cpu } else { backend.device }
}
