//! Reads and checks job.toml.

mod data;
mod diagnostic;
mod inputs;
mod overrides;
mod paths;
mod prompts;
#[cfg(test)]
mod reference;
mod schema;
mod sweep;
mod tables;
mod templates;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use coord_model::{ModelLocation, ModelRequest};
use data::Templates;
pub use data::{DataSource, Mask, PriorSource, ValidationSource};
pub(crate) use diagnostic::explain;
pub use overrides::{Override, OverrideError};
pub(crate) use paths::resolve_local;
pub use paths::{ConfinedPaths, LocalPaths, PathResolver};
pub use schema::schema;
use tables::{ModelTable, Tables};

use crate::settings::{JobName, Method, OneOrMore, Settings};
use crate::{BucketSelector, Buckets, ReadError, SampleNumbering, text};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{}{}: {problem}", path.display(), line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct JobFileError {
    path: PathBuf,
    pub line: Option<usize>,
    pub problem: String,
}

/// One job from a job.toml, with its paths resolved.
#[derive(Clone, Debug, PartialEq)]
pub struct JobFile {
    pub name: JobName,
    /// The name of the sweep that the job is part of.
    pub sweep: Option<JobName>,
    pub model: ModelRequest,
    pub data: Vec<DataSource>,
    pub prior: Option<PriorSource>,
    pub validation: Option<ValidationSource>,
    pub buckets: Option<Buckets>,
    pub settings: Settings,
    /// The tables that name the model and the images, as they were written. The manifest has only what came of them.
    pub inputs: toml::Table,
    /// No key sets this. It is for a caller that makes the job one of only samples.
    pub sample_numbering: Option<SampleNumbering>,
}

