//! Collects a dataset's errors and warnings. Every error is listed, and warnings of one kind share a line.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use super::listing::Entry;

const MAX_EXAMPLES: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Warning {
    NotAnImage,
    OtherToolsMask,
    ZeroRepeats,
    OutsideConcepts,
    Copy,
    NoEndMarker,
    BadProfile,
    NoChosenExtension,
    EmptyCaption,
    SeveralLines,
    OrphanCaption,
    OverriddenCaption,
    RowWithoutImage,
    NothingMasked,
}

impl Warning {
    fn message(self) -> &'static str {
        match self {
            Self::NotAnImage => "not an image, so left out",
            Self::OtherToolsMask => "named like OneTrainer's masks, so left out",
            Self::ZeroRepeats => "in a folder of 0 repeats, so left out",
            Self::OutsideConcepts => "outside the folders named like `10_sks dog`, so trained once an epoch",
            Self::Copy => "the same photo as the file of that name in another format, so left out",
            Self::NoEndMarker => "the JPEG lacks its end marker, but has every pixel, so it is used",
            Self::BadProfile => "the colour profile is unusable, so it is ignored",
            Self::NoChosenExtension => {
                "no caption has the `caption_extension`, so images take the prompt or their folder's words, and not a file such as"
            }
            Self::EmptyCaption => "the caption is empty, so the image takes the prompt",
            Self::SeveralLines => {
                "the caption has several lines, and without `wildcards` only the first is used"
            }
            Self::OrphanCaption => "a caption that belongs to no image",
            Self::OverriddenCaption => "a caption file that is not used, since the metadata has a caption",
            Self::RowWithoutImage => "in the metadata, but not among the images",
            Self::NothingMasked => "mask = \"alpha\" does nothing, since no image is transparent",
        }
    }
}

#[derive(Debug)]
pub struct Problem {
    /// The image that it concerns, if there is one.
    pub file: Option<PathBuf>,
    pub text: String,
}

#[derive(Default)]
pub(super) struct Findings {
    pub problems: Vec<Problem>,
    warnings: BTreeMap<Warning, (usize, Vec<String>)>,
}

impl Findings {
    pub fn reject(&mut self, file: impl Display, problem: impl Display) {
        self.problems.push(Problem { file: None, text: format!("{file}: {problem}") });
    }

    pub fn reject_file(&mut self, entry: &Entry, problem: impl Display) {
        self.problems.push(Problem { file: Some(entry.path.clone()), text: format!("{entry}: {problem}") });
    }

    pub fn warn(&mut self, warning: Warning, file: impl Display) {
        let (count, examples) = self.warnings.entry(warning).or_default();
        *count += 1;
        examples.extend((*count <= MAX_EXAMPLES).then(|| file.to_string()));
    }

    pub fn warnings(self) -> Vec<String> {
        let line = |(warning, (count, examples)): (Warning, (usize, Vec<String>))| {
            let more = if count > MAX_EXAMPLES {
                format!(" and {} more", count - MAX_EXAMPLES)
            } else {
                String::new()
            };
            format!("{}: {}{more}", warning.message(), examples.join(", "))
        };
        self.warnings.into_iter().map(line).collect()
    }
}
