//! The tables of job.toml that name images.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::settings::{Count, NonNegative, Probability, Size};
use crate::text::CodePage;
use crate::{Augmentation, Crop};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DataSource {
    /// A folder or a zip.
    pub images: PathBuf,
    /// The caption of images that have none.
    /// Default: the words of a folder name such as `10_sks dog`.
    pub prompt: Option<String>,
    /// How often each image appears in an epoch.
    /// Default: that folder name's number, or 1.
    pub repeats: Option<Count<1, 10_000>>,
    /// Also read the subfolders.
    #[serde(default = "yes")]
    pub subfolders: bool,
    /// The resolution of these images only.
    /// Default: that of `[train]`.
    pub resolution: Option<Size>,
    /// Weight the loss by each image's `"alpha"` channel, or by the brightness of the image of the same name
    /// in this folder.
    pub mask: Option<Mask>,
    /// Mirror an image half of the time.
    #[serde(default)]
    pub flip: bool,
    /// `"center"` or `"random"`.
    #[serde(default, deserialize_with = "crate::settings::any_case")]
    pub crop: Crop,
    /// Read only caption files with this extension.
    /// Default: `.txt` and `.caption`.
    pub caption_extension: Option<String>,
    /// The code page of text files that are not Unicode, such as `"windows-1252"`.
    pub encoding: Option<CodePage>,
    /// A JSON, JSONL or CSV file of captions.
    /// Default: any `metadata.jsonl` or `metadata.csv`.
    pub metadata: Option<PathBuf>,
    /// The field of the metadata that holds the caption.
    /// Default: `text`, `caption` or `prompt`.
    pub caption_column: Option<String>,
    /// Put before every caption, with a space.
    #[serde(default)]
    pub caption_prefix: String,
    /// Put after every caption, with a space.
    #[serde(default)]
    pub caption_suffix: String,
    /// Lines with `[name]` and `[filewords]`: a list, a text file, `"subject"`, `"style"`,
    /// `"subject_filewords"` or `"style_filewords"`.
    pub templates: Option<Templates>,
    /// Shuffle a caption's tags, which are its parts between commas.
    #[serde(default)]
    pub shuffle_tags: bool,
    /// This many tags at the start are neither shuffled nor dropped.
    /// Default: 0.
    pub keep_tags: Option<Count<0, 1000>>,
    /// In a caption that has this text, such as `"|||"`, the tags before it are kept, and so are those after a second one.
    #[serde(default)]
    pub keep_tags_separator: String,
    /// Tags that are joined by this text, such as `";;;"`, are shuffled and dropped as one. It becomes a comma.
    #[serde(default)]
    pub secondary_separator: String,
    /// Pick one of a caption's lines each time, and one choice in each `{red|green}`. `{{` and `}}` are plain braces.
    #[serde(default)]
    pub wildcards: bool,
    /// The probability of dropping each tag.
    #[serde(default)]
    pub tag_dropout: Probability,
    /// Shuffle, drop and pick from each caption this many times in advance, and train on those versions only. Their
    /// embeddings are cached.
    /// Default: 8 for flow matching; anew each time for Stable Diffusion.
    pub caption_variants: Option<Count<1, 1000>>,
    /// The probability of dropping the whole caption.
    #[serde(default)]
    pub caption_dropout: Probability,
}

fn yes() -> bool {
    true
}

impl DataSource {
    pub fn plain(images: PathBuf, prompt: Option<String>) -> Self {
        Self { images, prompt, subfolders: true, ..Self::default() }
    }

    /// This table's augmentation, with `name` in place of `[name]` in the templates.
    pub fn augmentation(&self, name: &str) -> Augmentation {
        let lines = if let Some(Templates::Lines(lines)) = &self.templates { &lines[..] } else { &[] };
        Augmentation {
            templates: lines.iter().map(|line| line.replace("[name]", name)).collect(),
            shuffle_tags: self.shuffle_tags,
            keep_tags: self.keep_tags.map_or(0, Count::get),
            keep_tags_separator: self.keep_tags_separator.trim().into(),
            secondary_separator: self.secondary_separator.trim().into(),
            wildcards: self.wildcards,
            tag_dropout: self.tag_dropout,
            caption_dropout: self.caption_dropout,
            variants: self.caption_variants,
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
    /// A folder with one mask for each image, named like that image.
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
    /// The name of a built-in set, or a file's path. Reading job.toml replaces it with its lines.
    Named(String),
    Lines(Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriorSource {
    /// A folder of class images. Without it, the base model generates them.
    pub images: Option<PathBuf>,
    /// The prompt for generated class images, or the caption of those in `images` that have none.
    pub prompt: Option<String>,
    /// How many class images to generate, or to take from the folder.
    /// Default: 200 generated, or the whole folder.
    pub count: Option<Count<1, 1_000_000>>,
    /// The weight of their loss.
    /// Default: 1.
    pub weight: Option<NonNegative>,
    /// Sampling steps for generating them, with DPM++ 2M, or Euler for flow matching.
    /// Default: 25, or [the family's](flow-models.md#defaults).
    pub steps: Option<Count<1, 1000>>,
    /// The guidance scale for generating them.
    /// Default: 7.5, or the family's.
    pub guidance: Option<NonNegative>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ValidationSource {
    /// A folder of images that are not trained on.
    pub images: PathBuf,
    /// The caption of images that have none.
    /// Default: the first in `[[data]]`.
    pub prompt: Option<String>,
}
