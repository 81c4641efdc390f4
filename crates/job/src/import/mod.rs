//! Converts the settings of kohya's trainers (sd-scripts and musubi-tuner) or of ai-toolkit to a job.toml that trains
//! the same, and reports what differs.

mod ai_toolkit;
mod builder;
mod command;
mod datasets;
mod flow;
mod layers;
mod leftovers;
mod metadata;
mod method;
mod network;
mod optimizer;
mod options;
mod schedule;
#[cfg(test)]
mod tests;
mod training;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use builder::JobTomlBuilder;
pub use command::split_words;
use coord_model::families::flow::Kind;
use coord_model::stored::WeightFileError;
use options::{KohyaOptions, is_off};

use crate::{ReadError, text};

const MAX_BYTES: u64 = 1 << 20;

/// Where the settings come from. Later ones override earlier ones.
pub enum Input {
    /// A config or dataset TOML, the GUI's JSON, a script with a command line, ai-toolkit's YAML, or a trained
    /// `.safetensors` file.
    File(PathBuf),
    /// The content of such a file.
    Text(Vec<u8>),
    Words(Vec<String>),
}

pub struct ImportOptions<'a> {
    /// Replaces the base model that the settings name.
    pub base: Option<&'a str>,
    /// Rewrites a path that is relative to the working folder, as kohya's are, for the job file's folder.
    pub rebase: &'a dyn Fn(&Path) -> String,
}

#[derive(Debug, Default)]
pub struct ImportReport {
    pub unneeded: Vec<String>,
    pub dropped: Vec<String>,
    /// What the user should check.
    pub notes: Vec<String>,
}

#[derive(Debug)]
pub struct ImportedJob {
    pub job_toml: String,
    pub report: ImportReport,
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("{}: {cause}", path.display())]
    InFile { path: PathBuf, cause: Box<ImportError> },
    #[error("{0}. It is the `dataset_config`; name a copy of it as a second file")]
    InDatasetConfig(Box<ImportError>),
    #[error("it is not valid JSON: {0}")]
    Json(serde_json::Error),
    #[error("it is not valid YAML: {0}")]
    Yaml(String),
    #[error("it is not kohya's TOML, JSON or command line. At line {line}: {problem}")]
    Syntax { line: usize, problem: String },
    #[error("the command line lacks a closing {0}; paste all of it")]
    UnclosedQuote(char),
    #[error(
        "it names both {} and {}, and coord follows no branches: shell variables are not expanded. Paste the one command \
         that runs, with the values written in",
        .0[0].escape_debug(), .0[1].escape_debug()
    )]
    SeveralScripts([String; 2]),
    #[error(transparent)]
    Weights(#[from] WeightFileError),
    #[error(
        "its metadata has no training settings; its trainer wrote none, or they were removed. Name it as `start` under [model] to train on"
    )]
    NoMetadata,
    #[error("it is a job.toml already")]
    AlreadyJobToml,
    #[error(
        "these settings are for {}, and coord trains SD 1.x, SD 2.x, SDXL, Z-Image, FLUX.2 klein, FLUX.1, Qwen-Image, \
         Krea 2 and Anima",
        .0.to_uppercase().escape_debug()
    )]
    UnsupportedFamily(String),
    #[error(
        "it has none of the settings of kohya's trainer; give its config or dataset TOML, the GUI's JSON, or \
         its command line, or an ai-toolkit config that trains"
    )]
    NoSettings,
}

impl ImportError {
    fn in_file(self, path: &Path) -> Self {
        Self::InFile { path: path.into(), cause: Box::new(self) }
    }
}

pub fn import(inputs: Vec<Input>, import_options: &ImportOptions) -> Result<ImportedJob, ImportError> {
    let (mut options, mut recipe) = (KohyaOptions::default(), None);
    for input in inputs {
        match input {
            Input::File(path)
                if path.extension().is_some_and(|own| own.eq_ignore_ascii_case("safetensors")) =>
            {
                recipe = metadata::read(&path, &mut options).map_err(|cause| cause.in_file(&path))?
            }
            Input::File(path) => options.read_file(&path)?,
            Input::Text(bytes) => options.read_text(&text::decode(&bytes)?)?,
            Input::Words(words) => options.read_words(words)?,
        }
    }
    options.read_linked_files()?;
    let mut importer = Importer {
        report: ImportReport { notes: std::mem::take(&mut options.notes), ..Default::default() },
        options,
        builder: JobTomlBuilder::default(),
        unused: Vec::new(),
        is_sdxl: false,
        import_options,
        flow: None,
    };
    let source = if let Some(recipe) = recipe {
        importer.recipe(recipe);
        "coord"
    } else if importer.options.is_ai_toolkit {
        importer.ai_toolkit()?;
        "ai-toolkit"
    } else {
        let method = importer.method()?;
        let data = importer.datasets(method);
        importer.training(method, &data);
        "kohya"
    };
    importer.drop_what_flow_matching_lacks();
    while let Some((setting, reason)) = importer.builder.remove_conflict() {
        importer.report_dropped(&setting, reason);
    }
    if let Some(problem) = importer.builder.reset_unfit_buckets() {
        importer.report_dropped("the buckets' sides", problem);
    }
    let rest = std::mem::take(&mut importer.options);
    importer.report_rest(rest);
    importer.report_unused();
    let Importer { builder, report, .. } = importer;
    let job_toml = format!("# Imported from {source}'s settings.\n{}\n{builder}", report.as_comments());
    Ok(ImportedJob { job_toml, report })
}

