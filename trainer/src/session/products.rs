//! What a trainer makes besides gradients: latents, sample pictures, models and checkpoints.

use std::io::Cursor;
use std::rc::Rc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use coord_blobs::Blob;
use coord_job::{Purpose, Randomness, picture};
use coord_proto::v1::ResultFile;
use coord_proto::worker::{Checkpoint, report};
use image::{ImageFormat, RgbImage};
use tch::Kind;

use super::port::Reporter;
use crate::diffusion::normal;
use crate::job::{Job, JobError};
use crate::kohya;
use crate::latents::Latent;
use crate::learner::Learner;
use crate::nn::{Decoder, Encoder, Loader, Placement};
use crate::torch::{Backend, attempt};
use crate::watchdog::{timed, waiting};

/// A CPU's memory is planned for its steps, with no more than this to spare beside them.
const SPARE_HOST_BYTES: usize = 32 << 20;
const FULL_DISK_PAUSE: Duration = Duration::from_secs(1);

pub struct Products {
    job: Rc<Job>,
    backend: Backend,
    reporter: Reporter,
    encoder: Option<Encoder>,
    started: SystemTime,
    last_checkpoint: Instant,
    writing: Option<JoinHandle<()>>,
}

impl Products {
    pub fn new(job: Rc<Job>, backend: Backend, reporter: Reporter) -> Self {
        Self {
            job,
            backend,
            reporter,
            encoder: None,
            started: SystemTime::now(),
            last_checkpoint: Instant::now(),
            writing: None,
        }
    }

