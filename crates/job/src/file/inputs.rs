//! The tables of a job.toml that name its model and its images, in the form that is stored with the job.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::data::Templates;
use super::{DataSource, paths, templates};

const TABLES: [&str; 5] = ["model", "data", "prior", "validation", "buckets"];

/// `data` are the tables of `written` as they were read. `rewrite` gives the path to record in place of a written one.
pub(super) fn recorded(
    written: &Table,
    data: &[DataSource],
    rewrite: impl Fn(&Path) -> Option<PathBuf>,
) -> Table {
    let mut inputs = written.clone();
    inputs.retain(|key, _| TABLES.contains(&key));
    // A file of templates is not uploaded, so its lines take its place.
    for (table, source) in
        inputs.get_mut("data").and_then(Value::as_array_mut).into_iter().flatten().zip(data)
    {
        if let Some((named, Templates::Lines(lines))) =
            table.get_mut("templates").zip(source.templates.as_ref())
            && named.as_str().and_then(templates::built_in).is_none()
        {
            *named = lines.clone().into();
        }
    }
    inputs.iter_mut().for_each(|(key, value)| rewrite_paths(key, value, &rewrite));
    inputs
}

fn rewrite_paths(key: &str, value: &mut Value, rewrite: &impl Fn(&Path) -> Option<PathBuf>) {
    match value {
        Value::String(path) if paths::KEYS.contains(&key) && key != "templates" => {
            if let Some(Ok(whole)) =
                rewrite(Path::new(path)).map(|whole| whole.into_os_string().into_string())
            {
                *path = whole;
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite_paths(key, item, rewrite)),
        Value::Table(table) => table.iter_mut().for_each(|(key, value)| rewrite_paths(key, value, rewrite)),
        _ => {}
    }
}
