use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use coord_blobs::{Blob, BlobFolder};
use coord_model::ModelFiles;
use coord_model::resources::MAX_CACHED_PROMPTS;
use serde::{Deserialize, Serialize};

use crate::Augmentation;
use crate::images::{Frame, View};
use crate::settings::{Count, GenerationConfig, JobName, MAX_STEPS, NonNegative, Sampler, Settings, Size};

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
    #[serde(rename = "pictures")]
    pub images: Vec<ImageRecord>,
    /// For prior preservation: each slot also trains on one of these.
    #[serde(default, rename = "class_pictures")]
    pub class_images: Vec<ImageRecord>,
    #[serde(default, rename = "class_drawing")]
    pub class_generation: ClassGeneration,
    /// Held out: their loss is measured, and never trained on.
    #[serde(default, rename = "validation_pictures")]
    pub validation_images: Vec<ImageRecord>,
    #[serde(default, rename = "varieties")]
    pub augmentations: Vec<Augmentation>,
    /// It takes no steps, and draws the samples of its model.
    #[serde(default)]
    pub only_samples: bool,
    #[serde(default = "one")]
    pub prior_weight: NonNegative,
    #[serde(default)]
    pub settings: Settings,
}

/// How class images that have no file are drawn.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClassGeneration {
    pub steps: Count<1, 1000>,
    pub guidance: NonNegative,
}

impl Default for ClassGeneration {
    fn default() -> Self {
        Self { steps: Count::of::<25>(), guidance: NonNegative(7.5) }
    }
}

