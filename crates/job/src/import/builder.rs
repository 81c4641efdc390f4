//! Builds a job.toml key by key, and accepts only values that its reader accepts.

use std::fmt;

use toml::Value;

use crate::buckets::{BucketError, BucketSelector, Buckets};
use crate::file::{self, KeyError};
use crate::settings::{Settings, Size};

const ORDER: [&str; 13] = [
    "",
    "model",
    "data",
    "prior",
    "buckets",
    "lora",
    "embedding",
    "hypernetwork",
    "train",
    "optimizer",
    "loss",
    "samples",
    "output",
];

#[derive(Default)]
pub(super) struct JobTomlBuilder(Vec<(String, Vec<(String, Value)>)>);

impl JobTomlBuilder {
    /// Starts a table. [`Self::set`] writes to the last table of a name.
    pub fn open(&mut self, table: &str) {
        self.0.push((table.into(), Vec::new()));
    }

    pub fn set(&mut self, path: &str, value: Value) -> Result<(), KeyError> {
        let (table, key) = path.split_once('.').unwrap_or(("", path));
        file::check(table, key, &value)?;
        if !self.has_table(table) {
            self.open(table);
        }
        if let Some((_, keys)) = self.0.iter_mut().rfind(|(name, _)| name == table) {
            match keys.iter_mut().find(|(known, _)| known == key) {
                Some((_, old)) => *old = value,
                None => keys.push((key.into(), value)),
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, path: &str) -> Option<Value> {
        let (table, key) = path.split_once('.')?;
        let (_, keys) = self.0.iter_mut().rfind(|(name, _)| name == table)?;
        Some(keys.remove(keys.iter().position(|(known, _)| known == key)?).1)
    }

    /// Removes the first key that contradicts the others. Returns it with its value, and the reason.
    pub fn remove_conflict(&mut self) -> Option<(String, &'static str)> {
        let mut whole = toml::Table::new();
        for (name, keys) in &self.0 {
            match name.as_str() {
                "" => whole.extend(keys.iter().filter(|(key, _)| key == "method").cloned()),
                "model" | "data" | "prior" | "buckets" | "samples" => {}
                _ => drop(whole.insert(name.clone(), toml::Table::from_iter(keys.clone()).into())),
            }
        }
        let (prefix, reason) = whole.try_into::<Settings>().ok()?.conflict()?;
        self.0.iter_mut().find_map(|(table, keys)| {
            let is_meant = |key: &str| {
                key == prefix
                    || prefix.ends_with('_') && key.starts_with(prefix)
                    || prefix == format!("[{table}")
            };
            let (key, value) = keys.remove(keys.iter().position(|(key, _)| is_meant(key))?);
            Some((format!("{key} = {value}"), reason))
        })
    }

    /// Empties `[buckets]` if it does not suit the resolution. Returns the reason.
    pub fn reset_unfit_buckets(&mut self) -> Option<BucketError> {
        let resolution: Size = self.get("train.resolution")?.clone().try_into().ok()?;
        let (_, keys) = self.0.iter_mut().find(|(name, _)| name == "buckets")?;
        let buckets = toml::Table::from_iter(keys.clone()).try_into().ok()?;
        let problem = BucketSelector::new(resolution, Some(buckets)).err()?;
        keys.clear();
        if BucketSelector::new(resolution, Some(Buckets::default())).is_err() {
            keys.push(("step".into(), 8.into()));
        }
        Some(problem)
    }

    pub fn has_table(&self, table: &str) -> bool {
        self.0.iter().any(|(name, _)| name == table)
    }

    pub fn get(&self, path: &str) -> Option<&Value> {
        let (table, key) = path.split_once('.')?;
        let (_, keys) = self.0.iter().rfind(|(name, _)| name == table)?;
        keys.iter().find_map(|(known, value)| (known == key).then_some(value))
    }
}

impl fmt::Display for JobTomlBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, keys) in
            ORDER.iter().flat_map(|wanted| self.0.iter().filter(move |(name, _)| name == wanted))
        {
            match name.as_str() {
                "" => {}
                "data" => writeln!(f, "\n[[data]]")?,
                _ => writeln!(f, "\n[{name}]")?,
            }
            let (nested, plain): (Vec<_>, Vec<_>) =
                keys.iter().partition(|(_, value)| value.get(0).is_some_and(Value::is_table));
            plain.iter().try_for_each(|(key, value)| writeln!(f, "{key} = {value}"))?;
            for (key, tables) in nested {
                for table in tables.as_array().into_iter().flatten().filter_map(Value::as_table) {
                    writeln!(f, "\n[[{name}.{key}]]")?;
                    let mut keys = Vec::from_iter(table);
                    keys.sort_by_key(|(key, _)| *key != "match");
                    keys.iter().try_for_each(|(key, value)| writeln!(f, "{key} = {value}"))?;
                }
            }
        }
        Ok(())
    }
}
