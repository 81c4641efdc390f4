//! What a trainer makes besides gradients: latents, sample pictures, models and checkpoints.

use std::io::Cursor;
use std::rc::Rc;
use std::time::{Instant, SystemTime};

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

pub struct Products {
    job: Rc<Job>,
    backend: Backend,
    reporter: Reporter,
    encoder: Option<Encoder>,
    started: SystemTime,
    last_checkpoint: Instant,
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
        let latent = Latent::encode(self.encoder.insert(encoder), &pixels, tiled);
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
            self.make_room()?;
            let state = job.blobs.put(&learner.state.to_checkpoint(&job.id)?)?;
            self.reporter.send_with(
                report::Body::Checkpoint(Checkpoint { step, state: Some(state.into()) }),
                Some(state),
            );
            self.last_checkpoint = Instant::now();
        }
        Ok(())
    }

    pub fn export(&self, learner: &Learner) -> Result<()> {
        self.make_room()?;
        let (manifest, state) = (&self.job.manifest, &learner.state);
        self.publish(
            manifest.model_path(state.step),
            &kohya::export(&state.adapters, manifest, state.step, self.started)?,
        )
    }

    /// A sample that fails is not worth a job.
    pub fn draw(&self, learner: &mut Learner, prompt: u32) {
        let path = self.job.manifest.sample_path(learner.state.step, prompt);
        let warn = |text| self.reporter.send(report::Body::Warning(text));
        while let Err(error) = attempt(|| self.publish(path.clone(), &self.sample(learner, prompt)?)) {
            match learner.after_failure(error) {
                Ok(remedy) => warn(remedy),
                Err(error) => return warn(format!("{path} could not be drawn: {error:#}")),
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

    fn publish(&self, path: String, bytes: &[u8]) -> Result<()> {
        let blob = self.job.blobs.put(bytes)?;
        self.reporter.send_with(report::Body::File(ResultFile { path, blob: Some(blob.into()) }), Some(blob));
        Ok(())
    }
}