fn one() -> NonNegative {
    NonNegative::ONE
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelRef {
    /// For people: a hub id, or a folder's name.
    pub name: String,
    /// The hub's commit.
    #[serde(default)]
    pub revision: Option<String>,
    /// Bytes in a weight of the UNet and of the text encoders, if the files' sizes do not tell.
    #[serde(default)]
    pub weight_bytes: Option<[Count<2, 4>; 2]>,
    /// By their paths in a diffusers folder.
    pub files: BTreeMap<String, Blob>,
    /// Where agents can get some of those themselves: `OWNER/MODEL/resolve/COMMIT/FILE`.
    #[serde(default)]
    pub hub: BTreeMap<String, String>,
}

impl ModelRef {
    pub fn files_in(&self, folder: &BlobFolder) -> ModelFiles {
        ModelFiles(self.files.iter().map(|(name, blob)| (name.clone(), folder.path(blob))).collect())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageRecord {
    /// For people: its folder's name and its path within, joined by `/`.
    pub name: String,
    /// Without one, the base model draws it from its caption.
    pub file: Option<Blob>,
    /// Weighs its loss: by its alpha channel if this is its own file, and otherwise by this one's brightness.
    #[serde(default)]
    pub mask: Option<Blob>,
    pub caption: String,
    /// What it is scaled and cropped to.
    pub size: Size,
    #[serde(default = "Count::of::<1>")]
    pub repeats: Count<1, 10_000>,
    /// What it is scaled to before the crop, if not just enough to cover `size`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaled: Option<(u32, u32)>,
    /// A position in the manifest's `augmentations`.
    #[serde(default, skip_serializing_if = "Option::is_none", rename = "variety")]
    pub augmentation: Option<usize>,
}

impl ImageRecord {
    pub fn frame(&self, dimensions: (u32, u32)) -> Frame {
        self.scaled.map_or_else(
            || Frame::covering(dimensions, self.size),
            |scaled| Frame { scaled, size: self.size },
        )
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> + use<> {
        self.file.into_iter().chain(self.mask)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("the job's manifest has format {0}, and this coord reads {MANIFEST_FORMAT}; upgrade coord here")]
    Newer(u32),
    #[error("the job's manifest is not valid: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("the job has no images")]
    NoImages,
    #[error("images times repeats comes to over {MAX_EPOCH_SLOTS}; lower `repeats`")]
    EpochTooLong,
    #[error("the job comes to over {MAX_STEPS} steps; lower `epochs`")]
    TooManySteps,
    #[error("the job has over {MAX_SAMPLE_PROMPTS} sample prompts; keep fewer")]
    TooManyPrompts,
    #[error("{0}")]
    Conflict(&'static str),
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
        if let Some((_, problem)) = self.settings.conflict() {
            Err(ManifestError::Conflict(problem))
        } else if self.images.is_empty() && !self.only_samples {
            Err(ManifestError::NoImages)
        } else if self
            .all_images()
            .any(|image| image.augmentation.is_some_and(|at| at >= self.augmentations.len()))
        {
            Err(ManifestError::Conflict("an image's `variety` is not among the `varieties`"))
        } else if self.epoch_slots() > MAX_EPOCH_SLOTS {
            Err(ManifestError::EpochTooLong)
        } else if self.settings.total_steps(self.epoch_slots()) > MAX_STEPS.into() {
            Err(ManifestError::TooManySteps)
        } else if self.settings.samples.prompts.len() > MAX_SAMPLE_PROMPTS {
            Err(ManifestError::TooManyPrompts)
        } else {
            Ok(())
        }
    }

    pub fn epoch_slots(&self) -> u64 {
        self.images.iter().map(|image| u64::from(image.repeats.get())).sum()
    }

    pub fn steps(&self) -> u32 {
        u32::from(!self.only_samples)
            * self.settings.total_steps(self.epoch_slots()).min(MAX_STEPS.into()) as u32
    }

    /// The images, the class images, then the held-out ones. Elsewhere an image is known by its position in this.
    pub fn all_images(&self) -> impl Iterator<Item = &ImageRecord> + Clone {
        self.images.iter().chain(&self.class_images).chain(&self.validation_images)
    }

    pub fn image(&self, position: usize) -> Option<&ImageRecord> {
        self.all_images().nth(position)
    }

    pub fn augmentation(&self, image: &ImageRecord) -> &Augmentation {
        static NONE: LazyLock<Augmentation> = LazyLock::new(Augmentation::default);
        image.augmentation.and_then(|at| self.augmentations.get(at)).unwrap_or(&NONE)
    }

    /// The crops and flips that an image is trained in.
    pub fn views(&self, image: &ImageRecord, frame: Frame) -> Vec<View> {
        frame.views(self.augmentation(image).crop, self.augmentation(image).flip)
    }

    /// How many of the images have each size.
    pub fn buckets(&self) -> BTreeMap<Size, usize> {
        let mut buckets = BTreeMap::new();
        self.images.iter().for_each(|image| *buckets.entry(image.size).or_default() += 1);
        buckets
    }

    pub fn samples(&self) -> impl Iterator<Item = GenerationConfig> {
        self.settings
            .samples
            .prompts
            .iter()
            .map(|prompt| self.settings.samples.generation(prompt, self.resolution()))
    }

    /// For an image without a file. Its seed is its number in its list, so that other jobs can share it.
    pub fn class_image(&self, position: usize) -> Option<GenerationConfig> {
        let image = self.image(position).filter(|image| image.file.is_none())?;
        Some(GenerationConfig {
            prompt: image.caption.clone(),
            negative_prompt: String::new(),
            size: image.size,
            seed: Some(position.checked_sub(self.images.len()).unwrap_or(position) as u64),
            steps: self.class_generation.steps.get(),
            guidance: self.class_generation.guidance.get(),
            sampler: Sampler::Dpmpp2m,
        })
    }

    pub fn generations(&self) -> impl Iterator<Item = GenerationConfig> {
        self.samples().chain((0..self.all_images().count()).filter_map(|position| self.class_image(position)))
    }

    /// Every text that the text encoder will see, if they are few enough to keep what it makes of them.
    pub fn prompts(&self) -> Option<BTreeSet<String>> {
        let mut prompts = BTreeSet::from_iter(
            self.generations().flat_map(|generation| [generation.prompt, generation.negative_prompt]),
        );
        for image in self.all_images() {
            prompts.extend(self.augmentation(image).prompts(&image.caption)?);
            if prompts.len() > MAX_CACHED_PROMPTS {
                return None;
            }
        }
        Some(prompts)
    }

    /// The usual size of sample images.
    pub fn resolution(&self) -> Size {
        let first = self.images.first().map(|image| image.size);
        self.settings.train.resolution.or(first).unwrap_or(Size { width: 512, height: 512 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_before_its_keys_are_judged() {
        assert!(matches!(Manifest::from_json(br#"{"format": 2, "new": 1}"#), Err(ManifestError::Newer(2))));
    }
}
