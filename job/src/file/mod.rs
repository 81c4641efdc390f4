//! job.toml, as read on the user's machine.

mod diagnostic;
mod sweep;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::settings::{
    Checkpoint, Cluster, Count, JobName, Lora, Method, NonNegative, Output, Samples, Settings, Train,
};
use crate::text;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{}{}: {problem}", path.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct JobFileError {
    path: PathBuf,
    line: Option<usize>,
    problem: String,
}

/// A job.toml whose paths have been made independent of the working folder.
#[derive(Clone, Debug, PartialEq)]
pub struct JobFile {
    pub name: JobName,
    /// `model.base` as written, since it may be a hub id.
    pub base: String,
    /// `model.base` read as a path.
    pub base_path: PathBuf,
    pub data: Vec<DataSource>,
    pub prior: Option<PriorSource>,
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataSource {
    pub images: PathBuf,
    pub prompt: Option<String>,
    #[serde(default = "Count::of::<1>")]
    pub repeats: Count<1, 10_000>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PriorSource {
    pub images: PathBuf,
    pub prompt: Option<String>,
    /// Use no more than this many of the folder's pictures.
    pub count: Option<Count<1, 1_000_000>>,
    pub weight: Option<NonNegative>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ModelTable {
    base: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Tables {
    name: Option<JobName>,
    method: Method,
    model: Option<ModelTable>,
    data: Vec<DataSource>,
    prior: Option<PriorSource>,
    lora: Lora,
    train: Train,
    samples: Samples,
    output: Output,
    checkpoint: Checkpoint,
    cluster: Cluster,
    sweep: toml::Table,
}

impl JobFile {
    /// One job, or one for each combination of a `[sweep]`'s values.
    pub fn read(path: &Path) -> Result<Vec<Self>, JobFileError> {
        let fail = |problem: String| JobFileError { path: path.to_owned(), line: None, problem };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| fail(format!("cannot read it: {error}. Give the path of a job.toml")))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(fail("it is over 1 MiB, which no job file is. Give the path of a job.toml".into()));
        }
        Self::parse(&text::decode(&bytes).map_err(|problem| fail(problem.into()))?, path)
    }

    /// `path` is where the text came from: it gives the default name and the base of relative paths.
    pub fn parse(text: &str, path: &Path) -> Result<Vec<Self>, JobFileError> {
        let fail = |line, problem: String| JobFileError { path: path.to_owned(), line, problem };
        let at_its_line = |error| {
            let (line, problem) = diagnostic::explain(text, &error);
            fail(line, problem)
        };
        let mut tables: Tables = toml::from_str(text).map_err(at_its_line)?;
        let swept = std::mem::take(&mut tables.sweep);
        let job = Self::from_tables(tables, text, path)?;
        if swept.is_empty() {
            return Ok(vec![job]);
        }
        let in_sweep = |problem| fail(diagnostic::line_of(text, "[sweep"), format!("in [sweep], {problem}"));
        let variant = |sweep::Variant { label, table }| {
            let name = format!("{}-{label}", job.name)
                .try_into()
                .map_err(|problem: &str| in_sweep(problem.into()))?;
            let tables = table.try_into().map_err(|error: toml::de::Error| {
                in_sweep(format!("{label}: {}", diagnostic::reword(error.message(), "")))
            })?;
            Ok(Self { name, ..Self::from_tables(tables, text, path)? })
        };
        let whole = toml::from_str(text).map_err(at_its_line)?;
        sweep::expand(whole, &swept).map_err(in_sweep)?.into_iter().map(variant).collect()
    }

    fn from_tables(tables: Tables, text: &str, path: &Path) -> Result<Self, JobFileError> {
        let fail =
            |line, problem: &str| JobFileError { path: path.to_owned(), line, problem: problem.into() };
        let Tables {
            name,
            method,
            model,
            mut data,
            mut prior,
            lora,
            train,
            samples,
            output,
            checkpoint,
            cluster,
            ..
        } = tables;

        let base = model.map(|model| model.base.trim().to_owned()).filter(|base| !base.is_empty());
        let base = base
            .ok_or_else(|| fail(None, "no model is named; add [model] with base = \"FOLDER or HUB ID\""))?;
        if data.is_empty() {
            return Err(fail(None, "no pictures are named; add [[data]] with images = \"FOLDER\""));
        }
        if train.steps.is_some() && train.epochs.is_some() {
            return Err(fail(
                diagnostic::line_of(text, "epochs"),
                "give either `steps` or `epochs`, not both",
            ));
        }
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let name = name.map_or_else(|| stem.try_into(), Ok).map_err(|problem| {
            fail(None, &format!("the file's name cannot be the job's ({problem}); add name = \"...\""))
        })?;

        let folder = path.parent().unwrap_or(Path::new(""));
        let sources = data.iter_mut().map(|source| &mut source.images);
        for images in sources.chain(prior.as_mut().map(|prior| &mut prior.images)) {
            *images = resolve(folder, images);
        }
        let settings = Settings { method, lora, train, samples, output, checkpoint, cluster };
        Ok(Self { name, base_path: resolve(folder, Path::new(&base)), base, data, prior, settings })
    }
}

fn resolve(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}
