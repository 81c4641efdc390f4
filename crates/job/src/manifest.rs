//! The manifest: the form in which a job is sent, stored and trained.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use coord_blobs::{Blob, BlobFolder};
use coord_model::resources::MAX_CACHED_PROMPTS;
use coord_model::{ModelFiles, ModelSpec, WeightBits};
use serde::{Deserialize, Serialize};

use crate::Augmentation;
use crate::images::{Frame, View};
use crate::settings::{Count, GenerationConfig, JobName, MAX_STEPS, NonNegative, Sampler, Settings, Size};

pub const MANIFEST_FORMAT: u32 = 1;
/// An epoch's shuffled order is held in memory, which limits its length.
const MAX_EPOCH_SLOTS: u64 = 10_000_000;
const MAX_SAMPLE_PROMPTS: usize = 100;
/// The most prompts of a flow-matching job. Their embeddings take from 0.1 to 8 MB each.
const MAX_FLOW_PROMPTS: usize = 200_000;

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
    /// Class images for prior preservation (DreamBooth, Ruiz et al. 2022). Each slot also trains on one.
    #[serde(default, rename = "class_pictures")]
    pub class_images: Vec<ImageRecord>,
    #[serde(default, rename = "class_drawing")]
    pub class_generation: ClassGeneration,
    /// Held-out images, whose loss is measured but never trained on.
    #[serde(default, rename = "validation_pictures")]
    pub validation_images: Vec<ImageRecord>,
    #[serde(default, rename = "varieties")]
    pub augmentations: Vec<Augmentation>,
    /// The job takes no steps, and only generates its sample images.
    #[serde(default)]
    pub only_samples: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample_numbering: Option<SampleNumbering>,
    /// The tokens of the longest caption or prompt, for a model whose memory and time depend on that. Without it, the
    /// plan allows for the model's limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_tokens: Option<u32>,
    #[serde(default = "one")]
    pub prior_weight: NonNegative,
    #[serde(default)]
    pub settings: Settings,
}

/// The numbers in the file names of a job that only generates samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SampleNumbering {
    /// The step at which the sampled model was saved.
    pub step: u32,
    /// The first prompt's number.
    pub first: u32,
}

/// How the base model generates the class images that have no file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClassGeneration {
    pub steps: Count<1, 1000>,
    pub guidance: NonNegative,
    /// DPM++ 2M if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sampler: Option<Sampler>,
}

impl Default for ClassGeneration {
    fn default() -> Self {
        Self { steps: Count::of::<25>(), guidance: NonNegative(7.5), sampler: None }
    }
}

fn one() -> NonNegative {
    NonNegative::ONE
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelRef {
    /// The display name: a hub id, or the name of a folder or a file.
    pub name: String,
    /// The commit on the hub, if the model came from there.
    #[serde(default)]
    pub revision: Option<String>,
    /// Bytes per weight of the denoiser and of the text encoders. Without it, they are estimated from file sizes.
    #[serde(default)]
    pub weight_bytes: Option<[Count<2, 4>; 2]>,
    /// Takes the place of `weight_bytes` for a model whose files are quantised.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight_bits: Option<WeightBits>,
    /// The model's files, by their paths in a diffusers folder.
    pub files: BTreeMap<String, Blob>,
    /// For the files that agents can download from the hub themselves, `OWNER/MODEL/resolve/COMMIT/FILE`.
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
    /// The display name: the dataset folder's name and the path within it, joined by `/`.
    pub name: String,
    /// `None` for a class image that the base model generates from its caption.
    pub file: Option<Blob>,
    /// The loss mask. If it equals `file`, the alpha channel weights the loss, and otherwise its brightness
    /// does.
    #[serde(default)]
    pub mask: Option<Blob>,
    pub caption: String,
    /// The size after scaling and cropping.
    pub size: Size,
    #[serde(default = "Count::of::<1>")]
    pub repeats: Count<1, 10_000>,
    /// The size before the crop, in pixels. By default the image is scaled until it just covers `size`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaled: Option<(u32, u32)>,
    /// An index into the manifest's `augmentations`.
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

    /// The training images, the class images, then the validation images. Other code identifies an image by
    /// its position in this list.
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

    /// The number of training images of each size.
    pub fn buckets(&self) -> BTreeMap<Size, usize> {
        let mut buckets = BTreeMap::new();
        self.images.iter().for_each(|image| *buckets.entry(image.size).or_default() += 1);
        buckets
    }

    pub fn samples(&self) -> impl Iterator<Item = GenerationConfig> {
        let Settings { samples, train, .. } = &self.settings;
        samples.prompts.iter().zip(0..).map(|(prompt, number)| {
            let generation = samples.generation(prompt, self.resolution());
            GenerationConfig { seed: generation.seed.or(Some(train.seed.wrapping_add(number))), ..generation }
        })
    }

    /// How to generate the image at `position`, if it has no file. Its seed is its index among the class
    /// images, so that other jobs can reuse it.
    pub fn class_image(&self, position: usize) -> Option<GenerationConfig> {
        let image = self.image(position).filter(|image| image.file.is_none())?;
        Some(GenerationConfig {
            prompt: image.caption.clone(),
            negative_prompt: String::new(),
            size: image.size,
            seed: Some(position.checked_sub(self.images.len()).unwrap_or(position) as u64),
            steps: self.class_generation.steps.get(),
            guidance: self.class_generation.guidance.get(),
            guidance_input: None,
            shift: None,
            strength: 1.0,
            sampler: self.class_generation.sampler.unwrap_or(Sampler::Dpmpp2m),
        })
    }

    pub fn generations(&self) -> impl Iterator<Item = GenerationConfig> {
        self.samples().chain((0..self.all_images().count()).filter_map(|position| self.class_image(position)))
    }

    /// Every prompt that the text encoder will see, or `None` if they are too many to cache their embeddings.
    pub fn prompts(&self, spec: &dyn ModelSpec) -> Option<BTreeSet<String>> {
        let mut prompts = BTreeSet::from_iter(
            self.generations().flat_map(|generation| [generation.prompt, generation.negative_prompt]),
        );
        for image in self.all_images() {
            prompts.extend(self.augmentation(image).prompts(&image.caption)?);
            if prompts.len() > max_cached_prompts(spec) {
                return None;
            }
        }
        Some(prompts)
    }

    /// The default size of sample images.
    pub fn resolution(&self) -> Size {
        let first = self.images.first().map(|image| image.size);
        self.settings.train.resolution.or(first).unwrap_or(Size { width: 512, height: 512 })
    }
}

pub(crate) fn max_cached_prompts(spec: &dyn ModelSpec) -> usize {
    if spec.flow_matching().is_some() { MAX_FLOW_PROMPTS } else { MAX_CACHED_PROMPTS }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_is_refused_before_its_keys_are_checked() {
        assert!(matches!(Manifest::from_json(br#"{"format": 2, "new": 1}"#), Err(ManifestError::Newer(2))));
    }
}
