//! Turns the folders that a job names into the image records of its manifest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Files;
use crate::dataset::{CaptionOrigin, DatasetError, Scan, ScannedImage};
use crate::images::Frame;
use crate::settings::{Count, Size};
use crate::{Augmentation, BucketError, BucketSelector, DataSource, ImageRecord, JobFile};

const DEFAULT_CLASS_IMAGES: u32 = 200;

/// The scanned folders. Each is read once, however many jobs of a sweep name it.
pub struct Scans(pub Vec<(DataSource, Scan)>);

#[derive(Default)]
pub struct JobImages {
    pub trained: Vec<ImageRecord>,
    pub classes: Vec<ImageRecord>,
    pub validation: Vec<ImageRecord>,
    pub augmentations: Vec<Augmentation>,
    pub folders: Vec<FolderSummary>,
}

/// A summary of one folder of training images, for `coord plan`.
#[derive(Default)]
pub struct FolderSummary {
    pub name: String,
    pub images: usize,
    pub repeats: u32,
    /// The number of images that have a caption of their own.
    pub captions: usize,
    /// The caption of the first image that has none of its own.
    pub fallback: Option<String>,
}

/// The errors of all the folders that cannot be used, so that a user can fix them in one go.
#[derive(Debug, thiserror::Error)]
#[error("{}", Vec::from_iter(.0.iter().map(DatasetError::to_string)).join("\n"))]
pub struct ScanErrors(pub Vec<DatasetError>);

impl Scans {
    pub fn of(
        jobs: &[JobFile],
        read: impl Fn(&DataSource, &[PathBuf]) -> Result<Scan, DatasetError>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, ScanErrors> {
        let (mut seen, mut scans, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        for job in jobs {
            for source in job.data.iter().cloned().chain(job.class_source()).chain(job.validation_source()) {
                if !seen.contains(&source) {
                    seen.push(source.clone());
                    match read(&source, &job.auxiliary_folders()) {
                        Ok(mut scan) => {
                            warnings.append(&mut scan.warnings);
                            scans.push((source, scan));
                        }
                        Err(problem) => problems.push(problem),
                    }
                }
            }
        }
        if problems.is_empty() { Ok(Self(scans)) } else { Err(ScanErrors(problems)) }
    }

    fn found(&self, source: &DataSource) -> &[ScannedImage] {
        self.0.iter().find(|(own, _)| own == source).map_or(&[], |(_, scan)| &scan.images)
    }

    pub fn images(
        &self,
        job: &JobFile,
        resolution: Size,
        files: &mut Files,
    ) -> Result<JobImages, BucketError> {
        let token = job.settings.embedding.token.as_ref().unwrap_or(&job.name).as_str();
        let without_file = |caption: &str| ImageRecord {
            name: "a class image".into(),
            file: None,
            mask: None,
            caption: caption.replace("[name]", token),
            size: resolution,
            scaled: None,
            repeats: Count::of::<1>(),
            augmentation: None,
        };
        let mut take = |source: &DataSource, limit: u32, augmentation| {
            let selector = BucketSelector::new(source.resolution.unwrap_or(resolution), job.buckets)?;
            let image = |found: &ScannedImage| {
                files.extend([(found.file, found.path.clone())].into_iter().chain(found.mask.clone()));
                let frame = selector.frame(found.dimensions);
                ImageRecord {
                    name: found.name.clone(),
                    file: Some(found.file),
                    mask: found.mask.as_ref().map(|(blob, _)| *blob),
                    size: frame.size,
                    scaled: (frame != Frame::covering(found.dimensions, frame.size)).then_some(frame.scaled),
                    repeats: found.repeats,
                    augmentation,
                    ..without_file(&found.caption)
                }
            };
            Ok::<Vec<_>, BucketError>(self.found(source).iter().take(limit as usize).map(image).collect())
        };
        let mut all = JobImages::default();
        for source in &job.data {
            let augmentation = Some(source.augmentation(token))
                .filter(|augmentation| *augmentation != Augmentation::default());
            all.trained.extend(take(
                source,
                u32::MAX,
                augmentation.is_some().then_some(all.augmentations.len()),
            )?);
            all.augmentations.extend(augmentation);
            all.folders.extend(folders(self.found(source)));
        }
        if let Some(prior) = &job.prior {
            let count = |default| prior.count.map_or(default, Count::get);
            all.classes = match job.class_source() {
                Some(source) => take(&source, count(u32::MAX), None)?,
                None => vec![
                    without_file(prior.prompt.as_deref().unwrap_or_default());
                    count(DEFAULT_CLASS_IMAGES) as usize
                ],
            };
        }
        if let Some(source) = job.validation_source() {
            // Validation always uses the first template, so that losses can be compared.
            let first = source.augmentation(token);
            let with_first_template = |image: ImageRecord| ImageRecord {
                caption: first.unedited_prompts(&image.caption).take(1).collect(),
                ..image
            };
            all.validation = take(&source, u32::MAX, None)?.into_iter().map(with_first_template).collect();
        }
        Ok(all)
    }
}

fn folders(images: &[ScannedImage]) -> Vec<FolderSummary> {
    let mut folders = BTreeMap::<_, FolderSummary>::new();
    for found in images {
        let name = found.name.rsplit_once('/').map_or("", |(folder, _)| folder);
        let folder = folders.entry(name).or_insert_with(|| FolderSummary {
            name: name.into(),
            repeats: found.repeats.get(),
            ..Default::default()
        });
        folder.images += 1;
        if found.origin == CaptionOrigin::Own {
            folder.captions += 1;
        } else {
            folder.fallback.get_or_insert_with(|| found.caption.clone());
        }
    }
    folders.into_values().collect()
}
