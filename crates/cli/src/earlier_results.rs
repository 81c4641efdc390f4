//! Moves an earlier run's files into `earlier/N` within the results folder, so that none is overwritten.
//!
//! The folder keeps no record of its own. A file is an earlier run's if it is named like one of the job's
//! results, and its content is none of them. Other files are left alone, since `--out` may name any folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_blobs::Blob;
use coord_proto::v1::Job;
use serde_json::Value;

use crate::settings_file::SETTINGS_FILE;
use crate::tensorboard;

pub const REPORT: &str = "report.json";
/// A diffusers folder's files lie this deep.
const MAX_DEPTH: u32 = 3;

pub fn read_report(folder: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(folder.join(REPORT)).ok()?).ok()
}

/// The relative paths of the files in `folder` that a job of this name could have made.
pub fn files_of(name: &str, folder: &Path) -> Vec<String> {
    let (mut files, mut pending) = (Vec::new(), vec![(String::new(), 1)]);
    while let Some((prefix, depth)) = pending.pop() {
        for entry in fs::read_dir(folder.join(&prefix)).into_iter().flatten().flatten() {
            let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
            if !entry.path().is_dir() {
                files.extend(Some(path).filter(|path| coord_job::is_result_of(name, path)));
            } else if depth < MAX_DEPTH && (path.starts_with(name) || path == "samples") {
                pending.push((path + "/", depth + 1));
            }
        }
    }
    files
}

/// Whether the file has the content of one of the job's results.
pub fn is_made_by(job: &Job, file: &Path) -> bool {
    let size = file.metadata().map_or(0, |metadata| metadata.len());
    let candidates =
        Vec::from_iter(job.files.iter().filter_map(|own| own.blob.as_ref()).filter(|own| own.size == size));
    !candidates.is_empty() && Blob::of_file(file).is_ok_and(|blob| candidates.contains(&&blob.into()))
}

/// The files that must be moved before `job` writes into `folder`.
pub fn find(job: &Job, folder: &Path) -> Vec<String> {
    let report = read_report(folder).unwrap_or_default();
    // The images of `coord sample` are numbered on from those that are there.
    let named = if job.steps == 0 { Vec::new() } else { files_of(&job.name, folder) };
    let mut files = Vec::from_iter(named.iter().filter(|path| !is_made_by(job, &folder.join(path))).cloned());
    if report["id"] == *job.id {
        return files;
    }
    // Two runs can share a file, such as a sample from before the first step. It goes with the others.
    if !files.is_empty() {
        files = named;
    }
    if !files.is_empty() || report["loss"].as_array().is_some_and(|loss| !loss.is_empty()) {
        let records = [REPORT, SETTINGS_FILE, tensorboard::EVENT_FILE].map(String::from);
        files.extend(records.into_iter().filter(|path| folder.join(path).exists()));
    }
    files
}

fn numbers(folder: &Path) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder.join("earlier")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Where a result that is no longer at `path` was moved to last.
pub fn moved_to(path: &Path) -> Option<PathBuf> {
    let (folder, name) = (path.parent().filter(|_| !path.exists())?, path.file_name()?);
    let at = |number: u32| folder.join("earlier").join(number.to_string()).join(name);
    numbers(folder).filter(|&number| at(number).exists()).max().map(at)
}

/// Moves `files` into `last_used` if it has none of their names, and otherwise into a new folder. Returns
/// the folder.
pub fn move_away(folder: &Path, files: &[String], last_used: Option<PathBuf>) -> Result<PathBuf> {
    let highest = numbers(folder).max();
    let target = last_used
        .filter(|used| files.iter().all(|path| !used.join(path).exists()))
        .unwrap_or_else(|| folder.join("earlier").join((highest.map_or(0, u64::from) + 1).to_string()));
    for path in files {
        let (from, to) = (folder.join(path), target.join(path));
        fs::create_dir_all(to.parent().unwrap_or(&target))
            .and_then(|()| coord_platform::replace(&from, &to))
            .with_context(|| {
                format!(
                    "cannot move {} out of the way; close any program that uses it, or choose another --out",
                    from.display()
                )
            })?;
        // Only an empty folder can be removed.
        from.ancestors()
            .skip(1)
            .take_while(|parent| *parent != folder)
            .for_each(|parent| drop(fs::remove_dir(parent)));
    }
    Ok(target)
}
