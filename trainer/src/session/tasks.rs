//! Tasks other than gradients: encoding, validation, sample images, exports and checkpoints.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use coord_blobs::Blob;
use coord_job::settings::GenerationConfig;
use coord_job::{Output, parameters};
use coord_model::resources::COPIED_STATE_BYTES;
use coord_proto::v1::ResultFile;
use coord_proto::worker::{Checkpoint, report};

use super::codec::ImageCodec;
use super::outbox::{IfFull, Outbox};
use super::pipes::Reporter;
use crate::engine::TrainEngine;
use crate::export;
use crate::job::Job;
use crate::latents::{Latent, SizeConditioning};
use crate::tensor_file::Content;
use crate::text_cache::PromptEncoder;
use crate::torch::{Backend, catch_panic};
use crate::watchdog::timed;

/// A CPU worker's memory plan leaves only this much beyond what its steps need.
const SPARE_HOST_BYTES: u64 = 32 << 20;

/// How much host memory a trainer may fill with files that it has not written yet.
fn spare_host_bytes(backend: Backend) -> u64 {
    if backend.is_gpu() { COPIED_STATE_BYTES } else { SPARE_HOST_BYTES }
}

pub struct TaskRunner {
    job: Arc<Job>,
    backend: Backend,
    reporter: Reporter,
    outbox: Outbox,
    codec: ImageCodec,
    prompt_encoder: Option<PromptEncoder>,
    /// As in the memory plan, until memory runs out.
    resident_text_bytes: u64,
    started: SystemTime,
    last_checkpoint: Instant,
    writing: Option<JoinHandle<()>>,
}

impl TaskRunner {
    pub fn new(job: Arc<Job>, backend: Backend, resident_text_bytes: u64, reporter: Reporter) -> Self {
        Self {
            codec: ImageCodec::new(job.clone(), backend.device),
            outbox: Outbox::new(job.blobs.clone(), reporter.clone(), spare_host_bytes(backend)),
            job,
            backend,
            reporter,
            prompt_encoder: None,
            resident_text_bytes,
            started: SystemTime::now(),
            last_checkpoint: Instant::now(),
            writing: None,
        }
    }

    pub fn encode(&mut self, position: usize, upcoming: &[usize]) -> Result<Blob> {
        self.prompt_encoder = None;
        let record = self.job.image(position)?;
        let views = catch_panic(|| self.codec.encode_file(position, upcoming))
            .map_err(|error| self.with_oom_hint(error, "set `tiled_vae = true` or a lower `resolution`"))
            .with_context(|| format!("cannot encode {}", record.name))?;
        Ok(self.job.blobs.put(&Latent::write_all(&views)?)?)
    }

    pub fn encode_prompt(&mut self, prompt: &str) -> Result<Blob> {
        self.codec.unload();
        let bytes = catch_panic(|| {
            let encoder = match self.prompt_encoder.take() {
                Some(encoder) => encoder,
                None => PromptEncoder::load(&self.job, self.backend.device, self.resident_text_bytes)?,
            };
            self.prompt_encoder.insert(encoder).encode(&self.job, prompt)
        });
        if self.resident_text_bytes > 0
            && bytes.as_ref().is_err_and(|error| self.backend.is_out_of_memory(error))
        {
            self.warn("memory ran out; going on with the text encoder loaded one block at a time".into());
            self.resident_text_bytes = 0;
            self.finish_encoding()?;
            return self.encode_prompt(prompt);
        }
        let bytes = bytes.map_err(|error| self.with_oom_hint(error, "use a larger device"));
        Ok(self.job.blobs.put(&bytes.context("cannot encode a prompt")?)?)
    }

    /// Adds `hint` to an out-of-memory error. Encoding has no fallback plan that would change its result.
    fn with_oom_hint(&self, error: anyhow::Error, hint: &str) -> anyhow::Error {
        match self.backend.is_out_of_memory(&error) {
            true => error.context(format!("memory ran out; free some, or {hint}")),
            false => error,
        }
    }

    pub fn encode_generated(
        &mut self,
        engine: &mut TrainEngine,
        generation: &GenerationConfig,
    ) -> Result<Blob> {
        self.prompt_encoder = None;
        let latent = engine.retry_on_oom(|engine| {
            let image = self.codec.generate(engine, generation)?;
            self.codec.encode(&image, SizeConditioning::whole(generation.size))
        });
        Ok(self.job.blobs.put(&Latent::write_all(&[latent.context("cannot generate a class image")?])?)?)
    }

    fn warn(&self, text: String) {
        self.reporter.send(report::Body::Warning(text));
    }

    pub fn finish_encoding(&mut self) -> Result<()> {
        self.codec.unload();
        self.prompt_encoder = None;
        self.backend.release_cache()
    }

    /// Runs the tasks that are due after a step. The coordinator
    /// requests the last step's outputs itself, so that it can retry them.
    pub fn after_step(&mut self, engine: &mut TrainEngine, rank: usize, members: usize) -> Result<()> {
        let job = self.job.clone();
        let (settings, step) = (&job.manifest.settings, engine.state.step);
        self.outbox.publish_held(IfFull::Skip)?;
        if step >= job.manifest.steps() {
            return Ok(());
        }
        for output in job.manifest.outputs_at(step).into_iter().filter(|output| output.rank(members) == rank)
        {
            match output {
                Output::Model => self.export(engine, IfFull::Skip)?,
                Output::Sample(prompt) => self.generate_sample(engine, prompt, IfFull::Skip),
            }
        }
        if rank == 0 && settings.checkpoint.every.is_due(step, self.last_checkpoint.elapsed()) {
            self.checkpoint_in_background(engine)?;
        }
        Ok(())
    }

