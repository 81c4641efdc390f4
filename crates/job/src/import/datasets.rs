//! Imports kohya's folders and dataset TOML as `[[data]]`, `[prior]` and `[buckets]`.

use std::path::{Path, PathBuf};

use toml::Value;

use super::Importer;
use super::options::{KohyaOptions, parse_value};
use crate::file::resolve_local;
use crate::settings::Method;

/// The top-level options that every subset inherits unless it sets them itself.
const INHERITED: [&str; 26] = [
    "batch_size",
    "keep_tokens_separator",
    "secondary_separator",
    "enable_wildcard",
    "resolution",
    "enable_bucket",
    "min_bucket_reso",
    "max_bucket_reso",
    "bucket_reso_steps",
    "bucket_no_upscale",
    "caption_extension",
    "shuffle_caption",
    "keep_tokens",
    "caption_prefix",
    "caption_suffix",
    "caption_dropout_rate",
    "caption_tag_dropout_rate",
    "flip_aug",
    "random_crop",
    "alpha_mask",
    "conditioning_data_dir",
    "masked_loss",
    "in_json",
    "use_object_template",
    "use_style_template",
    "template",
];
const BUCKETS: [&str; 5] =
    ["enable_bucket", "min_bucket_reso", "max_bucket_reso", "bucket_reso_steps", "bucket_no_upscale"];

/// What the training settings need to know of the data.
#[derive(Default)]
pub(super) struct DatasetInfo {
    pub batch: Option<String>,
    pub has_class_images: bool,
}

/// A folder within one of those that `train_data_dir` holds.
fn nested_folder(written: &str) -> Option<PathBuf> {
    let folders = |parent: PathBuf| {
        let entries = parent.read_dir().into_iter().flatten().flatten();
        let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        visible.map(|entry| entry.path()).filter(|path| path.is_dir())
    };
    folders(resolve_local(Path::new(""), Path::new(written))).flat_map(folders).min()
}