    /// Always in fp32: latents are shared between devices, and VAEs overflow in fp16.
    fn vae(&self) -> Loader<'_> {
        Loader::new(&self.job.model.vae, Placement::plain(self.backend.device), None)
    }

    pub fn encode(&mut self, position: usize) -> Result<Blob> {
        let wanted = self.job.picture(position)?;
        let decoded = picture::decode(&self.job.blobs.read(&wanted.file)?);
        let pixels = picture::fit(
            &decoded.map_err(|error| JobError(format!("{}: {error}", wanted.name)))?,
            wanted.size,
        );
        let encoder = match self.encoder.take() {
            Some(encoder) => encoder,
            None => Encoder::load(self.vae(), &self.job.model.architecture.vae)?,
        };
        let tiled = self.job.manifest.settings.train.tiled_vae;
        let latent =
            timed(pixels.dimensions(), || Latent::encode(self.encoder.insert(encoder), &pixels, tiled));
        Ok(self
            .job
            .blobs
            .put(&latent.with_context(|| format!("cannot encode {}", wanted.name))?.to_bytes()?)?)
    }

    pub fn finish_encoding(&mut self) -> Result<()> {
        self.encoder = None;
        self.backend.release_cache()
    }

    /// What is due after a step. The first member saves, and the sample prompts are dealt round.
    /// The last step's products are asked for by the coordinator, which can ask again.
    pub fn after_step(&mut self, learner: &mut Learner, rank: usize, members: usize) -> Result<()> {
        let job = self.job.clone();
        let (settings, step) = (&job.manifest.settings, learner.state.step);
        if step >= job.manifest.steps() {
            return Ok(());
        }
        if rank == 0 && settings.output.every.is_some_and(|every| step.is_multiple_of(every.get())) {
            self.export(learner)?;
        }
        if settings.samples.every.is_some_and(|every| step.is_multiple_of(every.get())) {
            (rank..settings.samples.prompts.len())
                .step_by(members)
                .for_each(|prompt| self.draw(learner, prompt as u32));
        }
        // Last, since resuming from it does not come back to this step.
        if rank == 0 && settings.checkpoint.every.is_due(step, self.last_checkpoint.elapsed()) {
            self.checkpoint_in_passing(learner)?;
        }
        Ok(())
    }

    pub fn snapshot(&self, learner: &mut Learner) -> Result<Vec<u8>> {
        self.make_room()?;
        learner.state.to_checkpoint(&self.job.id)
    }

    /// Only the copy is made on the step's path. One that cannot be written is not worth a job.
    fn checkpoint_in_passing(&mut self, learner: &mut Learner) -> Result<()> {
        self.finish_writing();
        let (bytes, step) = (self.snapshot(learner)?, learner.state.step);
        let may_overlap = self.backend.is_gpu() || bytes.len() <= SPARE_HOST_BYTES;
        let (blobs, reporter) = (self.job.blobs.clone(), self.reporter.clone());
        self.writing = Some(thread::spawn(move || match blobs.put(&bytes) {
            Ok(state) => announce_checkpoint(&reporter, step, state),
            Err(error) => {
                reporter.send(report::Body::Warning(format!("no checkpoint at step {step}: {error}")))
            }
        }));
        if !may_overlap {
            self.finish_writing();
        }
        self.last_checkpoint = Instant::now();
        Ok(())
    }

    /// The checkpoint that a job stops or ends with.
    pub fn checkpoint(&mut self, learner: &mut Learner) -> Result<()> {
        self.finish_writing();
        let state = self.put_patiently(&self.snapshot(learner)?)?;
        announce_checkpoint(&self.reporter, learner.state.step, state);
        Ok(())
    }

    pub fn finish_writing(&mut self) {
        if let Some(writing) = self.writing.take() {
            let _ = writing.join();
        }
    }

    pub fn export(&self, learner: &Learner) -> Result<()> {
        self.make_room()?;
        let (manifest, state) = (&self.job.manifest, &learner.state);
        let blob =
            self.put_patiently(&kohya::export(&state.adapters, manifest, state.step, self.started)?)?;
        self.publish(manifest.model_path(state.step), blob);
        Ok(())
    }

    /// A sample that fails is not worth a job.
    pub fn draw(&self, learner: &mut Learner, prompt: u32) {
        let path = self.job.manifest.sample_path(learner.state.step, prompt);
        let warn = |text| self.reporter.send(report::Body::Warning(text));
        loop {
            let drawn = timed(("sample", learner.savers()), || attempt(|| self.sample(learner, prompt)));
            match drawn
                .and_then(|png| Ok(self.job.blobs.put(&png)?))
                .map_err(|error| learner.after_failure(error))
            {
                Ok(blob) => return self.publish(path, blob),
                Err(Ok(remedy)) => warn(remedy),
                Err(Err(error)) => return warn(format!("{path} could not be drawn: {error:#}")),
            }
        }
    }

    /// A prompt starts from the same noise at every step, so that its pictures can be compared.
    fn sample(&self, learner: &mut Learner, prompt: u32) -> Result<Vec<u8>> {
        let Job { manifest, model, .. } = &*self.job;
        let (samples, vae, size) =
            (&manifest.settings.samples, &model.architecture.vae, manifest.resolution());
        let text = samples.prompts.get(prompt as usize).context("the job has no such prompt")?;
        let prompts = [self.job.tokens(&samples.negative_prompt)?, self.job.tokens(text)?];
        let shape =
            [1, vae.latent_channels, size.height / vae.shrink(), size.width / vae.shrink()].map(i64::from);
        let noise = normal(
            Randomness::new(manifest.settings.train.seed, "sample", prompt.into()),
            Purpose::Sample,
            &shape,
        );

        let (networks, schedule) = learner.networks()?;
        let latents =
            networks.draw(schedule, &noise, prompts, samples.steps.get(), samples.guidance.get())?;
        if learner.savers().unload_to_decode {
            learner.unload()?;
        }
        let pixels = Decoder::load(self.vae(), vae)?.decode(&latents, manifest.settings.train.tiled_vae);
        let bytes = ((pixels + 1.0) * 127.5).round().clamp(0, 255).to_kind(Kind::Uint8).permute([0, 2, 3, 1]);
        let picture = RgbImage::from_raw(size.width, size.height, bytes.flatten(0, -1).try_into()?);
        let mut png = Cursor::new(Vec::new());
        picture.context("the VAE drew another size")?.write_to(&mut png, ImageFormat::Png)?;
        Ok(png.into_inner())
    }

    /// A file is put together outside a CPU's pool of tensors, and would come on top of its idle blocks.
    fn make_room(&self) -> Result<()> {
        if self.backend.is_gpu() { Ok(()) } else { self.backend.release_cache() }
    }

    /// Waits for room on a full disk, since giving up would lose the work.
    fn put_patiently(&self, bytes: &[u8]) -> Result<Blob> {
        let mut has_warned = false;
        loop {
            match self.job.blobs.put(bytes) {
                Err(error) if error.is_full() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        self.reporter.send(report::Body::Warning(format!("{error}, and the job will go on")));
                    }
                    waiting(|| thread::sleep(FULL_DISK_PAUSE));
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    fn publish(&self, path: String, blob: Blob) {
        self.reporter.send_with(report::Body::File(ResultFile { path, blob: Some(blob.into()) }), Some(blob));
    }
}

fn announce_checkpoint(reporter: &Reporter, step: u32, state: Blob) {
    reporter.send_with(report::Body::Checkpoint(Checkpoint { step, state: Some(state.into()) }), Some(state));
}
