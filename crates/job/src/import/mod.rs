//! Converts the settings of kohya's trainers (sd-scripts and musubi-tuner) or of ai-toolkit to a job.toml that trains
//! the same, and reports what differs.

mod ai_toolkit;
mod builder;
mod command;
mod datasets;
mod flow;
mod leftovers;
mod method;
mod options;
#[cfg(test)]
mod tests;
mod training;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use builder::JobTomlBuilder;
pub use command::split_words;
use coord_model::families::flow::Kind;
use options::KohyaOptions;

use crate::{ReadError, text};

const MAX_BYTES: u64 = 1 << 20;

/// Where the settings come from. Later ones override earlier ones.
pub enum Input {
    /// A config or dataset TOML, the GUI's JSON, a script with a command line, or ai-toolkit's YAML.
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

pub fn import(inputs: Vec<Input>, import_options: &ImportOptions) -> Result<ImportedJob, ImportError> {
    let mut options = KohyaOptions::default();
    for input in inputs {
        match input {
            Input::File(path) => options.read_file(&path)?,
            Input::Text(bytes) => options.read_text(&text::decode(&bytes)?)?,
            Input::Words(words) => options.read_words(words),
        }
    }
    options.read_linked_files()?;
    let mut importer = Importer {
        options,
        builder: JobTomlBuilder::default(),
        report: ImportReport::default(),
        import_options,
        flow: None,
    };
    let source = if importer.options.is_ai_toolkit {
        importer.ai_toolkit()?;
        "ai-toolkit"
    } else {
        let method = importer.method()?;
        let data = importer.datasets(method);
        importer.training(method, &data);
        "kohya"
    };
    importer.drop_what_flow_matching_lacks();
    let Importer { options, builder, mut report, .. } = importer;
    leftovers::add_to_report(options.into_rest(), &mut report);
    let job_toml = format!("# Imported from {source}'s settings.\n{}\n{builder}", report.as_comments());
    Ok(ImportedJob { job_toml, report })
}

struct Importer<'a> {
    options: KohyaOptions,
    builder: JobTomlBuilder,
    report: ImportReport,
    import_options: &'a ImportOptions<'a>,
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
        self.report.dropped.push(format!("{setting}: {reason}"));
    }

    fn note(&mut self, note: impl Into<String>) {
        self.report.notes.push(note.into());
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
