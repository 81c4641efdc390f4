//! Expands `[sweep]`, whose keys name settings and whose lists hold the values to try.

use toml::{Table, Value};

const MAX_JOBS: usize = 256;

pub(super) struct Variant {
    /// The swept keys and values, in a form that can be part of a file name.
    pub label: String,
    pub table: Table,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SweepError {
    #[error("name {0} with its table, as in train.seed")]
    NoTable(String),
    #[error("{0} needs a list of the values to try")]
    NoValues(String),
    #[error("{0} cannot be swept")]
    NotSweepable(String),
    #[error("the lists make over {MAX_JOBS} jobs; try fewer values")]
    TooManyJobs,
    #[error("two jobs would be called {0}; list each value once")]
    Duplicate(String),
}

pub(super) fn expand(whole: Table, sweep: &Table) -> Result<Vec<Variant>, SweepError> {
    let mut variants = vec![Variant { label: String::new(), table: whole }];
    for (path, values) in flatten(sweep) {
        let (section, key) = path.split_once('.').ok_or(SweepError::NoTable(path.clone()))?;
        let values = values.as_array().filter(|values| !values.is_empty());
        let values = values.ok_or(SweepError::NoValues(path.clone()))?;
        if variants.len() * values.len() > MAX_JOBS {
            return Err(SweepError::TooManyJobs);
        }
        let with = |variant: &Variant, value: &Value| {
            let mut table = variant.table.clone();
            let settings = table.entry(section).or_insert(Table::new().into()).as_table_mut();
            settings.ok_or(SweepError::NotSweepable(path.clone()))?.insert(key.into(), value.clone());
            let label = format!("{}-{key}-{}", variant.label, to_text(value));
            Ok(Variant { label: label.trim_start_matches('-').to_owned(), table })
        };
        let combinations =
            variants.iter().flat_map(|variant| values.iter().map(move |value| (variant, value)));
        variants =
            combinations.map(|(variant, value)| with(variant, value)).collect::<Result<_, SweepError>>()?;
    }
    let is_repeat =
        |(at, variant): &(usize, &Variant)| variants[..*at].iter().any(|other| other.label == variant.label);
    match variants.iter().enumerate().find(is_repeat) {
        Some((_, repeat)) => Err(SweepError::Duplicate(repeat.label.clone())),
        None => Ok(variants),
    }
}

/// `train.seed` may be written as a dotted key or in quotes.
fn flatten(sweep: &Table) -> Vec<(String, &Value)> {
    let mut entries = Vec::new();
    for (name, value) in sweep {
        match value.as_table() {
            Some(section) => {
                entries.extend(section.iter().map(|(key, value)| (format!("{name}.{key}"), value)))
            }
            None => entries.push((name.clone(), value)),
        }
    }
    entries
}

fn to_text(value: &Value) -> String {
    let text = value.to_string();
    let words =
        text.split(|c: char| !c.is_alphanumeric() && !"-.".contains(c)).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_")
}
