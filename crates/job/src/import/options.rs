//! kohya's options, from TOML, JSON or a command line. Reading an option removes it, so those that remain
//! were not understood.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use serde_saphyr::options::DuplicateKeyPolicy;
use toml::Spanned;

use super::{ImportError, MAX_BYTES, command};
use crate::{file, text};

/// Other spellings, mostly the GUI's and musubi-tuner's.
const ALIASES: [(&str, &str); 10] = [
    ("debiased_estimation", "debiased_estimation_loss"),
    ("image_directory", "image_dir"),
    ("qwen3", "text_encoder"),
    ("fp8", "fp8_base"),
    ("caption_extention", "caption_extension"),
    ("max_resolution", "resolution"),
    ("optimizer", "optimizer_type"),
    ("lora_network_weights", "network_weights"),
    ("sdxl_checkbox", "sdxl"),
    ("metadata_file", "in_json"),
];

/// Fields that the GUI has and the trainer lacks.
const GUI_FIELDS: [&str; 4] = ["epoch", "LoRA_type", "max_resolution", "optimizer"];

#[derive(Clone, Default)]
pub(super) struct KohyaOptions {
    values: BTreeMap<String, Vec<String>>,
    pub script: Option<String>,
    /// Whether the options are those of ai-toolkit, under names such as `train.lr`.
    pub is_ai_toolkit: bool,
    /// Whether they are the fields of kohya's GUI, which turns them into the trainer's options by rules of its own.
    pub is_gui: bool,
    /// Whether they are those of a subset in a dataset TOML.
    pub is_subset: bool,
    /// What the user should check about how the input was read.
    pub notes: Vec<String>,
    /// The subsets of a dataset TOML, each with the options that it inherits.
    pub subsets: Vec<KohyaOptions>,
    /// The folders of the files read so far, which are searched for the files that they name.
    folders: Vec<PathBuf>,
}

impl KohyaOptions {
    pub fn read_file(&mut self, path: &Path) -> Result<(), ImportError> {
        self.folders.extend(path.parent().map(Into::into));
        text::read(path, MAX_BYTES)
            .map_err(ImportError::Read)
            .and_then(|text| self.read_text(&text))
            .map_err(|cause| cause.in_file(path))
    }

