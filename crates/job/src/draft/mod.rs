//! A job that is being put together in a browser: uploaded files, a preset and the keys that differ from it.
//!
//! [`review`] takes it the way that a job.toml goes, and assigns each problem to a key or a file.

mod preset;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coord_blobs::Blob;
use coord_model::{ModelRequest, Source};
pub use preset::Preset;
use serde::{Deserialize, Serialize};
use toml::Table;

use crate::bundle::{BuildError, Bundle, DigestCache, ScannedJobs, native_size};
use crate::dataset::{self, CaptionOrigin, Overlay, Scan, ScannedImage};
use crate::full_settings::to_text;
use crate::settings::{Count, MAX_STEPS, Size};
use crate::{BucketSelector, ConfinedPaths, DataSource, JobFile, JobFileError, Override, flatten};

pub const BASE_KEY: &str = "model.base";
/// Crops are shown at this size until there is a model.
const USUAL_SIZE: Size = Size { width: 512, height: 512 };

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DraftSettings {
    pub preset: Preset,
    /// The texts of [`Override`]s, by key.
    pub keys: BTreeMap<String, String>,
}

/// What a server has for a draft.
pub struct Workspace<'a> {
    /// Holds the uploaded files. No key can name a path outside it.
    pub folder: &'a Path,
    pub overlay: &'a Overlay,
    /// Finds a model, or says why it cannot.
    pub locate: &'a mut dyn FnMut(&ModelRequest) -> Result<Arc<Source>, String>,
    /// The content of the files that `locate` returns from the server's own store.
    pub known: HashMap<PathBuf, Blob>,
    pub digest_cache: &'a Path,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Problem {
    /// A key, or a table's name.
    pub key: Option<String>,
    /// An uploaded file's path.
    pub file: Option<String>,
    pub text: String,
}

#[derive(Debug, Serialize)]
pub struct Image {
    pub path: String,
    pub file: Blob,
    pub dimensions: (u32, u32),
    /// The image's own caption, without any prefix or suffix.
    pub caption: Option<String>,
    /// What it is trained with while it has none.
    pub fallback: Option<String>,
    /// The size that it is trained at.
    pub size: Size,
    /// The parts of its width and height that the crop keeps.
    pub kept: (f64, f64),
}

#[derive(Default, Serialize)]
pub struct Review {
    pub preset_values: serde_json::Map<String, serde_json::Value>,
    pub job_toml: String,
    pub images: Vec<Image>,
    pub problems: Vec<Problem>,
    pub warnings: Vec<String>,
    /// One for each job, if there are no problems.
    #[serde(skip)]
    pub bundles: Vec<Bundle>,
}

/// It blocks while it reads new images and asks the hub.
pub fn review(settings: &DraftSettings, mut workspace: Workspace) -> Review {
    let (mut review, folder) = (Review::default(), workspace.folder);
    let mut overrides = Vec::new();
    let has_base = settings.keys.get(BASE_KEY).is_some_and(|base| !base.trim().is_empty());
    for (key, text) in settings.keys.iter().filter(|(key, _)| has_base || *key != BASE_KEY) {
        match Override::new(key, text) {
            Ok(change) => overrides.push(change),
            Err(error) => review.refuse(Some(key), error),
        }
    }
    let parse = |text: &str, overrides: &[Override]| {
        let mut whole: Table = text.parse().unwrap_or_default();
        overrides.iter().for_each(|change| change.apply(&mut whole));
        let text = to_text(&whole);
        (JobFile::parse(&text, &folder.join("job.toml"), &ConfinedPaths), text)
    };

    // A preset depends on the model's family and on the images, so these are read first.
    let of_inputs = Vec::from_iter(overrides.iter().filter(|change| change.is_for_model_or_data()).cloned());
    let first = parse(&Preset::None.job_toml(&[], None, None), &of_inputs)
        .0
        .ok()
        .and_then(|jobs| jobs.into_iter().next());
    let located = first.as_ref().filter(|_| has_base).map(|job| (workspace.locate)(&job.model));
    let source =
        located.and_then(|located| located.map_err(|error| review.refuse(Some(BASE_KEY), error)).ok());
    let flow = source.as_ref().and_then(|source| source.flow_identity().ok()?);
    let plain =
        DataSource::plain(folder.join("."), first.and_then(|job| job.data.into_iter().next()?.prompt));
    let all = dataset::survey(&plain, &[], workspace.overlay, &|_, _| ()).ok();
    let steps = settings
        .keys
        .get("train.steps")
        .and_then(|text| Count::<1, MAX_STEPS>::new(text.trim().parse().ok()?));
    let images = all.as_ref().map_or(&[][..], |scan| &scan.images);
    let preset = settings.preset.job_toml(images, flow.as_ref(), steps.map(|steps| steps.get() as usize));
    review.preset_values = flatten(&preset);
    review.preset_values.remove(BASE_KEY);
    if !has_base {
        review.refuse(Some(BASE_KEY), "choose a model");
    }

    let jobs;
    (jobs, review.job_toml) = parse(&preset, &overrides);
    let scanned = match jobs {
        Ok(jobs) => ScannedJobs::survey(jobs, workspace.overlay, &mut review.warnings)
            .map_err(|error| review.refuse(Some("data.images"), error)),
        Err(error) => {
            review.refuse(
                key_of(&error, &review.job_toml, settings).as_deref(),
                error.problem.split("\n    ").next().unwrap_or_default(),
            );
            Err(())
        }
    };
    let native = source.and_then(|source| Some(native_size(&source.open().ok()?))).unwrap_or(USUAL_SIZE);
    match scanned {
        Ok(scanned) => {
            scanned
                .scans()
                .iter()
                .for_each(|(source, scan)| review.add(folder, source, scan, scanned.jobs().first(), native));
            if review.problems.is_empty() {
                review.build(&scanned, &mut workspace);
            }
        }
        Err(()) => all.iter().for_each(|scan| review.add(folder, &plain, scan, None, native)),
    }
    review.tidy(folder);
    review
}

