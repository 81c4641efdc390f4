//! Holds a job's networks and training state on one device, and loads them anew when memory runs out.

mod gradients;
mod updates;

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use coord_blobs::{Blob, Digest};
use coord_job::Slots;
use coord_model::resources::{Setup, has_working_copy};
use coord_model::trainable::TrainableSpec;
use coord_proto::worker::report::Body as Report;
use coord_proto::worker::{MemoryPlan, Updated};
pub use gradients::{ComputeOutcome, Overlap};
use tch::{Device, Kind, Tensor};

use crate::blockwise::BlockwiseStep;
use crate::fused::{self, Fusion};
use crate::inputs::{Inputs, inputs};
use crate::job::Job;
use crate::loss_scale::LossScale;
use crate::memory_plans::MemoryPlans;
use crate::networks::Networks;
use crate::nn::{AttentionKernel, Placement};
use crate::pass_graphs::PassGraphs;
use crate::state::State;
use crate::streaming::{ConvertedWeights, WeightStream};
use crate::text_cache::TextCache;
use crate::torch::{Backend, catch_panic};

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

    pub fn unload(&mut self) -> Result<()> {
        (self.graphs, self.networks) = (None, None);
        self.backend.release_cache()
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
}