impl JobFile {
    /// Returns one job, or one for each combination of a `[sweep]`'s values.
    pub fn read(path: &Path, overrides: &[Override]) -> Result<Vec<Self>, JobFileError> {
        let fail = |problem: String| JobFileError { path: path.to_owned(), line: None, problem };
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            return Err(fail("it is a model. Give the path of a job.toml first".into()));
        }
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| fail(format!("cannot read it: {error}. Give the path of a job.toml")))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(fail("it is over 1 MiB, which no job file is. Give the path of a job.toml".into()));
        }
        let text = text::decode(&bytes).map_err(|error| {
            let line = if let ReadError::NotUtf8(line) = error { Some(line) } else { None };
            JobFileError { line, ..fail(error.to_string()) }
        })?;
        Self::parse_with(&text, path, &LocalPaths, overrides)
    }

    /// `path` is where the text came from: it gives the default name and the base of relative paths.
    pub fn parse(text: &str, path: &Path, resolver: &dyn PathResolver) -> Result<Vec<Self>, JobFileError> {
        Self::parse_with(text, path, resolver, &[])
    }

    pub fn parse_with(
        text: &str,
        path: &Path,
        resolver: &dyn PathResolver,
        overrides: &[Override],
    ) -> Result<Vec<Self>, JobFileError> {
        let fail = |line, problem: String| JobFileError { path: path.to_owned(), line, problem };
        let at_its_line = |error| {
            let (line, problem) = diagnostic::explain(text, &error);
            fail(line, problem)
        };
        if let Some(line) = paths::escaped_by_accident(text) {
            return Err(fail(Some(line), diagnostic::BACKSLASH.into()));
        }
        let mut tables: Tables = toml::from_str(text).map_err(at_its_line)?;
        // A plain table cannot hold a seed above `i64::MAX`, which only overrides and sweeps must mind.
        let needs_table = !overrides.is_empty() || !tables.sweep.is_empty();
        let mut whole: toml::Table = match toml::from_str(text) {
            Err(error) if needs_table => return Err(at_its_line(error)),
            read => read.unwrap_or_default(),
        };
        if !overrides.is_empty() {
            overrides.iter().for_each(|change| change.apply(&mut whole));
            tables = whole
                .clone()
                .try_into()
                .map_err(|error: toml::de::Error| fail(None, diagnostic::reword(error.message(), "")))?;
        }
        let swept = std::mem::take(&mut tables.sweep);
        let job = Self::from_tables(tables, &whole, text, path, resolver)?;
        if swept.is_empty() {
            return Ok(vec![job]);
        }
        let in_sweep = |problem: &dyn Display| {
            fail(diagnostic::line_of(text, "[sweep"), format!("in [sweep], {problem}"))
        };
        let variant = |sweep::Variant { label, table }| {
            let name =
                JobName::try_from(format!("{}-{label}", job.name)).map_err(|error| in_sweep(&error))?;
            let tables = table.clone().try_into().map_err(|error: toml::de::Error| {
                in_sweep(&format!("{label}: {}", diagnostic::reword(error.message(), "")))
            })?;
            let mut variant = Self::from_tables(tables, &table, text, path, resolver)?;
            if variant.settings.method == Method::Embedding {
                // The captions use the sweep's name as the token, not the name of each of its jobs.
                variant.settings.embedding.token.get_or_insert(job.name.clone());
            }
            Ok(Self { name, sweep: Some(job.name.clone()), ..variant })
        };
        sweep::expand(whole, &swept).map_err(|error| in_sweep(&error))?.into_iter().map(variant).collect()
    }

    fn from_tables(
        tables: Tables,
        written: &toml::Table,
        text: &str,
        path: &Path,
        resolver: &dyn PathResolver,
    ) -> Result<Self, JobFileError> {
        let fail = |line, problem: &dyn Display| JobFileError {
            path: path.to_owned(),
            line,
            problem: problem.to_string(),
        };
        let Tables {
            name,
            method,
            model,
            mut data,
            mut prior,
            mut validation,
            buckets,
            lora,
            embedding,
            hypernetwork,
            train,
            optimizer,
            loss,
            mut samples,
            output,
            checkpoint,
            cluster,
            ..
        } = tables;
        let folder = path.parent().unwrap_or(Path::new(""));
        let resolve = |written: &Path| {
            resolver
                .resolve(folder, written)
                .map_err(|cause| fail(None, &format!("cannot use the path {written:?}: {cause}")))
        };

        let model = model.filter(|model| !model.base.trim().is_empty());
        let model = model.ok_or_else(|| {
            fail(None, &"no model is named; add [model] with base = \"FILE, FOLDER or HUB ID\"")
        })?;
        if data.is_empty() {
            return Err(fail(None, &"no images are named; add [[data]] with images = \"FOLDER\""));
        }
        if prior.as_ref().is_some_and(|prior| prior.images.is_none() && prior.prompt.is_none()) {
            let problem =
                "[prior] needs a `prompt` to generate class images from, or `images`, a folder of them";
            return Err(fail(diagnostic::line_of(text, "[prior"), &problem));
        }
        if data.iter().any(|source| source.images.as_os_str().is_empty()) {
            return Err(fail(
                diagnostic::line_of(text, "images"),
                &"`images` is empty; name a folder, or \".\" for this file's own",
            ));
        }
        if let Some(Err(problem)) = train.resolution.map(|size| BucketSelector::new(size, buckets)) {
            return Err(fail(diagnostic::line_of(text, "[buckets"), &problem));
        }
        if let Some(file) = samples.file.take() {
            let listed = prompts::read(&resolve(&file)?);
            samples
                .prompts
                .extend(listed.map_err(|problem| fail(diagnostic::line_of(text, "file"), &problem))?);
        }
        let settings = Settings {
            method,
            lora,
            embedding,
            hypernetwork,
            train,
            optimizer,
            loss,
            samples,
            output,
            checkpoint,
            cluster,
        };
        if let Some((key, problem)) = settings.conflict() {
            return Err(fail(diagnostic::line_of(text, key), &problem));
        }
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let name = name.map_or_else(|| stem.try_into(), Ok).map_err(|problem| {
            fail(None, &format!("the file's name cannot be the job's ({problem}); add name = \"...\""))
        })?;

        for source in &mut data {
            // A folder that is really called "Alpha" stays a folder.
            if let Some(folder) = source.mask_folder()
                && folder.as_os_str().eq_ignore_ascii_case("alpha")
                && !resolve(folder)?.exists()
            {
                source.mask = Some(Mask::Alpha);
            }
            let mask = if let Some(Mask::Folder(masks)) = &mut source.mask { Some(masks) } else { None };
            for path in [Some(&mut source.images), source.metadata.as_mut(), mask].into_iter().flatten() {
                *path = resolve(path)?;
            }
            let lines = match source.templates.take() {
                None => continue,
                Some(Templates::Lines(lines)) => Ok(lines),
                Some(Templates::Named(name)) => match templates::built_in(&name) {
                    Some(lines) => Ok(lines),
                    None => templates::read(resolve(Path::new(&name))?),
                },
            };
            let lines = lines
                .and_then(templates::check_count)
                .map_err(|error| fail(diagnostic::line_of(text, "templates"), &error))?;
            source.templates = Some(Templates::Lines(lines));
        }
        let others = [
            prior.as_mut().and_then(|prior| prior.images.as_mut()),
            validation.as_mut().map(|held| &mut held.images),
        ];
        for images in others.into_iter().flatten() {
            *images = resolve(images)?;
        }
        let ModelTable {
            base,
            revision,
            text_encoder,
            tokenizer,
            vae,
            start,
            prediction,
            zero_terminal_snr,
            distilled,
            assistant,
        } = model;
        let locate = |written: String| {
            resolve(Path::new(written.trim()))
                .map(|path| ModelLocation { path, name_or_path: written.trim().into() })
        };
        let locate_all = |written: Option<OneOrMore>| {
            written.into_iter().flat_map(OneOrMore::into_list).map(locate).collect::<Result<_, _>>()
        };
        let model = ModelRequest {
            text_encoders: locate_all(text_encoder)?,
            tokenizers: locate_all(tokenizer)?,
            assistant: assistant.map(locate).transpose()?,
            distilled,
            base: locate(base)?,
            revision,
            vae: vae.map(locate).transpose()?,
            start: start.as_deref().map(resolve).transpose()?,
            prediction,
            zero_terminal_snr,
            ..Default::default()
        };
        Ok(Self {
            name,
            sweep: None,
            inputs: inputs::recorded(written, &data, |path| resolver.recorded(folder, path)),
            model,
            data,
            prior,
            validation,
            buckets,
            settings,
            sample_numbering: None,
        })
    }

    pub fn class_source(&self) -> Option<DataSource> {
        let (prior, first) = (self.prior.as_ref()?, self.data.first()?);
        let plain = DataSource::plain(prior.images.clone()?, prior.prompt.clone());
        Some(DataSource { encoding: first.encoding, resolution: first.resolution, ..plain })
    }

    /// The validation images, with the caption settings of the first `[[data]]`.
    pub fn validation_source(&self) -> Option<DataSource> {
        let (held, first) = (self.validation.as_ref()?, self.data.first()?.clone());
        let prompt = held.prompt.clone().or_else(|| self.data.iter().find_map(|data| data.prompt.clone()));
        let DataSource {
            encoding,
            resolution,
            caption_prefix,
            caption_suffix,
            caption_column,
            templates,
            ..
        } = first;
        let plain = DataSource::plain(held.images.clone(), prompt);
        Some(DataSource {
            encoding,
            resolution,
            caption_prefix,
            caption_suffix,
            caption_column,
            templates,
            ..plain
        })
    }

    /// The folders of masks, class images and validation images. They are no training data, even if they lie
    /// within a `[[data]]` folder.
    pub fn auxiliary_folders(&self) -> Vec<PathBuf> {
        let masks = self.data.iter().filter_map(DataSource::mask_folder).map(Into::into);
        masks
            .chain(
                self.class_source().into_iter().chain(self.validation_source()).map(|source| source.images),
            )
            .collect()
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum KeyError {
    #[error("a path has no line breaks or tabs")]
    ControlCharacter,
    #[error("{}", diagnostic::reword(.0.message(), ""))]
    Invalid(toml::de::Error),
    #[error("use a list of values, such as [1, 2]")]
    NotAList,
}

impl KeyError {
    fn is_unknown_key(&self) -> bool {
        matches!(self, Self::Invalid(error) if error.message().starts_with("unknown field"))
    }
}

/// Checks the value of one key in isolation from the other keys.
pub(crate) fn check(table: &str, key: &str, value: &toml::Value) -> Result<(), KeyError> {
    let mut keys = toml::Table::from_iter([(key.to_owned(), value.clone())]);
    if let Some((_, needed)) = [("data", "images"), ("validation", "images"), ("model", "base")]
        .into_iter()
        .find(|(own, _)| *own == table)
    {
        keys.entry(needed).or_insert("".into());
    }
    let whole = match table {
        "" => keys,
        "data" => toml::Table::from_iter([(table.to_owned(), vec![keys].into())]),
        _ => toml::Table::from_iter([(table.to_owned(), keys.into())]),
    };
    if paths::has_control_in_path(&whole) {
        return Err(KeyError::ControlCharacter);
    }
    whole.try_into::<Tables>().map(drop).map_err(KeyError::Invalid)
}
