//! Finds each image's caption.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use super::findings::{Findings, Warning};
use super::listing::{Entry, Listing};
use super::{metadata, naming};
use crate::{DataSource, ReadError, text};

const DEFAULT_EXTENSIONS: [&str; 2] = ["txt", "caption"];
pub(super) const MAX_BYTES: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CaptionOrigin {
    /// A caption file, or a row of the metadata.
    Own,
    /// The table's `prompt`, the folder's name or, with templates, the image's file name.
    Fallback,
    /// The image has no caption that can be read, which only a survey allows.
    Missing,
}

/// Each variant names the caption file as the user knows it.
#[derive(Debug, thiserror::Error)]
pub(super) enum CaptionError {
    #[error("{0}: {1}")]
    Read(String, ReadError),
    #[error("{0}: it is rich text; save it as plain text")]
    RichText(String),
    #[error("{0}: {1} has another caption for the same image; remove one, or set `caption_extension`")]
    Conflict(String, String),
    #[error(
        "{0}: its caption would come from a name that is not UTF-8; name that code page in [[data]], such as \
         encoding = \"gbk\" or \"shift_jis\""
    )]
    GarbledName(String),
}

fn extension(entry: &Entry) -> String {
    naming::split(&entry.relative_path).1.to_lowercase()
}

fn chosen_extension(source: &DataSource) -> Option<String> {
    source.caption_extension.as_ref().map(|chosen| chosen.trim().trim_start_matches('.').to_lowercase())
}

/// Whether a file is a caption or metadata.
pub(super) fn is_text(entry: &Entry, source: &DataSource) -> bool {
    let own = extension(entry);
    DEFAULT_EXTENSIONS.contains(&own.as_str())
        || chosen_extension(source) == Some(own)
        || metadata::is_metadata_file(entry, source)
}

pub(super) struct Captions<'a> {
    source: &'a DataSource,
    /// The caption files, by the [`naming::key`] of their path without its extension.
    files: HashMap<String, Vec<&'a Entry>>,
    used: HashSet<String>,
    /// Whether there are caption files, and none has the chosen extension. People do that to train on the folder's words.
    pub has_unread_files: bool,
    rows: HashMap<&'a str, metadata::Caption>,
}

