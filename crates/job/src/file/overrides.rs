//! Changes to single keys of a job.toml, as `--set` and the web page make them.

use std::fmt;
use std::str::FromStr;

use toml::{Table, Value};

use super::{KeyError, check};

/// The highest number of a `[[data]]` table that a key can name.
const MAX_DATA_TABLES: usize = 100;

/// `KEY=VALUE`, whose value suits its key. An empty value removes the key.
#[derive(Clone, Debug, PartialEq)]
pub struct Override {
    key: String,
    text: String,
    target: Target,
    value: Option<Value>,
}

#[derive(Clone, Debug, PartialEq)]
enum Target {
    /// `name`, `method` or a whole table.
    Top(String),
    InTable(String, String),
    /// A key of one `[[data]]` table, counted from 0, or of all.
    Data(Option<usize>, String),
    Swept(String, String),
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct OverrideError(String);

impl Target {
    fn of(key: &str) -> Option<Self> {
        Some(match Vec::from_iter(key.split('.').map(str::trim))[..] {
            [key] => Self::Top(key.into()),
            ["data", key] => Self::Data(None, key.into()),
            ["data", number, key] => {
                let number = number.parse().ok().filter(|number| (1..=MAX_DATA_TABLES).contains(number))?;
                Self::Data(Some(number - 1), key.into())
            }
            ["sweep", table, key] => Self::Swept(table.into(), key.into()),
            [table, key] if table != "sweep" => Self::InTable(table.into(), key.into()),
            _ => return None,
        })
    }

    fn check(&self, value: &Value) -> Result<(), KeyError> {
        match (self, value) {
            (Self::Top(key), _) => check("", key, value),
            (Self::InTable(table, key), _) => check(table, key, value),
            (Self::Data(_, key), _) => check("data", key, value),
            (Self::Swept(table, key), Value::Array(values)) => {
                values.iter().try_for_each(|value| check(table, key, value))
            }
            (Self::Swept(..), _) => Err(KeyError::NotAList),
        }
    }
}

/// The values that `text` may mean, the likeliest first. A shell removes the quotes that TOML asks for.
fn readings(text: &str) -> Vec<Value> {
    let parse = |text: &str| text.parse().ok().filter(|value: &Value| !value.is_datetime());
    match parse(text) {
        Some(quoted @ Value::String(_)) => vec![quoted.clone(), vec![quoted].into()],
        Some(list @ (Value::Array(_) | Value::Table(_))) => vec![list],
        plain => {
            let lines = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
            let as_text = (lines.len() == 1).then(|| text.into());
            let as_table = (text == "true").then(|| Table::new().into());
            let as_lines = (!text.starts_with("[\"") && !text.starts_with("['")).then(|| lines.into());
            [plain, as_text, as_table, parse(&format!("[{text}]")), as_lines].into_iter().flatten().collect()
        }
    }
}

impl Override {
    pub fn new(key: &str, text: &str) -> Result<Self, OverrideError> {
        let (key, text) = (key.trim(), text.trim());
        let target = Target::of(key).ok_or_else(|| {
            OverrideError(
                "write a key with its table, as in train.steps, data.2.repeats or sweep.train.seed".into(),
            )
        })?;
        let turns_table_off = text == "false" && target.check(&Table::new().into()).is_ok();
        let value = if text.is_empty() || turns_table_off {
            // Any value shows whether the key exists.
            match target.check(&vec![0].into()) {
                Err(error) if error.is_unknown_key() => return Err(OverrideError(error.to_string())),
                _ => None,
            }
        } else {
            let readings = readings(text);
            match readings.iter().find(|value| target.check(value).is_ok()) {
                Some(value) => Some(value.clone()),
                None => {
                    let mut errors = readings.iter().filter_map(|value| target.check(value).err());
                    let error = errors.find(|error| !matches!(error, KeyError::NotAList));
                    let is_sweep = |swept: Target| readings.iter().any(|value| swept.check(value).is_ok());
                    let hint = match Target::of(&format!("sweep.{key}")).is_some_and(is_sweep) {
                        true => format!("; to try several values, set sweep.{key}"),
                        false => String::new(),
                    };
                    return Err(OverrideError(format!("{}{hint}", error.unwrap_or(KeyError::NotAList))));
                }
            }
        };
        Ok(Self { key: key.into(), text: text.into(), target, value })
    }

    pub(crate) fn is_for_model_or_data(&self) -> bool {
        matches!(&self.target, Target::Data(None, _))
            || matches!(&self.target, Target::InTable(table, _) if table == "model")
    }

    pub(crate) fn is_for_one_data_table(&self) -> bool {
        matches!(&self.target, Target::Data(Some(_), _)) || self.target == Target::Top("data".into())
    }

