//! Predicts the time that a job spends generating samples.

use coord_job::settings::Size;
use coord_job::{Manifest, OutputSchedule};

/// Decoding a latent takes about as long as this many sampling steps.
const DECODE_STEPS: u32 = 3;

#[derive(Clone, Debug)]
pub(super) struct Sampling {
    schedule: OutputSchedule,
    at_start: bool,
    prompts: usize,
    /// The work of one set of samples, in training images. A sampling step runs the denoiser twice, for
    /// guidance, which costs about what a forward and a backward pass do.
    images: f64,
}

impl Sampling {
    pub fn of(manifest: &Manifest) -> Self {
        let pixels = |size: Size| f64::from(size.width * size.height);
        let each =
            manifest.samples().map(|sample| f64::from(sample.steps + DECODE_STEPS) * pixels(sample.size));
        Self {
            schedule: manifest.sample_schedule(),
            at_start: manifest.settings.samples.at_start,
            prompts: manifest.settings.samples.prompts.len(),
            images: each.sum::<f64>() / pixels(manifest.resolution()),
        }
    }

    /// The work, in training images, of the busiest of `members` from step `done` to step `last`.
    pub fn images_left(&self, done: u32, last: u32, members: usize) -> f64 {
        let between =
            self.schedule.count_until(last.saturating_sub(1)).saturating_sub(self.schedule.count_until(done));
        let sets = u64::from(self.at_start && done == 0 && last > 0) + between + 1;
        let share = self.prompts.div_ceil(members.max(1)) as f64 / self.prompts.max(1) as f64;
        sets as f64 * self.images * share
    }
}