    fn checkpoint_content(&self, engine: &mut TrainEngine) -> Result<Content<'static>> {
        engine.retry_on_oom(|engine| engine.state.checkpoint(&self.job.id))
    }

    pub fn snapshot(&self, engine: &mut TrainEngine) -> Result<Vec<u8>> {
        self.release_host_cache()?;
        self.checkpoint_content(engine)?.to_bytes()
    }

    /// Where memory allows, the step waits only for a copy, which another thread writes. A failed write only warns.
    fn checkpoint_in_background(&mut self, engine: &mut TrainEngine) -> Result<()> {
        self.finish_writing();
        let (content, step) = (self.checkpoint_content(engine)?, engine.state.step);
        let (blobs, reporter) = (self.job.blobs.clone(), self.reporter.clone());
        let announce = move |written| match written {
            Ok(state) => announce_checkpoint(&reporter, step, state),
            Err(error) => {
                reporter.send(report::Body::Warning(format!("no checkpoint at step {step}: {error}")))
            }
        };
        if content.bytes() <= spare_host_bytes(self.backend) {
            let bytes = content.to_bytes()?;
            self.writing = Some(thread::spawn(move || announce(blobs.put(&bytes))));
        } else {
            announce(self.outbox.put(&content));
        }
        self.last_checkpoint = Instant::now();
        Ok(())
    }

    /// Writes the checkpoint that a job stops or ends with.
    pub fn checkpoint(&mut self, engine: &mut TrainEngine) -> Result<()> {
        self.finish_writing();
        let state = self.outbox.put_when_there_is_room(&self.checkpoint_content(engine)?)?;
        announce_checkpoint(&self.reporter, engine.state.step, state);
        Ok(())
    }

    /// Returns when every file has been reported.
    pub fn flush(&mut self) -> Result<()> {
        self.finish_writing();
        self.outbox.publish_held(IfFull::Wait)
    }

    fn finish_writing(&mut self) {
        if let Some(writing) = self.writing.take() {
            let _ = writing.join();
        }
    }

    /// The validation loss, or `None` without validation images. A failure only warns.
    pub fn validate(&mut self, engine: &mut TrainEngine) -> Option<f64> {
        self.job.manifest.validation_images.first()?;
        let loss = engine.with_exported_weights(TrainEngine::validate);
        loss.map_err(|error| self.warn(format!("the held-out loss could not be measured: {error:#}"))).ok()
    }

    pub fn export(&mut self, engine: &mut TrainEngine, if_full: IfFull) -> Result<()> {
        let (loss, step) = (self.validate(engine), engine.state.step);
        self.release_host_cache()?;
        engine.with_exported_weights(|engine| self.publish_model(engine, step, loss, if_full))
    }

    fn publish_model(
        &mut self,
        engine: &TrainEngine,
        step: u32,
        loss: Option<f64>,
        if_full: IfFull,
    ) -> Result<()> {
        for (path, content) in export::files(&self.job, &engine.state, self.started)? {
            let validation_loss = loss.filter(|_| path == self.job.manifest.model_path(step));
            // A folder's last file marks it as complete, so none may follow one that was skipped.
            if !self.outbox.publish(
                ResultFile { path, blob: None, step, validation_loss },
                &content,
                if_full,
            )? {
                break;
            }
        }
        Ok(())
    }

    /// A prompt starts from the same noise at every step, so that its images can be compared. A failure only warns.
    pub fn generate_sample(&mut self, engine: &mut TrainEngine, prompt: u32, if_full: IfFull) {
        let (job, step) = (self.job.clone(), engine.state.step);
        let generated = engine.with_exported_weights(|engine| {
            let generation =
                job.manifest.samples().nth(prompt as usize).context("the job has no such prompt")?;
            let kind = ("sample", generation.size, engine.memory_plan());
            let image = timed(kind, || self.codec.generate(engine, &generation))?;
            Ok(Content::Bytes(parameters::png(
                &image,
                Some(job.manifest.sample_parameters(&generation, step)),
            )?))
        });
        let path = job.manifest.sample_path(step, prompt);
        let file = ResultFile { path: path.clone(), step, ..Default::default() };
        if let Err(error) = generated.and_then(|png| self.outbox.publish(file, &png, if_full)) {
            self.warn(format!("{path} could not be generated: {error:#}"));
        }
    }

    /// Frees a CPU's idle tensor blocks. Files are built outside that pool, so their memory would add to it.
    fn release_host_cache(&self) -> Result<()> {
        if self.backend.is_gpu() { Ok(()) } else { self.backend.release_cache() }
    }
}

fn announce_checkpoint(reporter: &Reporter, step: u32, state: Blob) {
    reporter.send_with(report::Body::Checkpoint(Checkpoint { step, state: Some(state.into()) }), Some(state));
}