struct Importer<'a> {
    options: KohyaOptions,
    builder: JobTomlBuilder,
    report: ImportReport,
    import_options: &'a ImportOptions<'a>,
    /// The options that are set and change nothing, each with the reason.
    unused: Vec<(&'static str, String)>,
    is_sdxl: bool,
    /// `None` for Stable Diffusion.
    flow: Option<Kind>,
}

impl Importer<'_> {
    /// Writes a key such as `train.steps`. If job.toml would refuse the value, it reports kohya's `option` as
    /// dropped.
    fn put(&mut self, key: &str, value: impl Into<toml::Value>, option: &str) {
        let value = value.into();
        if let Err(problem) = self.builder.set(key, value.clone()) {
            self.report_dropped(&format!("{option} = {value}"), problem);
        }
    }

    /// Copies each of kohya's options to its job.toml key, unless the option is unset, zero or false.
    fn copy_options(&mut self, pairs: &[(&str, &str)]) {
        for (option, key) in pairs {
            if let Some(value) = self.options.take_set(option) {
                self.put(key, options::parse_value(&value), option);
            }
        }
    }

    /// Takes options that change nothing in this recipe.
    fn ignore(&mut self, names: &[&str]) {
        for name in names {
            if self.options.take(name).is_some_and(|value| !is_off(&value)) {
                self.ignored(name);
            }
        }
    }

    fn ignored(&mut self, name: &str) {
        self.unused.push((leftovers::NO_EFFECT_REASON, name.into()));
    }

    /// Takes the first of these options that is set. It takes precedence over the others.
    fn take_first(&mut self, names: &[&str]) -> Option<String> {
        let first = names.iter().find_map(|name| self.options.take_set(name));
        self.ignore(names);
        first
    }

    /// Takes an option that has no effect unless `applies`.
    fn take_if(&mut self, applies: bool, name: &str) -> Option<String> {
        if applies {
            return self.options.take(name);
        }
        self.ignore(&[name]);
        None
    }

    /// The same for an option that is off at zero.
    fn take_set_if(&mut self, applies: bool, name: &str) -> Option<String> {
        self.take_if(applies, name).filter(|value| !is_off(value))
    }

    fn take_path(&mut self, option: &str) -> Option<String> {
        let written = self.options.take(option)?;
        Some(self.path(&written, option))
    }

    fn path(&mut self, written: &str, option: &str) -> String {
        if !crate::file::resolve_local(Path::new(""), Path::new(written)).exists() {
            self.note(format!("{option}: {written} is not on this machine; correct the path"));
        }
        let is_rooted = written.starts_with(['~', '/', '\\']) || written.get(1..2) == Some(":");
        if is_rooted { written.into() } else { (self.import_options.rebase)(Path::new(written)) }
    }

    fn report_dropped(&mut self, setting: &str, reason: impl Display) {
        let line = format!("{setting}: {reason}");
        if !self.report.dropped.contains(&line) {
            self.report.dropped.push(line);
        }
    }

    fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.report.notes.contains(&note) {
            self.report.notes.push(note);
        }
    }
}

impl ImportReport {
    pub fn sections(&self) -> impl Iterator<Item = (&'static str, &[String])> {
        let all = [
            ("Needless here", &self.unneeded),
            ("Not carried over", &self.dropped),
            ("To check", &self.notes),
        ];
        all.into_iter().filter(|(_, lines)| !lines.is_empty()).map(|(title, lines)| (title, &lines[..]))
    }

    fn as_comments(&self) -> String {
        let comment = |line: &String| format!("#   {}\n", line.replace(char::is_control, " "));
        self.sections()
            .map(|(title, lines)| format!("# {title}:\n{}", String::from_iter(lines.iter().map(comment))))
            .collect()
    }
}
