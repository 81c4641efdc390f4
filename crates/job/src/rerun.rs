//! Makes new jobs from a stored one, with its model, images and captions and with some keys changed.

use std::io;
use std::path::{Path, PathBuf};

use coord_blobs::Blob;
use coord_model::Model;
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::bundle::{self, BuildError};
use crate::full_settings::to_text;
use crate::images::Frame;
use crate::settings::{Count, JobName, Method};
use crate::{
    Augmentation, BucketSelector, DataSource, ImageRecord, JobFile, Manifest, Override, PathResolver,
};

const REMEDY: &str = "give job-settings.toml from its results folder to `coord submit`, with the same --set";

pub struct Rerun {
    pub manifest: Manifest,
    pub inputs: String,
    pub sweep: Option<JobName>,
}

#[derive(Debug, thiserror::Error)]
pub enum RerunError {
    #[error("{0}")]
    Settings(String),
    #[error("the job only generated images; run `coord sample` again")]
    OnlySamples,
    #[error("a rerun keeps the stored model, images and captions; to change those, {REMEDY}")]
    OtherFiles,
    #[error(
        "a rerun changes every [[data]] table alike, and not one that has its own `resolution`; {REMEDY}"
    )]
    OneTable,
    #[error("{0} cannot be read again: {1}")]
    Image(String, String),
    #[error(transparent)]
    Build(#[from] BuildError),
}

/// Gives an image's width and height.
pub type Dimensions<'a> = &'a (dyn Fn(&Blob) -> Result<(u32, u32), String> + Sync);

/// The paths of a stored job are another machine's. No system opens a path with a NUL.
struct NoPaths;

impl PathResolver for NoPaths {
    fn resolve(&self, _: &Path, written: &Path) -> io::Result<PathBuf> {
        Ok(format!("\0{}", written.display()).into())
    }
}

/// One job, or one for each combination if `overrides` make a sweep. `inputs` is the text of [`JobFile::inputs`].
pub fn reruns(
    (old, inputs): (&Manifest, &str),
    overrides: &[Override],
    model: &Model,
    dimensions: Dimensions,
    warnings: &mut Vec<String>,
) -> Result<Vec<Rerun>, RerunError> {
    if old.only_samples {
        return Err(RerunError::OnlySamples);
    } else if overrides.is_empty() {
        return Ok(vec![Rerun { manifest: old.clone(), inputs: inputs.into(), sweep: None }]);
    }
    let text = to_text(&old.tables(inputs));
    let parse = |overrides| {
        JobFile::parse_with(&text, Path::new("job.toml"), &NoPaths, overrides)
            .map_err(|error| RerunError::Settings(error.problem))
    };
    let before = parse(&[])?.swap_remove(0);
    let rerun = |after: JobFile| {
        if files_named_by(&after) != files_named_by(&before) {
            return Err(RerunError::OtherFiles);
        } else if after.data.len() > 1 && overrides.iter().any(Override::is_for_one_data_table) {
            return Err(RerunError::OneTable);
        }
        let mut manifest =
            Manifest { name: after.name.clone(), settings: after.settings.clone(), ..old.clone() };
        if old.settings.method == Method::Embedding && manifest.settings.method == Method::Embedding {
            // The captions have the earlier job's word.
            let token = old.settings.embedding.token.clone().unwrap_or(old.name.clone());
            let is_default =
                after.settings.embedding.token.is_none() || after.settings.embedding.token == after.sweep;
            if is_default && token != after.name {
                manifest.settings.embedding.token = Some(token);
            }
        }
        let size = *manifest.settings.train.resolution.get_or_insert(bundle::native_size(model));
        if (size, after.buckets) != (old.resolution(), before.buckets) {
            if after.data.iter().any(|source| source.resolution.is_some()) {
                return Err(RerunError::OneTable);
            }
            reframe(
                &mut manifest,
                &BucketSelector::new(size, after.buckets).map_err(BuildError::from)?,
                dimensions,
            )?;
        }
        change_tables(&mut manifest, &before.data, &after.data);
        bundle::complete(&mut manifest, &after, model, warnings)?;
        Ok(Rerun { manifest, inputs: after.inputs.to_string(), sweep: after.sweep })
    };
    parse(overrides)?.into_iter().map(rerun).collect()
}

/// The keys that decide which files and captions a job has.
fn files_named_by(job: &JobFile) -> impl PartialEq {
    let of_table = |source: &DataSource| {
        let DataSource { images, prompt, subfolders, resolution, mask, metadata, templates, .. } =
            source.clone();
        let DataSource {
            caption_extension, encoding, caption_column, caption_prefix, caption_suffix, ..
        } = source.clone();
        (
            (images, prompt, subfolders, resolution, mask, metadata, templates, source.wildcards),
            (caption_extension, encoding, caption_column, caption_prefix, caption_suffix),
        )
    };
    let prior = job.prior.clone().map(|prior| (prior.images, prior.prompt, prior.count));
    (job.model.clone(), Vec::from_iter(job.data.iter().map(of_table)), prior, job.validation.clone())
}

fn reframe(
    manifest: &mut Manifest,
    selector: &BucketSelector,
    dimensions: Dimensions,
) -> Result<(), RerunError> {
    let resolution = manifest.resolution();
    let reframe = |image: &mut ImageRecord| {
        (image.size, image.scaled) = match &image.file {
            None => (resolution, None),
            Some(file) => {
                let own = dimensions(file).map_err(|cause| RerunError::Image(image.name.clone(), cause))?;
                let frame = selector.frame(own);
                (frame.size, (frame != Frame::covering(own, frame.size)).then_some(frame.scaled))
            }
        };
        Ok(())
    };
    let Manifest { images, class_images, validation_images, .. } = manifest;
    images.par_iter_mut().chain(class_images).chain(validation_images).try_for_each(reframe)
}

/// Gives all training images the `repeats` and the augmentation keys that have changed in any `[[data]]` table.
fn change_tables(manifest: &mut Manifest, before: &[DataSource], after: &[DataSource]) {
    let mut changes = Vec::new();
    for (before, after) in before.iter().zip(after) {
        if after.repeats != before.repeats {
            let repeats = after.repeats.unwrap_or(Count::of::<1>());
            manifest.images.iter_mut().for_each(|image| image.repeats = repeats);
        }
        let [before, after] = [before, after].map(|source| json!(source.augmentation("")));
        let keys = [&before, &after].into_iter().filter_map(Value::as_object).flat_map(|keys| keys.keys());
        changes.extend(
            keys.filter(|&key| before[key] != after[key]).map(|key| (key.clone(), after[key].clone())),
        );
    }
    if changes.is_empty() {
        return;
    }
    let change = |old: &Augmentation| {
        let mut keys = json!(old);
        changes.iter().for_each(|(key, value)| keys[key] = value.clone());
        serde_json::from_value(crate::recipe::changed(&keys, &Value::Null)).unwrap_or_else(|_| old.clone())
    };
    let plain = manifest.augmentations.len();
    if manifest.images.iter().any(|image| image.augmentation.is_none()) {
        manifest.augmentations.push(Augmentation::default());
    }
    manifest.augmentations = manifest.augmentations.iter().map(change).collect();
    manifest.images.iter_mut().for_each(|image| image.augmentation = image.augmentation.or(Some(plain)));
}
