use std::collections::{BTreeMap, BTreeSet};

use coord_blobs::{Blob, BlobFolder};
use coord_model::ModelFiles;
use serde::{Deserialize, Serialize};

use crate::settings::{Count, JobName, MAX_STEPS, NonNegative, Settings, Size};

pub const MANIFEST_FORMAT: u32 = 1;
/// An epoch's order is held in memory.
const MAX_EPOCH_SLOTS: u64 = 10_000_000;
const MAX_SAMPLE_PROMPTS: usize = 100;

/// A job with its files replaced by blobs: all that a coordinator or a trainer needs to know.
/// Equal manifests train equal weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u32,
    pub name: JobName,
    pub model: ModelRef,
    pub pictures: Vec<Picture>,
    /// For prior preservation: each slot also trains on one of these.
    #[serde(default)]
    pub class_pictures: Vec<Picture>,
    #[serde(default = "one")]
    pub prior_weight: NonNegative,
    #[serde(default)]
    pub settings: Settings,
}

fn one() -> NonNegative {
    NonNegative::ONE
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelRef {
    /// For people: a hub id, or a folder's name.
    pub name: String,
    /// By their paths in a diffusers folder.
    pub files: BTreeMap<String, Blob>,
}

impl ModelRef {
    pub fn files_in(&self, folder: &BlobFolder) -> ModelFiles {
        ModelFiles(self.files.iter().map(|(name, blob)| (name.clone(), folder.path(blob))).collect())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Picture {
    /// For people: its folder's name and its path within, joined by `/`.
    pub name: String,
    pub file: Blob,
    pub caption: String,
    /// What it is scaled and cropped to.
    pub size: Size,
    #[serde(default = "Count::of::<1>")]
    pub repeats: Count<1, 10_000>,
}

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("the job's manifest has format {0}, and this coord reads {MANIFEST_FORMAT}; upgrade coord here")]
    Newer(u32),
    #[error("the job's manifest is not valid: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("the job has no pictures")]
    NoPictures,
    #[error("pictures times repeats comes to over {MAX_EPOCH_SLOTS}; lower `repeats`")]
    EpochTooLong,
    #[error("the job comes to over {MAX_STEPS} steps; lower `epochs`")]
    TooManySteps,
    #[error("the job has over {MAX_SAMPLE_PROMPTS} sample prompts; keep fewer")]
    TooManyPrompts,
}

impl Manifest {
    pub fn from_json(bytes: &[u8]) -> Result<Self, ManifestError> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Versioned { format } = serde_json::from_slice(bytes)?;
        if format > MANIFEST_FORMAT {
            return Err(ManifestError::Newer(format));
        }
        let manifest: Self = serde_json::from_slice(bytes)?;
        manifest.check()?;
        Ok(manifest)
    }

    pub fn check(&self) -> Result<(), ManifestError> {
        if self.pictures.is_empty() {
            Err(ManifestError::NoPictures)
        } else if self.epoch_slots() > MAX_EPOCH_SLOTS {
            Err(ManifestError::EpochTooLong)
        } else if self.settings.train.total_steps(self.epoch_slots()) > MAX_STEPS.into() {
            Err(ManifestError::TooManySteps)
        } else if self.settings.samples.prompts.len() > MAX_SAMPLE_PROMPTS {
            Err(ManifestError::TooManyPrompts)
        } else {
            Ok(())
        }
    }

    pub fn epoch_slots(&self) -> u64 {
        self.pictures.iter().map(|picture| u64::from(picture.repeats.get())).sum()
    }

    pub fn steps(&self) -> u32 {
        self.settings.train.total_steps(self.epoch_slots()).min(MAX_STEPS.into()) as u32
    }

    /// The pictures, then the class pictures. Elsewhere a picture is known by its position in this.
    pub fn all_pictures(&self) -> impl Iterator<Item = &Picture> + Clone {
        self.pictures.iter().chain(&self.class_pictures)
    }

    pub fn picture(&self, position: usize) -> Option<&Picture> {
        self.pictures.get(position).or_else(|| self.class_pictures.get(position - self.pictures.len()))
    }

    /// Every text that the text encoder will see.
    pub fn prompts(&self) -> BTreeSet<&str> {
        let samples = &self.settings.samples;
        let negative = samples.prompts.first().map(|_| &samples.negative_prompt);
        let captions = self.all_pictures().map(|picture| &picture.caption);
        captions.chain(&samples.prompts).chain(negative).map(String::as_str).collect()
    }

    /// The size of sample pictures.
    pub fn resolution(&self) -> Size {
        let first = self.pictures.first().map(|picture| picture.size);
        self.settings.train.resolution.or(first).unwrap_or(Size { width: 512, height: 512 })
    }

    /// Where the model of `step` goes in the results folder.
    pub fn model_path(&self, step: u32) -> String {
        let stage = if step == self.steps() { String::new() } else { format!("-step{step:08}") };
        format!("{}{stage}.safetensors", self.name)
    }

    /// Every file that a whole run makes.
    pub fn due_files(&self) -> impl Iterator<Item = String> {
        let (samples, last) = (&self.settings.samples, self.steps());
        let steps = move |every: Option<Count<1, MAX_STEPS>>| {
            let every = every.map_or(last, Count::get);
            (every..last).step_by(every as usize).chain([last])
        };
        let drawn_at = samples.at_start.then_some(0).into_iter().chain(steps(samples.every));
        let drawn =
            move |step| (0..samples.prompts.len() as u32).map(move |prompt| self.sample_path(step, prompt));
        steps(self.settings.output.every).map(|step| self.model_path(step)).chain(drawn_at.flat_map(drawn))
    }

    /// Where the picture for a sample prompt, counted from 0, goes in the results folder.
    pub fn sample_path(&self, step: u32, prompt: u32) -> String {
        format!("samples/{}-step{step:08}-{prompt:02}.png", self.name)
    }
}

/// Whether a path from another machine is one that a job makes, and so safe to write under the results folder.
pub fn is_result_path(path: &str) -> bool {
    let (name, extension) = match path.strip_prefix("samples/") {
        Some(name) => (name, ".png"),
        None => (path, ".safetensors"),
    };
    name.ends_with(extension) && name.len() <= 255 && JobName::is_safe(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_stay_in_their_folder() {
        assert!(
            is_result_path("sks dog-step00000200.safetensors")
                && is_result_path("samples/a-step00000000-00.png")
        );
        for path in [
            "../a.safetensors",
            "/a.safetensors",
            "samples/../a.png",
            "C:a.safetensors",
            ".bashrc",
            "job.toml",
        ] {
            assert!(!is_result_path(path), "{path}");
        }
    }

    #[test]
    fn a_newer_format_is_refused_before_its_keys_are_judged() {
        assert!(matches!(Manifest::from_json(br#"{"format": 2, "new": 1}"#), Err(ManifestError::Newer(2))));
    }
}
