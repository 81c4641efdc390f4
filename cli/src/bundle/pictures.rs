//! From the folders that a job names to the pictures of its manifest.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use coord_job::dataset::{self, DatasetError, Found};
use coord_job::settings::{Count, Size};
use coord_job::{JobFile, Mask, Picture};

use super::Files;
use crate::terminal::{tell, warning};

const USUAL_CLASS_PICTURES: u32 = 200;

/// Each folder is read once, however many jobs name it.
pub struct Scans(HashMap<(PathBuf, Option<String>), Vec<Found>>);

impl Scans {
    pub fn of(jobs: &[JobFile]) -> Result<Self, DatasetError> {
        let mut scans = HashMap::new();
        for job in jobs {
            let data = job.data.iter().map(|data| (&data.images, &data.prompt));
            let prior = job.prior.iter().filter_map(|prior| Some((prior.images.as_ref()?, &prior.prompt)));
            let held_out = job.validation.iter().map(|held| (&held.images, held_out_prompt(job)));
            for (folder, prompt) in data.chain(prior).chain(held_out) {
                if let Entry::Vacant(unseen) = scans.entry((folder.clone(), prompt.clone())) {
                    let scan = dataset::scan(folder, prompt.as_deref())?;
                    scan.warnings.iter().for_each(|text| tell(warning(text)));
                    unseen.insert(scan.pictures);
                }
            }
        }
        Ok(Self(scans))
    }

    /// Those to train on, the class pictures, and the held-out ones.
    pub fn pictures(
        &self,
        job: &JobFile,
        size: Size,
        files: &mut Files,
    ) -> Result<[Vec<Picture>; 3], DatasetError> {
        let token = job.settings.embedding.token.as_ref().unwrap_or(&job.name).as_str();
        let drawn = |caption: &str| Picture {
            name: "a class picture".into(),
            file: None,
            mask: None,
            caption: caption.replace("[name]", token),
            size,
            repeats: Count::of::<1>(),
        };
        let mut take = |folder: &Path, prompt: &Option<String>, mask: Option<&Mask>, most: usize| {
            let picture = |found: &Found| {
                let mask = mask.map(|mask| dataset::find_mask(found, folder, mask)).transpose()?;
                files.extend([(found.file, found.path.clone())].into_iter().chain(mask.clone()));
                Ok(Picture {
                    name: found.name.clone(),
                    file: Some(found.file),
                    mask: mask.map(|(blob, _)| blob),
                    ..drawn(&found.caption)
                })
            };
            self.0[&(folder.to_owned(), prompt.clone())]
                .iter()
                .take(most)
                .map(picture)
                .collect::<Result<Vec<_>, _>>()
        };
        let [mut pictures, mut classes, mut held_out] = [(); 3].map(|()| Vec::new());
        for data in &job.data {
            let own = take(&data.images, &data.prompt, data.mask.as_ref(), usize::MAX)?;
            pictures.extend(own.into_iter().map(|picture| Picture { repeats: data.repeats, ..picture }));
        }
        if let Some(prior) = &job.prior {
            let count = |usual| prior.count.map_or(usual, Count::get) as usize;
            classes = match &prior.images {
                Some(folder) => take(folder, &prior.prompt, None, count(u32::MAX))?,
                None => vec![drawn(prior.prompt.as_deref().unwrap_or_default()); count(USUAL_CLASS_PICTURES)],
            };
        }
        if let Some(held) = &job.validation {
            held_out = take(&held.images, held_out_prompt(job), None, usize::MAX)?;
        }
        Ok([pictures, classes, held_out])
    }
}

fn held_out_prompt(job: &JobFile) -> &Option<String> {
    let prompts =
        job.validation.iter().map(|held| &held.prompt).chain(job.data.iter().map(|data| &data.prompt));
    prompts.into_iter().find(|prompt| prompt.is_some()).unwrap_or(&None)
}