impl<'a> Captions<'a> {
    pub fn new(
        source: &'a DataSource,
        texts: &[&'a Entry],
        images: &[&'a Entry],
        findings: &mut Findings,
    ) -> Self {
        let (tables, texts): (Vec<_>, Vec<_>) =
            texts.iter().partition(|entry| metadata::is_metadata_file(entry, source));
        let (chosen, mut files) = (chosen_extension(source), HashMap::<_, Vec<_>>::new());
        let is_chosen = |entry: &&Entry| chosen.as_ref().is_none_or(|chosen| *chosen == extension(entry));
        let unread = texts.first().filter(|_| !texts.iter().any(is_chosen)).copied();
        unread.inspect(|first| findings.warn(Warning::NoChosenExtension, first));
        for entry in texts.into_iter().filter(is_chosen) {
            files.entry(naming::key(naming::split(&entry.relative_path).0)).or_default().push(entry);
        }
        Self {
            source,
            files,
            used: HashSet::new(),
            has_unread_files: unread.is_some(),
            rows: metadata::read(source, &tables, images, findings),
        }
    }

    /// The key of an image's caption files.
    fn stem_of(&self, image: &Entry) -> Option<String> {
        // Some downloaders append the extension to the whole name, as in a.png.txt.
        let stems = [image.relative_path.as_str(), naming::split(&image.relative_path).0];
        stems.into_iter().map(naming::key).find(|stem| self.files.contains_key(stem))
    }

    pub fn files_of(&self, image: &Entry) -> Option<Vec<PathBuf>> {
        let files = self.stem_of(image).into_iter().flat_map(|stem| &self.files[&stem]);
        self.row_of(image).is_none().then(|| files.map(|file| file.path.clone()).collect())
    }

    /// `edited` takes the place of the image's own caption.
    pub fn of(
        &mut self,
        image: &Entry,
        edited: Option<&str>,
        listing: &Listing,
        findings: &mut Findings,
    ) -> Result<Option<(String, CaptionOrigin)>, CaptionError> {
        let source = self.source;
        let stem = self.stem_of(image);
        let files = stem.as_ref().map_or(&[][..], |stem| &self.files[stem]);
        self.used.extend(stem);
        let row = self.rows.get(image.relative_path.as_str()).filter(|_| edited.is_none());
        if row.is_some() {
            files.iter().for_each(|file| findings.warn(Warning::OverriddenCaption, file));
        }
        let own = match edited.or(row.map(|row| row.text.as_str())) {
            Some(text) => {
                Some(if source.wildcards { normalized_lines(text).join("\n") } else { normalize(text) })
                    .filter(|caption| !caption.is_empty())
            }
            None => from_files(files, source, findings)?,
        };
        let named = listing.concept(image).map(|concept| concept.words).filter(|words| !words.is_empty());
        let named =
            if source.templates.is_some() { Some(naming::words(&image.relative_path)) } else { named };
        if own.is_none()
            && source.prompt.is_none()
            && named.is_some_and(|words| listing.is_garbled(image, words))
        {
            return Err(CaptionError::GarbledName(image.to_string()));
        }
        let choices = [
            (own.as_deref(), CaptionOrigin::Own),
            (source.prompt.as_deref(), CaptionOrigin::Fallback),
            (named, CaptionOrigin::Fallback),
        ];
        let with_affixes = |caption: &str| {
            let lines = if source.wildcards { caption.split('\n').collect() } else { vec![caption] };
            let affixed =
                |line| normalize(&[&source.caption_prefix[..], line, &source.caption_suffix].join(" "));
            Vec::from_iter(lines.into_iter().map(affixed)).join("\n")
        };
        Ok(choices.into_iter().find_map(|(caption, origin)| Some((with_affixes(caption?), origin))))
    }

    /// The line of the metadata that names this image.
    pub fn row_of(&self, image: &Entry) -> Option<&str> {
        self.rows.get(image.relative_path.as_str()).map(|row| row.place.as_str())
    }

    pub fn unused(self) -> Vec<&'a Entry> {
        let mut unused: Vec<_> = self
            .files
            .into_iter()
            .filter(|(stem, _)| !self.used.contains(stem))
            .flat_map(|(_, files)| files)
            .collect();
        unused.sort_by_key(|entry| &entry.relative_path);
        unused
    }
}

/// Reads one image's caption files. The caption is the first line that is not blank, as in kohya's trainer. With
/// `wildcards` it is all such lines.
fn from_files(
    files: &[&Entry],
    source: &DataSource,
    findings: &mut Findings,
) -> Result<Option<String>, CaptionError> {
    let mut found: Option<(String, &Entry)> = None;
    for &file in files {
        let text = text::read_as(&file.path, MAX_BYTES, source.encoding)
            .map_err(|cause| CaptionError::Read(file.to_string(), cause))?;
        if text.starts_with("{\\rtf") {
            return Err(CaptionError::RichText(file.to_string()));
        }
        let mut lines = normalized_lines(&text);
        if lines.is_empty() {
            continue;
        } else if lines.len() > 1 && !source.wildcards {
            findings.warn(Warning::SeveralLines, file);
            lines.truncate(1);
        }
        let caption = lines.join("\n");
        if let Some((_, other)) = found.filter(|(other, _)| *other != caption) {
            return Err(CaptionError::Conflict(file.to_string(), other.to_string()));
        }
        found = Some((caption, file));
    }
    files.iter().filter(|_| found.is_none()).for_each(|file| findings.warn(Warning::EmptyCaption, file));
    Ok(found.map(|(caption, _)| caption))
}

fn normalized_lines(text: &str) -> Vec<String> {
    text::lines(text).map(normalize).filter(|line| !line.is_empty()).collect()
}

/// Collapses whitespace, and removes the invisible characters that joining files or pasting leaves.
pub(crate) fn normalize(caption: &str) -> String {
    let visible = caption.replace(['\u{feff}', '\u{200b}', '\u{1a}'], "");
    visible.split_whitespace().collect::<Vec<_>>().join(" ")
}