    pub fn read_text(&mut self, text: &str) -> Result<(), ImportError> {
        let is_command = text
            .split_whitespace()
            .any(|word| word.starts_with("--") || word.trim_matches('"').ends_with(".py"));
        let is_yaml = text::lines(text).any(|line| line.starts_with("config:") || line.starts_with("job:"));
        let mut table: Map<_, _> = match toml::from_str(text) {
            Ok(table) => table,
            Err(_) if text.trim_start().starts_with('{') => {
                serde_json::from_str(text).map_err(ImportError::Json)?
            }
            Err(_) if is_yaml => {
                // PyYAML takes the last of two equal keys.
                let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, strict_booleans: true };
                serde_saphyr::from_str_with_options(text, options)
                    .map_err(|error| ImportError::Yaml(error.without_snippet().to_string()))?
            }
            Err(_) if is_command => return self.read_command(text),
            Err(error) => {
                let (line, problem) = file::explain(text, &error);
                return Err(ImportError::Syntax { line: line.unwrap_or(1), problem });
            }
        };
        if table.get("data").is_some_and(Value::is_array) {
            return Err(ImportError::AlreadyJobToml);
        }
        if let Some(config) = table.get("config").filter(|config| config["process"].is_array()) {
            self.read_ai_toolkit(config);
            table
                .iter()
                .filter(|(name, _)| *name != "config")
                .for_each(|(name, value)| self.read_nested(name, value));
            return Ok(());
        }
        if text.trim_start().starts_with('{') && GUI_FIELDS.iter().any(|&field| table.contains_key(field)) {
            self.is_gui = true;
            if table.get("lr_scheduler_num_cycles").is_some_and(|cycles| cycles == "") {
                table.insert(
                    "lr_scheduler_num_cycles".into(),
                    table.get("epoch").cloned().unwrap_or_default(),
                );
            }
        }
        let starts: BTreeMap<Spanned<String>, IgnoredAny> = toml::from_str(text).unwrap_or_default();
        let start_of = |name: &str| starts.get_key_value(name).map(|(key, _)| key.span().start);
        self.read_config(table, start_of);
        self.take("additional_parameters").map_or(Ok(()), |more| self.read_command(&more))
    }

    /// Reads a config, a dataset TOML, or both in one. `start_of` gives a table's place in the file.
    pub fn read_config(&mut self, mut table: Map<String, Value>, start_of: impl Fn(&str) -> Option<usize>) {
        let (datasets, mut general) = (take_tables(&mut table, "datasets"), Self::default());
        if !datasets.is_empty() && table.get("general").is_some_and(Value::is_object) {
            general.read_table(&table.remove("general").unwrap_or_default(), "");
        }
        // LoRA Easy Training Scripts has its subsets at the top.
        let loose = take_tables(&mut table, "subsets");
        let mut add = |mut subset: Self, levels: &[&Map<String, Value>]| {
            for level in levels {
                let mut own = Self::default();
                own.read_table(&Value::Object((*level).clone()), "");
                subset.overlay(&own);
            }
            self.subsets.push(subset);
        };
        for mut dataset in datasets {
            if !dataset.contains_key("subsets") {
                // musubi-tuner's datasets have no subsets, and its buckets no shortest or longest side.
                let defaults = json!({"resolution": [960, 544], "bucket_reso_steps": 16, "min_bucket_reso": 0, "max_bucket_reso": 0});
                let mut inherited = Self::default();
                inherited.read_table(&defaults, "");
                inherited.overlay(&general);
                add(inherited, &[&dataset]);
            }
            take_tables(&mut dataset, "subsets")
                .iter()
                .for_each(|subset| add(general.clone(), &[&dataset, subset]));
        }
        loose.iter().for_each(|subset| add(Self::default(), &[subset]));
        // Of an option in two tables, kohya's trainer takes the later one.
        let (mut in_order, mut own) = (Vec::from_iter(table), Self::default());
        in_order.sort_by_key(|(name, _)| start_of(name));
        in_order.into_iter().for_each(|(name, value)| own.read_table(&json!({name: value}), ""));
        self.overlay(&own);
        self.notes.append(&mut own.notes);
    }

    fn read_ai_toolkit(&mut self, config: &Value) {
        self.is_ai_toolkit = true;
        for (name, value) in config.as_object().into_iter().flatten().filter(|(name, _)| *name != "process") {
            self.read_nested(name, value);
        }
        if config["process"].get(1).is_some() {
            self.set("every process but the first", vec!["true".into()]);
        }
        for (name, value) in config["process"][0].as_object().into_iter().flatten() {
            match value.as_array().filter(|_| name == "datasets") {
                Some(datasets) => self.subsets.extend(datasets.iter().map(|dataset| {
                    let mut own = Self::default();
                    own.read_nested("", dataset);
                    own
                })),
                None => self.read_nested(name, value),
            }
        }
    }

    /// Names each value by its path, such as `sample.samples.0.prompt`. A list of plain values is one option.
    fn read_nested(&mut self, path: &str, value: &Value) {
        let within = |name: &str| coord_model::layer::join(path, name);
        match value {
            Value::Object(table) => {
                table.iter().for_each(|(name, value)| self.read_nested(&within(name), value))
            }
            Value::Array(items) if items.iter().any(Value::is_object) => items
                .iter()
                .enumerate()
                .for_each(|(at, item)| self.read_nested(&within(&at.to_string()), item)),
            Value::Array(items) => self.set(path, items.iter().map(to_text).collect()),
            _ => self.set(path, vec![to_text(value)]),
        }
    }

    /// Flattens nested tables, since kohya's trainer ignores their headings. LoRA Easy Training Scripts has a table within
    /// `args` for each list such as `network_args`.
    fn read_table(&mut self, table: &Value, heading: &str) {
        for (name, value) in table.as_object().into_iter().flatten() {
            match value {
                Value::Object(_) if heading == "args" => self.read_nested(name, value),
                Value::Object(_) => self.read_table(value, name),
                Value::Array(items) => self.set_again(name, items.iter().map(to_text).collect()),
                _ => self.set_again(name, vec![to_text(value)]),
            }
        }
    }

    fn set_again(&mut self, name: &str, values: Vec<String>) {
        let earlier = self.peek(name);
        self.set(name, values);
        if earlier.is_some() && earlier != self.peek(name) {
            self.notes.push(format!("{name} has different values in two tables; the later one is used"));
        }
    }

    fn read_command(&mut self, text: &str) -> Result<(), ImportError> {
        self.read_words(command::split_words(text)?)
    }

    pub fn read_words(&mut self, words: Vec<String>) -> Result<(), ImportError> {
        let command::Command { mut scripts, variable, options } = command::parse(words);
        let last = scripts.last().cloned();
        scripts.retain(|script| script.contains("train") || script.starts_with("fine_tune"));
        if let Some(other) = scripts.iter().find(|script| **script != scripts[0]) {
            return Err(ImportError::SeveralScripts([scripts[0].clone(), other.clone()]));
        }
        self.notes.extend(
            variable.map(|word| format!("{word}: shell variables are not expanded; write their values in")),
        );
        self.script = scripts.pop().or(last).or(self.script.take());
        for (name, values) in options {
            self.set(&name, if values.is_empty() { vec!["true".into()] } else { values });
        }
        Ok(())
    }

    pub fn read_linked_files(&mut self) -> Result<(), ImportError> {
        if let Some(written) = self.take("config_file") {
            let mut config = Self::default();
            config.read_file(&self.find(&if written.contains(".toml") || written.contains(".yaml") {
                written
            } else {
                written + ".toml"
            }))?;
            config.values.append(&mut self.values);
            self.values = config.values;
            self.folders.extend(config.folders);
            self.subsets.extend(config.subsets);
        }
        if let Some(written) = self.subsets.is_empty().then(|| self.take("dataset_config")).flatten() {
            self.read_file(&self.find(&written))
                .map_err(|cause| ImportError::InDatasetConfig(Box::new(cause)))?;
        }
        Ok(())
    }

    /// Looks for a named file, also beside the config, where it usually is if both came from another machine.
    fn find(&self, written: &str) -> PathBuf {
        let (as_written, name) = (
            file::resolve_local(Path::new(""), Path::new(written)),
            written.rsplit(['/', '\\']).next().unwrap_or(written),
        );
        let mut places =
            [as_written.clone()].into_iter().chain(self.folders.iter().map(|folder| folder.join(name)));
        places.find(|path| path.is_file()).unwrap_or(as_written)
    }

    pub fn set(&mut self, name: &str, values: Vec<String>) {
        let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, default)| default);
        let values: Vec<_> = values
            .iter()
            .map(|value| value.trim().to_owned())
            .filter(|value| !["", "None", "null"].contains(&value.as_str()))
            .collect();
        if !values.is_empty() {
            self.values.insert(name.into(), values);
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.values.contains_key(name)
    }

    pub fn peek(&self, name: &str) -> Option<String> {
        self.values.get(name).map(|values| values.join(","))
    }

    /// Removes the options whose names begin with `prefix`, and returns each with the rest of its name.
    pub fn take_prefixed(&mut self, prefix: &str) -> Vec<(String, Vec<String>)> {
        let taken = self.values.extract_if(.., |name, _| name.starts_with(prefix));
        taken.map(|(name, values)| (name[prefix.len()..].into(), values)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn take(&mut self, name: &str) -> Option<String> {
        self.values.remove(name).map(|values| values.join(","))
    }

    pub fn take_list(&mut self, name: &str) -> Vec<String> {
        self.values.remove(name).unwrap_or_default()
    }

    /// Takes an option unless it is zero or false, which is how the GUI leaves a setting out.
    pub fn take_set(&mut self, name: &str) -> Option<String> {
        self.take(name).filter(|value| !is_off(value))
    }

    pub fn take_flag(&mut self, name: &str) -> bool {
        self.take_set(name).is_some()
    }

    /// Expands a list such as `optimizer_args` into options such as `optimizer_args.betas`.
    pub fn expand(&mut self, name: &str) {
        let words = self
            .values
            .remove(name)
            .into_iter()
            .flatten()
            // A Python list keeps the quotes around its items.
            .flat_map(|item| {
                if item.contains("=[") && item.matches('=').count() == 1 {
                    vec![item]
                } else {
                    command::split_words(&item.replace(", ", ",")).unwrap_or(vec![item])
                }
            });
        for word in Vec::from_iter(words) {
            let (key, value) = word.split_once('=').unwrap_or((&word, "true"));
            self.set(&format!("{name}.{key}"), vec![value.into()]);
        }
    }

    /// Removes the named options and returns them.
    pub fn split_off(&mut self, names: &[&str]) -> Self {
        Self {
            values: names.iter().filter_map(|name| self.values.remove_entry(*name)).collect(),
            ..Self::default()
        }
    }

    pub fn overlay(&mut self, other: &Self) {
        self.values.extend(other.values.clone());
    }

    pub fn into_rest(self) -> impl Iterator<Item = (String, String)> {
        self.values.into_iter().map(|(name, values)| (name, values.join(",")))
    }
}

/// Removes a list of tables. Anything else of that name stays, to be reported.
fn take_tables(table: &mut Map<String, Value>, name: &str) -> Vec<Map<String, Value>> {
    let tables: Option<Vec<_>> = table
        .get(name)
        .and_then(Value::as_array)
        .and_then(|items| items.iter().map(|item| item.as_object().cloned()).collect());
    tables.filter(|tables| !tables.is_empty()).inspect(|_| drop(table.remove(name))).unwrap_or_default()
}

fn to_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub(super) fn is_off(value: &str) -> bool {
    ["false", "no"].contains(&value.to_lowercase().as_str()) || value.parse() == Ok(0.0)
}

/// Parses a value as a TOML boolean, integer or float, or else keeps it as a string.
pub(super) fn parse_value(value: &str) -> toml::Value {
    match value.parse::<f64>() {
        _ if value.eq_ignore_ascii_case("true") => true.into(),
        _ if value.eq_ignore_ascii_case("false") => false.into(),
        Ok(number) if number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).into(),
        Ok(number) => number.into(),
        Err(_) => value.into(),
    }
}

/// The items of a list such as `0.9,0.99`, `(0.9, 0.99)` or `['a', 'b']`.
pub(super) fn parse_list(list: &str) -> Vec<&str> {
    let list = list.trim();
    let inner = list.strip_prefix(['(', '[']).and_then(|rest| rest.strip_suffix([')', ']'])).unwrap_or(list);
    match inner.trim_start().chars().next() {
        None => Vec::new(),
        Some(quote @ ('\'' | '"')) => inner.split(quote).skip(1).step_by(2).collect(),
        Some(_) => inner.split(',').map(str::trim).collect(),
    }
}