impl Importer<'_> {
    pub(super) fn datasets(&mut self, method: Option<Method>) -> DatasetInfo {
        if self.options.subsets.is_empty() {
            self.ignore(&["batch_size"]);
        }
        let (inherited, subsets) = (self.options.split_off(&INHERITED), self.subsets());
        let is_overridden = |name: &&&str| {
            inherited.peek(name).is_some_and(|own| {
                subsets.iter().all(|subset| subset.peek(name).is_some_and(|other| other != own))
            })
        };
        INHERITED.iter().filter(is_overridden).for_each(|name| self.ignored(name));
        let (mut data, mut first_buckets) = (DatasetInfo::default(), None);
        for subset in subsets {
            let mut own = inherited.clone();
            (own.is_gui, own.is_subset) = (self.options.is_gui, subset.is_subset);
            own.overlay(&subset);
            let rest = std::mem::replace(&mut self.options, own);
            if self.options.take_flag("is_reg") {
                self.class_images(&mut data);
            } else {
                let batch = self.options.take("batch_size");
                match &data.batch {
                    None => data.batch = batch,
                    Some(first) if batch.as_ref().is_some_and(|own| own != first) => {
                        self.report_dropped("batch_size", "a job has one, that of the first dataset")
                    }
                    Some(_) => {}
                }
                let buckets = self.options.split_off(&BUCKETS);
                let bucket_options = Vec::from_iter(buckets.clone().into_rest());
                match &first_buckets {
                    None => self.buckets(buckets),
                    Some(first) if *first != bucket_options => self
                        .report_dropped("a later dataset's buckets", "a job has one set, that of the first"),
                    Some(_) => {}
                }
                first_buckets.get_or_insert(bucket_options);
                self.images(method);
            }
            // LoRA Easy Training Scripts names each subset.
            self.ignore(&["name"]);
            let unread = std::mem::replace(&mut self.options, rest);
            self.report_rest(unread);
        }
        data
    }

    /// The dataset's subsets, of which at least one holds training images.
    fn subsets(&mut self) -> Vec<KohyaOptions> {
        let mut subsets = std::mem::take(&mut self.options.subsets);
        subsets.iter_mut().for_each(|subset| subset.is_subset = true);
        let subset = |pairs: &[(&str, Option<String>)]| {
            let mut subset = KohyaOptions::default();
            pairs.iter().for_each(|(name, value)| subset.set(name, Vec::from_iter(value.clone())));
            subset
        };
        if !subsets.iter().any(|subset| !subset.clone().take_flag("is_reg")) {
            // Repeats are otherwise in the folders' names, and 1 is only this option's default.
            let repeats = self.options.take("dataset_repeats").filter(|repeats| repeats != "1");
            let (folder, classes) =
                (self.take_first(&["train_data_dir", "image_folder"]), self.options.take("reg_data_dir"));
            subsets.insert(0, subset(&[("image_dir", folder), ("num_repeats", repeats)]));
            subsets.extend(
                classes
                    .map(|classes| subset(&[("image_dir", Some(classes)), ("is_reg", Some("true".into()))])),
            );
        }
        self.ignore(&["train_data_dir", "image_folder", "reg_data_dir", "dataset_repeats"]);
        subsets
    }

    fn images(&mut self, method: Option<Method>) {
        self.builder.open("data");
        self.put("data.images", "images", "");
        let nested = self.options.peek("image_dir").and_then(|folder| nested_folder(&folder));
        if let Some(nested) = nested.filter(|_| !self.options.is_subset) {
            self.note(format!(
                "kohya skips {}, and coord reads it; move it away unless you want it",
                nested.display()
            ));
        }
        match self.take_path("image_dir") {
            Some(folder) => self.put("data.images", folder, "image_dir"),
            None => self.note("no images were named; set `images` to their folder"),
        }
        if self.options.is_subset {
            // A dataset TOML reads neither the folders within nor the number in a folder's name.
            self.put("data.subfolders", false, "");
            self.put("data.repeats", 1, "");
        }
        if let Some(written) = self.options.take("resolution") {
            let mut sides: Vec<_> = written
                .trim_matches(['(', ')', '[', ']'])
                .split([',', 'x'])
                .map(|side| self.side(side.trim()))
                .collect();
            sides.dedup();
            let size = if let [side] = &sides[..] { side.clone() } else { Value::from(sides) };
            match self.builder.get("train.resolution") {
                None => self.put("train.resolution", size, "resolution"),
                Some(default) if *default != size => self.put("data.resolution", size, "resolution"),
                Some(_) => {}
            }
        }
        for (option, key) in [
            ("class_tokens", "data.prompt"),
            ("caption_prefix", "data.caption_prefix"),
            ("caption_suffix", "data.caption_suffix"),
            ("keep_tokens_separator", "data.keep_tags_separator"),
            ("secondary_separator", "data.secondary_separator"),
        ] {
            if let Some(text) = self.options.take(option) {
                self.put(key, text, option);
            }
        }
        self.copy_options(&[
            ("num_repeats", "data.repeats"),
            ("caption_extension", "data.caption_extension"),
            ("shuffle_caption", "data.shuffle_tags"),
            ("keep_tokens", "data.keep_tags"),
            ("caption_tag_dropout_rate", "data.tag_dropout"),
            ("caption_dropout_rate", "data.caption_dropout"),
            ("flip_aug", "data.flip"),
            ("enable_wildcard", "data.wildcards"),
        ]);
        if self.options.take_flag("random_crop") {
            self.put("data.crop", "random", "");
        }
        if let Some(metadata) = self.take_path("in_json") {
            self.put("data.metadata", metadata, "in_json");
        }
        match self.take_path("conditioning_data_dir") {
            Some(masks) => self.put("data.mask", masks, "conditioning_data_dir"),
            None if self.take_first(&["masked_loss", "alpha_mask"]).is_some() => {
                self.put("data.mask", "alpha", "")
            }
            None => {}
        }
        self.ignore(&["masked_loss", "alpha_mask"]);
        let is_embedding = method == Some(Method::Embedding);
        for (kind, set) in [("object", "subject"), ("style", "style")] {
            let is_chosen =
                is_embedding && self.options.peek("template").is_some_and(|own| own.starts_with(kind));
            if self.take_set_if(is_embedding && !is_chosen, &format!("use_{kind}_template")).is_some()
                || is_chosen
            {
                self.put("data.templates", set, "");
                self.options.take("template");
            }
        }
        self.ignore(&["template"]);
    }

    fn size_multiple(&self) -> i64 {
        if self.flow.is_some() { 16 } else { 8 }
    }

    /// A side of the resolution, rounded down as the VAE would.
    fn side(&mut self, written: &str) -> Value {
        let (side, multiple) = (parse_value(written), self.size_multiple());
        let Some(side) = side.as_integer().filter(|side| side % multiple != 0) else { return side };
        self.note(format!(
            "resolution: {side} is rounded down to a multiple of {multiple}, which the model needs"
        ));
        (side - side % multiple).into()
    }

    fn class_images(&mut self, data: &mut DatasetInfo) {
        let (folder, words) = (self.take_path("image_dir"), self.options.take("class_tokens"));
        for name in [
            "shuffle_caption",
            "caption_dropout_rate",
            "caption_tag_dropout_rate",
            "caption_prefix",
            "caption_suffix",
            "enable_wildcard",
            "flip_aug",
            "random_crop",
        ] {
            if self.options.take_flag(name) {
                self.report_dropped(
                    &format!("{name} for class images"),
                    "they and their captions are trained as they are",
                );
            }
        }
        if self.options.take_set("num_repeats").is_some_and(|repeats| repeats != "1") {
            self.note(
                "num_repeats: the class images take turns, one beside each image, whatever their repeats",
            );
        }
        for name in INHERITED {
            // They share the first dataset's sizes and caption files.
            if self.options.take_set(name).is_some() {
                self.ignored(&format!("{name} for class images"));
            }
        }
        match folder {
            Some(folder) if data.has_class_images => self.report_dropped(
                &folder,
                "a job has one folder of class images; put them all under the first",
            ),
            Some(folder) => {
                self.put("prior.images", folder, "reg_data_dir");
                data.has_class_images = self.builder.get("prior.images").is_some();
                if let Some(words) = words.filter(|_| data.has_class_images) {
                    self.put("prior.prompt", words, "class_tokens");
                }
            }
            None => self.report_dropped("is_reg", "that subset names no folder"),
        }
    }

    fn buckets(&mut self, mut options: KohyaOptions) {
        if !options.take_flag("enable_bucket") {
            self.options.overlay(&options);
            return self.ignore(&BUCKETS);
        }
        self.builder.open("buckets");
        let mut defaults = KohyaOptions::default();
        [("min_bucket_reso", "256"), ("max_bucket_reso", if self.options.is_gui { "2048" } else { "1024" })]
            .into_iter()
            .for_each(|(name, value)| defaults.set(name, vec![value.into()]));
        defaults.overlay(&options);
        if defaults.take_flag("bucket_no_upscale") {
            self.put("buckets.upscale", false, "");
        }
        let step = defaults.take_set("bucket_reso_steps").map(|step| parse_value(&step));
        let multiple = self.size_multiple();
        if let Some(step) = step.as_ref().and_then(Value::as_integer).filter(|step| step % multiple != 0) {
            self.note(format!(
                "bucket_reso_steps = {step} is rounded up to a multiple of {multiple}, which the model needs"
            ));
            self.put("buckets.step", step + multiple - step % multiple, "bucket_reso_steps");
        } else if let Some(step) = step {
            self.put("buckets.step", step, "bucket_reso_steps");
        }
        self.options.overlay(&defaults);
        self.copy_options(&[("min_bucket_reso", "buckets.min"), ("max_bucket_reso", "buckets.max")]);
    }
}
