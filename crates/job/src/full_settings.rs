//! A stored job's settings, as a job.toml that would train the same.

use serde_json::json;
use toml::{Table, Value};

use crate::recipe::changed;
use crate::settings::{Count, Method, NonNegative};
use crate::{Manifest, schema};

const ORDER: [&str; 17] = [
    "name",
    "method",
    "model",
    "data",
    "prior",
    "validation",
    "buckets",
    "lora",
    "embedding",
    "hypernetwork",
    "train",
    "optimizer",
    "loss",
    "samples",
    "output",
    "checkpoint",
    "cluster",
];

/// Drops the nulls, which TOML lacks.
fn table_of(json: &serde_json::Value) -> Table {
    Table::try_from(changed(json, &serde_json::Value::Null)).unwrap_or_default()
}

/// Writes a job.toml's tables in the order of the manual, with each key on one line.
pub(crate) fn to_text(whole: &Table) -> String {
    let mut entries = Vec::from_iter(whole);
    entries.sort_by_key(|(name, _)| ORDER.iter().position(|own| own == name).unwrap_or(ORDER.len()));
    let line = |(key, value): (&String, &Value)| {
        let is_bare = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        format!("{} = {value}\n", if is_bare { key.clone() } else { Value::from(key.as_str()).to_string() })
    };
    let lines = |table: &Value| String::from_iter(table.as_table().into_iter().flatten().map(line));
    let section = |(name, value): (&String, &Value)| match value {
        Value::Table(_) => format!("\n[{name}]\n{}", lines(value)),
        Value::Array(tables) => {
            tables.iter().map(|table| format!("\n[[{name}]]\n{}", lines(table))).collect()
        }
        _ => line((name, value)),
    };
    entries.into_iter().map(section).collect()
}

/// Each key of a job.toml by the name that an [`crate::Override`] gives it, with its value. A table without keys is `true`.
pub fn flatten(job_toml: &str) -> serde_json::Map<String, serde_json::Value> {
    let whole: Table = job_toml.parse().unwrap_or_default();
    let keys = |prefix: &str, value: &Value| match value.as_table() {
        Some(table) if table.is_empty() => vec![(prefix.to_owned(), true.into())],
        Some(table) => table.iter().map(|(key, value)| (format!("{prefix}.{key}"), value.clone())).collect(),
        None => vec![(prefix.to_owned(), value.clone())],
    };
    let of_table = |(name, value): (&String, &Value)| match value.as_array().map(Vec::as_slice) {
        Some([only]) => keys(name, only),
        Some(tables) => {
            tables.iter().zip(1..).flat_map(|(one, number)| keys(&format!("{name}.{number}"), one)).collect()
        }
        None => keys(name, value),
    };
    whole.iter().flat_map(of_table).map(|(key, value)| (key, json!(value))).collect()
}

impl Manifest {
    /// The job.toml's tables. `inputs` is the text of [`crate::JobFile::inputs`]. A job that was submitted without them
    /// gets what its manifest shows of its model and images.
    pub(crate) fn tables(&self, inputs: &str) -> Table {
        let mut whole = inputs.parse().ok().filter(|inputs: &Table| !inputs.is_empty()).unwrap_or_else(|| {
            let mut recipe = self.recipe();
            if let Some(prior) = recipe.get_mut("prior") {
                prior["steps"] = json!(self.class_generation.steps);
                prior["guidance"] = json!(self.class_generation.guidance);
            }
            table_of(&json!({"model": recipe["model"], "data": recipe["data"], "prior": recipe["prior"], "buckets": recipe["buckets"]}))
        });
        let mut settings = json!(self.settings);
        if i64::try_from(self.settings.train.seed).is_err() {
            settings["train"]["seed"] = self.settings.train.seed.to_string().into();
        }
        // A manifest has a rate as text and a size as a pair, where people write plain numbers.
        let (train, size) = (&mut settings["train"], self.settings.train.resolution);
        for (_, rate) in
            train.as_object_mut().into_iter().flatten().filter(|(key, _)| key.ends_with("learning_rate"))
        {
            *rate = rate.as_str().and_then(|text| text.parse::<f64>().ok()).map_or(rate.clone(), Into::into);
        }
        if let Some(square) = size.filter(|size| size.width == size.height) {
            train["resolution"] = square.width.into();
        }
        whole.extend(table_of(&settings));
        whole.insert("name".into(), self.name.as_str().into());
        for (method, table) in
            [(Method::Lora, "lora"), (Method::Embedding, "embedding"), (Method::Hypernetwork, "hypernetwork")]
        {
            if method != self.settings.method {
                whole.remove(table);
            }
        }
        whole
    }

    /// [`Self::tables`], with the defaults that a manifest leaves out.
    fn full_settings(&self, inputs: &str) -> Table {
        let mut explicit = self.clone();
        let train = &mut explicit.settings.train;
        train.learning_rate = Some(self.settings.rate());
        train.weight_decay = NonNegative::new(self.settings.weight_decay());
        train.steps = train.steps.or(Count::new(self.steps()).filter(|_| train.epochs.is_none()));
        let mut whole = explicit.tables(inputs);
        let schema = schema();
        for (name, table) in whole.iter_mut().filter_map(|(name, value)| Some((name, value.as_table_mut()?)))
        {
            for (key, property) in schema["properties"][name]["properties"].as_object().into_iter().flatten()
            {
                if let Ok(default) = Value::try_from(&property["default"]) {
                    table.entry(key).or_insert(default);
                }
            }
        }
        whole
    }

    pub fn job_toml(&self, inputs: &str) -> String {
        format!(
            "# The settings of a coord job, with their defaults filled in.\n{}",
            to_text(&self.full_settings(inputs))
        )
    }
}
