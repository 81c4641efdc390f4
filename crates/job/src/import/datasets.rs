//! Imports kohya's folders and dataset TOML as `[[data]]`, `[prior]` and `[buckets]`.

use toml::Value;

use super::options::{KohyaOptions, parse_value};
use super::{Importer, leftovers};
use crate::settings::Method;

/// The top-level options that every subset inherits unless it sets them itself.
const INHERITED: [&str; 22] = [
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

impl Importer<'_> {
    pub(super) fn datasets(&mut self, method: Option<Method>) -> DatasetInfo {
        let (inherited, subsets) = (self.options.split_off(&INHERITED), self.subsets());
        let (mut data, mut first_buckets) = (DatasetInfo::default(), None);
        for subset in subsets {
            let mut own = inherited.clone();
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
            leftovers::add_to_report(
                std::mem::replace(&mut self.options, rest).into_rest(),
                &mut self.report,
            );
        }
        data
    }

    /// The dataset's subsets, of which at least one holds training images.
    fn subsets(&mut self) -> Vec<KohyaOptions> {
        let mut subsets = std::mem::take(&mut self.options.subsets);
        subsets.iter_mut().for_each(|subset| subset.set("is_flat", vec!["true".into()]));
        let [folder, gui_folder, classes, repeats] =
            ["train_data_dir", "image_folder", "reg_data_dir", "dataset_repeats"]
                .map(|name| self.options.take(name));
        let subset = |pairs: &[(&str, Option<String>)]| {
            let mut subset = KohyaOptions::default();
            pairs.iter().for_each(|(name, value)| subset.set(name, Vec::from_iter(value.clone())));
            subset
        };
        if !subsets.iter().any(|subset| !subset.clone().take_flag("is_reg")) {
            // Repeats are otherwise in the folders' names, and 1 is only this option's default.
            let repeats = repeats.filter(|repeats| repeats != "1");
            subsets.insert(0, subset(&[("image_dir", folder.or(gui_folder)), ("num_repeats", repeats)]));
            subsets.extend(
                classes
                    .map(|classes| subset(&[("image_dir", Some(classes)), ("is_reg", Some("true".into()))])),
            );
        }
        subsets
    }

    fn images(&mut self, method: Option<Method>) {
        self.builder.open("data");
        self.put("data.images", "images", "");
        match self.take_path("image_dir") {
            Some(folder) => self.put("data.images", folder, "image_dir"),
            None => self.note("no images were named; set `images` to their folder"),
        }
        if self.options.take_flag("is_flat") {
            // A dataset TOML reads neither the folders within nor the number in a folder's name.
            self.put("data.subfolders", false, "");
            self.put("data.repeats", 1, "");
        }
        if let Some(written) = self.options.take("resolution") {
            let mut sides: Vec<_> = written.split([',', 'x']).map(|side| parse_value(side.trim())).collect();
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
        ]);
        if self.options.take_flag("random_crop") {
            self.put("data.crop", "random", "");
        }
        if let Some(metadata) = self.take_path("in_json") {
            self.put("data.metadata", metadata, "in_json");
        }
        let (is_masked, by_alpha) =
            (self.options.take_flag("masked_loss"), self.options.take_flag("alpha_mask"));
        match self.take_path("conditioning_data_dir") {
            Some(masks) => self.put("data.mask", masks, "conditioning_data_dir"),
            None if is_masked || by_alpha => self.put("data.mask", "alpha", ""),
            None => {}
        }
        let chosen = self.options.take("template").unwrap_or_default();
        for (kind, set) in [("object", "subject"), ("style", "style")] {
            if (self.options.take_flag(&format!("use_{kind}_template")) || chosen.starts_with(kind))
                && method == Some(Method::Embedding)
            {
                self.put("data.templates", set, "");
            }
        }
    }

    fn class_images(&mut self, data: &mut DatasetInfo) {
        let (folder, words) = (self.take_path("image_dir"), self.options.take("class_tokens"));
        self.options.split_off(&INHERITED);
        self.options.split_off(&["is_flat", "num_repeats", "batch_size"]);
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
            return;
        }
        self.builder.open("buckets");
        let mut defaults = KohyaOptions::default();
        [("min_bucket_reso", "256"), ("max_bucket_reso", "1024")]
            .into_iter()
            .for_each(|(name, value)| defaults.set(name, vec![value.into()]));
        defaults.overlay(&options);
        if defaults.take_flag("bucket_no_upscale") {
            self.put("buckets.upscale", false, "");
        }
        let step = defaults.take_set("bucket_reso_steps").map(|step| parse_value(&step));
        let multiple = if self.flow.is_some() { 16 } else { 8 };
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
