//! Builds a job.toml key by key, and accepts only values that its reader accepts.

use std::fmt;

use toml::Value;

use crate::file::{self, KeyError};

const ORDER: [&str; 11] =
    ["", "model", "data", "prior", "buckets", "lora", "embedding", "train", "loss", "samples", "output"];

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
        if !self.0.iter().any(|(name, _)| name == table) {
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
            keys.iter().try_for_each(|(key, value)| writeln!(f, "{key} = {value}"))?;
        }
        Ok(())
    }
}