    /// `whole` must be a job.toml whose tables are tables.
    pub fn apply(&self, whole: &mut Table) {
        let put = |table: &mut Table, key: &str| match &self.value {
            Some(value) => drop(table.insert(key.into(), value.clone())),
            None => drop(table.remove(key)),
        };
        match &self.target {
            Target::Top(key) => put(whole, key),
            Target::Data(number, key) => {
                let tables = whole.entry("data").or_insert(Value::Array(Vec::new())).as_array_mut();
                let Some(tables) = tables else { return };
                if self.value.is_some() {
                    tables.resize(tables.len().max(number.unwrap_or(0) + 1), Table::new().into());
                }
                let chosen =
                    tables.iter_mut().enumerate().filter(|(at, _)| number.is_none_or(|own| own == *at));
                chosen.filter_map(|(_, table)| table.as_table_mut()).for_each(|table| put(table, key));
            }
            Target::InTable(name, key) => {
                stop_sweeping(whole, name, key);
                if self.value.is_none() && !whole.contains_key(name) {
                    return;
                }
                let Some(table) = table_in(whole, name) else { return };
                // The two give a job's length, and exclude each other.
                if name == "train" && ["steps", "epochs"].contains(&key.as_str()) && self.value.is_some() {
                    table.retain(|other, _| !["steps", "epochs"].contains(&other));
                }
                put(table, key);
            }
            Target::Swept(name, key) => {
                stop_sweeping(whole, name, key);
                table_in(whole, "sweep").into_iter().for_each(|sweep| put(sweep, &format!("{name}.{key}")));
            }
        }
    }
}

fn table_in<'a>(whole: &'a mut Table, name: &str) -> Option<&'a mut Table> {
    whole.entry(name).or_insert(Table::new().into()).as_table_mut()
}

fn stop_sweeping(whole: &mut Table, name: &str, key: &str) {
    if let Some(Value::Table(sweep)) = whole.get_mut("sweep") {
        sweep.remove(&format!("{name}.{key}"));
        sweep.get_mut(name).and_then(Value::as_table_mut).map(|table| table.remove(key));
        sweep.retain(|_, value| value.as_table().is_none_or(|table| !table.is_empty()));
    }
}

impl FromStr for Override {
    type Err = OverrideError;

    fn from_str(both: &str) -> Result<Self, Self::Err> {
        let form = || OverrideError("write it as KEY=VALUE, such as train.steps=1200".into());
        let (key, text) = both.split_once('=').ok_or_else(form)?;
        Self::new(key, text)
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(before: &str, set: &str) -> Table {
        let mut whole = before.parse().unwrap();
        set.parse::<Override>().unwrap().apply(&mut whole);
        whole
    }

    #[test]
    fn a_value_is_read_as_its_key_needs_it() {
        let cases = [
            ("train.learning_rate=2e-4", "train.learning_rate = 2e-4"),
            ("name=1.10", "name = '1.10'"),
            ("name=2026-12-31", "name = '2026-12-31'"),
            ("name='a b'", "name = 'a b'"),
            (r"model.base=C:\new\sd.ckpt", r"model.base = 'C:\new\sd.ckpt'"),
            ("samples.prompts=a dog, red --d 1", "samples.prompts = ['a dog, red --d 1']"),
            ("samples.prompts=a\r\n\nb", "samples.prompts = ['a', 'b']"),
            ("samples.prompts=[name] in snow", "samples.prompts = ['[name] in snow']"),
            ("optimizer.betas=0.9,0.99", "optimizer.betas = [0.9, 0.99]"),
            ("sweep.lora.rank=4,8", "sweep = {'lora.rank' = [4, 8]}"),
            ("buckets=true", "buckets = {}"),
            ("validation.prompt=a=b", "validation.prompt = 'a=b'"),
            ("buckets.min=", ""),
        ];
        for (set, expected) in cases {
            assert_eq!(changed("", set), expected.parse().unwrap(), "{set}");
        }
    }

    #[test]
    fn a_key_replaces_what_would_contradict_it() {
        let two = "data = [{images = 'a'}, {images = 'b'}]";
        let cases = [
            ("train.epochs = 3", "train.steps=5", "train.steps = 5"),
            ("sweep.train.seed = [1, 2]", "train.seed=3", "sweep = {}\ntrain.seed = 3"),
            ("buckets.min = 64", "buckets=false", ""),
            ("lora.alpha = 4", "lora.alpha=", "lora = {}"),
            (two, "data.flip=true", "data = [{images = 'a', flip = true}, {images = 'b', flip = true}]"),
            (two, "data.2.repeats=3", "data = [{images = 'a'}, {images = 'b', repeats = 3}]"),
            (two, "data.3.images=c", "data = [{images = 'a'}, {images = 'b'}, {images = 'c'}]"),
        ];
        for (before, set, expected) in cases {
            assert_eq!(changed(before, set), expected.parse().unwrap(), "{set}");
        }
    }

    #[test]
    fn a_mistake_names_its_remedy() {
        let cases = [
            ("train.steps", "KEY=VALUE"),
            ("train.stepz=3", "did you mean `steps`"),
            ("train.stepz=", "did you mean `steps`"),
            ("train.step=3", "did you mean `steps`"),
            ("lora.rank=8,16", "sweep.lora.rank"),
            ("rank=3", "belongs under [lora]"),
            ("lora.rank=0", "1024"),
            ("data.0.flip=true", "data.2.repeats"),
            ("sweep.lora.rank=4,0", "1024"),
            ("samples.prompts=['a', b]", "a list"),
        ];
        for (set, remedy) in cases {
            let error = set.parse::<Override>().unwrap_err().to_string();
            assert!(error.contains(remedy), "{set}: {error}");
        }
    }
}
