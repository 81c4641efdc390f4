//! The tables of job.toml that name pictures.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::settings::{Chance, Count, NonNegative, Size};
use crate::text::CodePage;
use crate::{Crop, Variety};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataSource {
    pub images: PathBuf,
    pub prompt: Option<String>,
    pub repeats: Option<Count<1, 10_000>>,
    #[serde(default = "yes")]
    pub subfolders: bool,
    pub resolution: Option<Size>,
    pub mask: Option<Mask>,
    #[serde(default)]
    pub flip: bool,
    #[serde(default)]
    pub crop: Crop,
    pub caption_extension: Option<String>,
    pub encoding: Option<CodePage>,
    pub metadata: Option<PathBuf>,
    pub caption_column: Option<String>,
    #[serde(default)]
    pub caption_prefix: String,
    #[serde(default)]
    pub caption_suffix: String,
    pub templates: Option<Templates>,
    #[serde(default)]
    pub shuffle_tags: bool,
    pub keep_tags: Option<Count<0, 1000>>,
    #[serde(default)]
    pub tag_dropout: Chance,
    #[serde(default)]
    pub caption_dropout: Chance,
}

fn yes() -> bool {
    true
}

impl DataSource {
    pub fn plain(images: PathBuf, prompt: Option<String>) -> Self {
        Self { images, prompt, subfolders: true, ..Self::default() }
    }

    /// `name` stands in for `[name]`.
    pub fn variety(&self, name: &str) -> Variety {
        let lines = if let Some(Templates::Lines(lines)) = &self.templates { &lines[..] } else { &[] };
        Variety {
            templates: lines.iter().map(|line| line.replace("[name]", name)).collect(),
            shuffle_tags: self.shuffle_tags,
            keep_tags: self.keep_tags.map_or(0, Count::get),
            tag_dropout: self.tag_dropout,
            caption_dropout: self.caption_dropout,
            flip: self.flip,
            crop: self.crop,
        }
    }

    pub(super) fn mask_folder(&self) -> Option<&Path> {
        if let Some(Mask::Folder(folder)) = &self.mask { Some(folder) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(from = "String")]
pub enum Mask {
    Alpha,
    /// It has a picture with the same stem for each.
    Folder(PathBuf),
}

impl From<String> for Mask {
    fn from(text: String) -> Self {
        if text == "alpha" { Self::Alpha } else { Self::Folder(text.into()) }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "use \"subject\", \"style\", the path of a text file, or a list of lines")]
pub enum Templates {
    /// A set of coord's own, or a file. It becomes lines when job.toml is read.
    Named(String),
    Lines(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriorSource {
    pub images: Option<PathBuf>,
    pub prompt: Option<String>,
    /// How many to draw, or the most to take from the folder.
    pub count: Option<Count<1, 1_000_000>>,
    pub weight: Option<NonNegative>,
    pub steps: Option<Count<1, 1000>>,
    pub guidance: Option<NonNegative>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ValidationSource {
    pub images: PathBuf,
    pub prompt: Option<String>,
}