/// The key on the error's line of `text`, or else one whose value the error quotes.
fn key_of(error: &JobFileError, text: &str, settings: &DraftSettings) -> Option<String> {
    let Some(line) = error.line else {
        let is_quoted = |value: &str| error.problem.contains(&format!("{:?}", value.trim()));
        return settings.keys.iter().find(|(_, value)| is_quoted(value)).map(|(key, _)| key.clone());
    };
    let lines = Vec::from_iter(text.lines().take(line));
    let table = lines.iter().rfind(|line| line.starts_with('[')).map(|line| line.trim_matches(['[', ']']));
    let key = lines.last()?.split_once(" = ").map(|(key, _)| key.trim_matches('"'));
    Some(Vec::from_iter(table.into_iter().chain(key)).join("."))
}

impl Review {
    fn refuse(&mut self, key: Option<&str>, problem: impl ToString) {
        self.problems.push(Problem { key: key.map(Into::into), file: None, text: problem.to_string() });
    }

    fn add(&mut self, folder: &Path, source: &DataSource, scan: &Scan, job: Option<&JobFile>, native: Size) {
        let relative = |path: &Path| {
            let parts = path
                .strip_prefix(folder)
                .ok()?
                .iter()
                .map(|part| coord_platform::System::THIS.decode_name(&part.to_string_lossy()));
            Some(Vec::from_iter(parts.filter(|part| part != ".")).join("/"))
        };
        for problem in &scan.problems {
            self.problems.push(Problem {
                key: None,
                file: problem.file.as_deref().and_then(relative),
                text: problem.text.clone(),
            });
        }
        let refused =
            HashSet::<_>::from_iter(scan.problems.iter().filter_map(|problem| problem.file.as_ref()));
        let is_lacking =
            |image: &&ScannedImage| image.origin == CaptionOrigin::Missing && !refused.contains(&image.path);
        let lacking = scan.images.iter().filter(is_lacking).count();
        if scan.images.is_empty() && scan.problems.is_empty() {
            self.refuse(Some("data.images"), "there are no images yet; add some");
        } else if lacking > 0 && job.is_some() {
            self.refuse(Some("data.prompt"), format!("a caption is missing for {lacking} of the images; write one here for them all, or give each its own"));
        }
        let size = source.resolution.or(job.and_then(|job| job.settings.train.resolution)).unwrap_or(native);
        let selector = BucketSelector::new(size, job.and_then(|job| job.buckets))
            .or_else(|_| BucketSelector::new(size, None));
        let Ok(selector) = selector else { return };
        let image = |found: &ScannedImage| {
            let frame = selector.frame(found.dimensions);
            let part = |kept: u32, whole: u32| (f64::from(kept) / f64::from(whole)).min(1.0);
            Some(Image {
                path: relative(&found.path)?,
                file: found.file,
                dimensions: found.dimensions,
                caption: (found.origin == CaptionOrigin::Own)
                    .then(|| without_affixes(&found.caption, source)),
                fallback: (found.origin == CaptionOrigin::Fallback).then(|| found.caption.clone()),
                size: frame.size,
                kept: (part(frame.size.width, frame.scaled.0), part(frame.size.height, frame.scaled.1)),
            })
        };
        self.images.extend(scan.images.iter().filter_map(image));
    }

    fn build(&mut self, scanned: &ScannedJobs, workspace: &mut Workspace) {
        let known = std::mem::take(&mut workspace.known).into_iter().chain(workspace.overlay.blobs.clone());
        let mut digests = DigestCache::new(workspace.digest_cache).with_known(known.collect());
        for job in scanned.jobs() {
            let source = (workspace.locate)(&job.model).map_err(|problem| (Some(BASE_KEY), problem));
            let bundle = source.and_then(|source| {
                scanned.bundle(job, source, &mut digests, &mut self.warnings).map_err(|error| {
                    let key = match &error {
                        BuildError::Model(coord_model::ModelError::Start(_)) => Some("model.start"),
                        BuildError::Model(_) => Some(BASE_KEY),
                        BuildError::Buckets(_) => Some("buckets"),
                        BuildError::UnusedToken(_) => Some("data.prompt"),
                        _ => None,
                    };
                    (key, error.to_string())
                })
            });
            match bundle {
                Ok(bundle) => self.bundles.push(bundle),
                Err((key, problem)) => {
                    self.bundles.clear();
                    return self.refuse(key, problem);
                }
            }
        }
    }

    /// Removes the server's paths from the messages, and what several jobs or tables have repeated.
    fn tidy(&mut self, folder: &Path) {
        let prefixes =
            [folder.join(".").join(""), folder.join("")].map(|prefix| prefix.display().to_string());
        for text in self.warnings.iter_mut().chain(self.problems.iter_mut().map(|problem| &mut problem.text))
        {
            prefixes.iter().for_each(|prefix| *text = text.replace(prefix, ""));
        }
        self.warnings.sort();
        self.warnings.dedup();
        self.problems.dedup();
        let mut seen = HashSet::new();
        self.images.retain(|image| seen.insert(image.path.clone()));
    }
}

fn without_affixes(caption: &str, source: &DataSource) -> String {
    let [prefix, suffix] =
        [&source.caption_prefix, &source.caption_suffix].map(|text| dataset::normalize(text));
    let strip = |line: &str| Some(line.strip_prefix(&prefix)?.strip_suffix(&suffix)?.trim().to_owned());
    Vec::from_iter(caption.lines().map(|line| strip(line).unwrap_or(line.into()))).join("\n")
}
