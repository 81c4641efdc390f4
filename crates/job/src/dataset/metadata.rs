//! Captions in one file: Hugging Face's `metadata.jsonl`, and kohya's JSON and JSONL.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::findings::{Findings, Warning};
use super::listing::Entry;
use super::{captions, naming};
use crate::{DataSource, text};

const DEFAULT_NAME: &str = "metadata.jsonl";
const MAX_BYTES: u64 = 1 << 30;
const PATH_COLUMNS: [&str; 2] = ["file_name", "image_path"];
const CAPTION_COLUMNS: [&str; 3] = ["text", "caption", "prompt"];

type Row = Map<String, Value>;

pub(super) struct Caption {
    pub text: String,
    /// The file and the line, for messages.
    pub place: String,
}

#[derive(Debug, thiserror::Error)]
enum RowError {
    #[error("it is no JSON object ({0}); write one on each line")]
    Json(serde_json::Error),
    #[error("it names no image; add \"file_name\"")]
    NoImage,
    #[error("several images could be {0:?}; write its folder and its extension too")]
    AmbiguousImage(String),
    #[error("{0:?} already has another caption; keep one")]
    Conflict(String),
    #[error("set `caption_column` to the one that has the caption, of {}", .0.join(", "))]
    UnknownColumn(Vec<String>),
    #[error("the caption is over 64 KiB; shorten it")]
    TooLong,
}

pub(super) fn is_metadata_file(entry: &Entry, source: &DataSource) -> bool {
    let name = naming::file_name(&entry.relative_path);
    name.eq_ignore_ascii_case(DEFAULT_NAME)
        || source.metadata.as_ref().is_some_and(|named| named.ends_with(name))
}

/// Returns the captions by their images' paths. The files in `found` are read unless `source` names one.
pub(super) fn read<'a>(
    source: &DataSource,
    found: &[&Entry],
    images: &[&'a Entry],
    findings: &mut Findings,
) -> HashMap<&'a str, Caption> {
    let tables = match &source.metadata {
        Some(path) => vec![(path, path.display().to_string(), "")],
        None => found
            .iter()
            .map(|entry| {
                (
                    &entry.path,
                    entry.to_string(),
                    &entry.relative_path[..entry.relative_path.len() - DEFAULT_NAME.len()],
                )
            })
            .collect(),
    };
    let (index, mut captions) =
        (if tables.is_empty() { HashMap::new() } else { index(images) }, HashMap::new());
    for (path, shown, folder) in tables {
        let text = text::read_as(path, MAX_BYTES, source.encoding)
            .map_err(|problem| findings.reject(&shown, problem));
        for (place, row) in rows(&text.unwrap_or_default()) {
            let named =
                row.and_then(|(name, row)| Ok((caption(&row, source.caption_column.as_deref())?, name)));
            let problem = match named.map(|(caption, name)| (look_up(&index, folder, &name), caption, name)) {
                Err(problem) => problem,
                Ok((None, _, name)) => {
                    findings.warn(Warning::RowWithoutImage, name);
                    continue;
                }
                Ok((Some(None), _, name)) => RowError::AmbiguousImage(name),
                Ok((Some(Some(image)), caption, name)) => {
                    if captions::normalize(&caption).is_empty() {
                        findings.warn(Warning::EmptyCaption, format!("{shown}{place} ({name})"));
                    }
                    match captions
                        .insert(image, Caption { text: caption.clone(), place: format!("{shown}{place}") })
                    {
                        Some(other) if other.text != caption => RowError::Conflict(name),
                        _ => continue,
                    }
                }
            };
            findings.reject(format!("{shown}{place}"), problem);
        }
    }
    captions
}

type Index<'a> = HashMap<String, Option<&'a str>>;

/// Maps every way of naming an image to its path. An ambiguous name maps to `None`.
fn index<'a>(images: &[&'a Entry]) -> Index<'a> {
    let mut index = Index::new();
    for path in images.iter().map(|entry| entry.relative_path.as_str()) {
        let name = naming::file_name(path);
        for spelling in [naming::split(path).0, name, naming::split(name).0] {
            index
                .entry(naming::key(spelling))
                .and_modify(|known| *known = known.filter(|known| *known == path))
                .or_insert(Some(path));
        }
    }
    index.extend(
        images.iter().map(|entry| (naming::key(&entry.relative_path), Some(entry.relative_path.as_str()))),
    );
    index
}

/// kohya's tools write absolute paths, perhaps of another machine, so this tries ever shorter suffixes of the
/// path.
fn look_up<'a>(index: &Index<'a>, folder: &str, name: &str) -> Option<Option<&'a str>> {
    let path = naming::key(&format!("{folder}{}", name.replace('\\', "/").trim_start_matches("./")));
    let starts = [0].into_iter().chain(path.match_indices('/').map(|(at, _)| at + 1));
    starts.filter_map(|start| index.get(&path[start..])).next().copied()
}

type Named = Result<(String, Row), RowError>;

/// The rows of a file, each with its location for messages and the name of its image.
fn rows(text: &str) -> Box<dyn Iterator<Item = (String, Named)> + '_> {
    let whole = serde_json::from_str::<Row>(text).ok().filter(|whole| whole.values().all(Value::is_object));
    if let Some(whole) = whole {
        let keyed = |(name, row): (String, Value)| {
            (format!(", at {name:?}"), Ok((name, serde_json::from_value(row).unwrap_or_default())))
        };
        return Box::new(whole.into_iter().map(keyed));
    }
    let row = |line: &str| {
        let row: Row = serde_json::from_str(line).map_err(RowError::Json)?;
        let name =
            PATH_COLUMNS.iter().find_map(|column| row.get(*column)?.as_str()).ok_or(RowError::NoImage)?;
        Ok((name.to_owned(), row))
    };
    let lines = text
        .split_inclusive('\n')
        .flat_map(|line| line.trim_end().split('\r'))
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty());
    Box::new(lines.map(move |(line, number)| (format!(":{number}"), row(line))))
}

fn caption(row: &Row, chosen: Option<&str>) -> Result<String, RowError> {
    let to_text = |column: &str| match row.get(column)? {
        Value::String(text) => Some(text.clone()),
        Value::Array(tags) => Some(Vec::from_iter(tags.iter().filter_map(Value::as_str)).join(", ")),
        Value::Null => Some(String::new()),
        _ => None,
    };
    let mut parts: Vec<_> = chosen
        .as_ref()
        .map_or(&CAPTION_COLUMNS[..], std::slice::from_ref)
        .iter()
        .filter_map(|column| to_text(column))
        .collect();
    parts.dedup();
    let is_ambiguous = parts.len() > 1;
    parts.extend(to_text("tags").filter(|_| chosen.is_none()));
    if parts.is_empty() || is_ambiguous {
        return Err(RowError::UnknownColumn(row.keys().cloned().collect()));
    }
    parts.retain(|part| !part.trim().is_empty());
    let caption = parts.join(", ");
    if caption.len() as u64 > captions::MAX_BYTES { Err(RowError::TooLong) } else { Ok(caption) }
}
