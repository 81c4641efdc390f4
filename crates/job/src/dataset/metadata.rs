//! Captions in one file: Hugging Face's `metadata.jsonl` and `metadata.csv`, and kohya's JSON and JSONL.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::findings::{Findings, Warning};
use super::listing::Entry;
use super::{captions, naming};
use crate::{DataSource, text};

const DEFAULT_NAMES: [&str; 2] = ["metadata.jsonl", "metadata.csv"];
const MAX_BYTES: u64 = 1 << 30;
const PATH_COLUMNS: [&str; 2] = ["file_name", "image_path"];
const CAPTION_COLUMNS: [&str; 3] = ["text", "caption", "prompt"];

/// Rows above the header, such as the table's name that Apple Numbers writes.
const MAX_TITLE_ROWS: usize = 10;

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
    #[error("it has more cells than the first row; put quotes around a caption that has commas")]
    ExtraCells,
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
    DEFAULT_NAMES.iter().any(|default| name.eq_ignore_ascii_case(default))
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
                (&entry.path, entry.to_string(), entry.relative_path.trim_end_matches(|letter| letter != '/'))
            })
            .collect(),
    };
    let (index, mut captions) =
        (if tables.is_empty() { HashMap::new() } else { index(images) }, HashMap::new());
    for (path, shown, folder) in tables {
        let text = text::read_as(path, MAX_BYTES, source.encoding)
            .map_err(|problem| findings.reject(&shown, problem));
        let text = text.unwrap_or_default();
        let is_table = ["csv", "tsv"]
            .iter()
            .any(|own| path.extension().is_some_and(|found| found.eq_ignore_ascii_case(own)));
        for (place, row) in if is_table { Box::new(table_rows(&text).into_iter()) } else { json_rows(&text) }
        {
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
fn json_rows(text: &str) -> Box<dyn Iterator<Item = (String, Named)> + '_> {
    let whole = serde_json::from_str::<Row>(text).ok().filter(|whole| whole.values().all(Value::is_object));
    if let Some(whole) = whole {
        let keyed = |(name, row): (String, Value)| {
            (format!(", at {name:?}"), Ok((name, serde_json::from_value(row).unwrap_or_default())))
        };
        return Box::new(whole.into_iter().map(keyed));
    }
    let row = |line: &str| with_image_name(serde_json::from_str(line).map_err(RowError::Json)?);
    let lines = text
        .split_inclusive('\n')
        .flat_map(|line| line.trim_end().split('\r'))
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty());
    Box::new(lines.map(move |(line, number)| (format!(":{number}"), row(line))))
}

fn with_image_name(row: Row) -> Named {
    let name = PATH_COLUMNS.iter().find_map(|column| row.get(*column)?.as_str());
    Ok((name.filter(|name| !name.is_empty()).ok_or(RowError::NoImage)?.to_owned(), row))
}

/// The same for CSV as spreadsheets save it: with the separator of the user's locale, perhaps a `sep=` line or
/// a title, and with empty rows and columns.
fn table_rows(text: &str) -> Vec<(String, Named)> {
    let is_known = |name: &str| [&PATH_COLUMNS[..], &CAPTION_COLUMNS, &["tags"]].concat().contains(&name);
    let column = |name: &str| {
        Some(name.to_lowercase().replace(' ', "_")).filter(|name| is_known(name)).unwrap_or(name.into())
    };
    let open = |separator| {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(separator).has_headers(false).flexible(true).trim(csv::Trim::All);
        let records = builder.from_reader(text.as_bytes()).into_records().flatten();
        let mut records = records.filter(|record| record.iter().any(|cell| !cell.is_empty()));
        let mut headers =
            records.by_ref().take(MAX_TITLE_ROWS + 1).map(|record| Vec::from_iter(record.iter().map(column)));
        let columns = headers.find(|names| names.iter().any(|name| PATH_COLUMNS.contains(&name.as_str())))?;
        Some((columns, records))
    };
    let Some((columns, records)) = b",;\t".iter().copied().find_map(open) else {
        return Vec::from_iter((!text.trim().is_empty()).then(|| (":1".into(), Err(RowError::NoImage))));
    };
    let (mut line, mut counted) = (1, 0);
    let row = |record: csv::StringRecord| {
        // The reader's own line number leaves out the line ends that precede a record.
        let start = record.position().map_or(counted, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        line += text[std::mem::replace(&mut counted, start)..start]
            .replace("\r\n", "\n")
            .matches(['\r', '\n'])
            .count();
        let cells = record.iter().chain(std::iter::repeat(""));
        let row = match record.iter().skip(columns.len()).all(str::is_empty) {
            true => with_image_name(columns.iter().cloned().zip(cells.map(Value::from)).collect()),
            false => Err(RowError::ExtraCells),
        };
        (format!(":{line}"), row)
    };
    records.map(row).collect()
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
