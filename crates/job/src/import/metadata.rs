//! Recovers a recipe from the metadata of a trained file: coord's own, or the `ss_` keys of kohya's trainer.

use std::path::Path;

use coord_model::stored::Index;
use serde_json::{Map, Value, json};

use super::options::KohyaOptions;
use super::{ImportError, Importer};
use crate::RECIPE_METADATA;

/// The keys that record how the run went, and are no settings.
const RECORDS: &str = "session_id training_started_at training_finished_at num_train_images num_validation_images num_reg_images \
    num_batches_per_epoch num_epochs steps epoch sd_scripts_commit_hash sd_model_hash new_sd_model_hash sd_model_revision vae_hash \
    new_vae_hash tag_frequency bucket_info img_count is_dreambooth";
const RENAMED: [(&str, &str); 4] = [
    ("sd_model_name", "pretrained_model_name_or_path"),
    ("vae_name", "vae"),
    ("batch_size_per_device", "batch_size"),
    ("n_repeats", "num_repeats"),
];

/// Returns coord's own recipe if the file has one, and otherwise reads kohya's keys into `options`.
pub(super) fn read(path: &Path, options: &mut KohyaOptions) -> Result<Option<Value>, ImportError> {
    let index = Index::read(path)?;
    if let Some(recipe) = index.metadata.get(RECIPE_METADATA) {
        return serde_json::from_str(recipe).map(Some).map_err(ImportError::Json);
    }
    let settings = index
        .metadata
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix("ss_")?.to_owned(), json!(value))));
    let mut table = Map::from_iter(settings);
    if !table.contains_key("learning_rate") {
        return Err(ImportError::NoMetadata);
    }
    let mut take =
        |key| table.remove(key).and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default();
    let [version, optimizer, network_args, datasets, folders, class_folders, total_batch] = [
        "base_model_version",
        "optimizer",
        "network_args",
        "datasets",
        "dataset_dirs",
        "reg_dataset_dirs",
        "total_batch_size",
    ]
    .map(&mut take);
    let has_tensors = |part: &str| index.tensors.keys().any(|name| name.starts_with(part));
    let is_v = version.ends_with("_v")
        || index.metadata.get("modelspec.prediction_type").is_some_and(|own| own == "v");
    let (class, arguments) = optimizer
        .trim_end()
        .strip_suffix(')')
        .and_then(|own| own.split_once('('))
        .unwrap_or((&optimizer, ""));
    let mut arguments = python_arguments(arguments);
    if table
        .get("training_comment")
        .and_then(Value::as_str)
        .is_some_and(|own| own.starts_with("Trained with coord"))
    {
        as_earlier_coord_trained(class, &mut arguments, &mut table);
    }
    let found = json!({
        "sdxl": version.starts_with("sdxl"),
        "v_parameterization": is_v,
        "optimizer_type": class,
        "network_train_unet_only": table.contains_key("network_dim") && !has_tensors("lora_te"),
        "network_train_text_encoder_only": has_tensors("lora_te") && !has_tensors("lora_unet"),
        "args": {"optimizer_args": arguments, "network_args": serde_json::from_str::<Map<_, _>>(&network_args).unwrap_or_default()},
    });
    table.extend(found.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())));
    if !total_batch.is_empty() {
        // This one counts the accumulation steps and the devices already.
        table.retain(|key, _| {
            !["batch_size_per_device", "gradient_accumulation_steps"].contains(&key.as_str())
        });
        table.insert("train_batch_size".into(), total_batch.into());
    }
    match serde_json::from_str(&datasets) {
        Ok(datasets @ Value::Array(_)) => table.insert("datasets".into(), datasets),
        _ => table.insert(
            "subsets".into(),
            [subsets(&folders, false), subsets(&class_folders, true)].concat().into(),
        ),
    };
    // The version stands in for the script, whose name tells the family.
    options.script =
        Some(format!("{version} {}", if table.contains_key("network_dim") { "network" } else { "" }));
    options.read_config(settings_of(table), |_| None);
    options.notes.push(
        "a file does not record the scheduler's cycles and arguments, the range of timesteps, or how captions were read; set them if you know them".into(),
    );
    Ok(None)
}

/// Splits `weight_decay=0.1,betas=(0.9, 0.99)` at the commas that a name and an equals sign follow.
fn python_arguments(text: &str) -> Map<String, Value> {
    let mut pairs = Vec::<(String, String)>::new();
    for piece in text.split(',') {
        match (piece.split_once('='), pairs.last_mut()) {
            (Some((name, value)), _) => pairs.push((name.trim().into(), value.into())),
            (None, Some((_, value))) => *value += &format!(",{piece}"),
            (None, None) => {}
        }
    }
    pairs.into_iter().map(|(name, value)| (name, value.into())).collect()
}

/// Before coord wrote its recipe, it wrote kohya's keys and left out where its own defaults differ.
fn as_earlier_coord_trained(
    optimizer: &str,
    arguments: &mut Map<String, Value>,
    table: &mut Map<String, Value>,
) {
    let flags: &[_] = match optimizer {
        "Prodigy" => &[("use_bias_correction", true), ("safeguard_warmup", true)],
        "Adafactor" => &[("relative_step", false), ("scale_parameter", false)],
        _ => &[],
    };
    arguments.extend(flags.iter().map(|&(name, value)| (name.into(), value.into())));
    if let Some(schedule) = table.get_mut("lr_scheduler").filter(|schedule| *schedule == "constant") {
        *schedule = "constant_with_warmup".into();
    }
}

/// The folders of `ss_dataset_dirs`, as subsets.
fn subsets(folders: &str, is_reg: bool) -> Vec<Value> {
    let folders = serde_json::from_str::<Map<_, _>>(folders).unwrap_or_default().into_iter();
    folders
        .map(|(name, own)| json!({"image_dir": name, "num_repeats": own["n_repeats"], "is_reg": is_reg}))
        .collect()
}

/// Removes the records at every level, and gives the rest the names of kohya's options.
fn settings_of(table: Map<String, Value>) -> Map<String, Value> {
    let is_setting = |(key, value): &(String, Value)| {
        !RECORDS.split_whitespace().any(|record| record == key) && *value != json!([])
    };
    let setting = |(key, value): (String, Value)| {
        let within = |item| if let Value::Object(table) = item { settings_of(table).into() } else { item };
        let value =
            if let Value::Array(items) = value { items.into_iter().map(within).collect() } else { value };
        (RENAMED.iter().find(|(old, _)| *old == key).map_or(key, |(_, new)| (*new).into()), value)
    };
    table.into_iter().filter(is_setting).map(setting).collect()
}

impl Importer<'_> {
    /// A file may come from anyone, so each key is checked like an imported one.
    pub(super) fn recipe(&mut self, recipe: Value) {
        for (name, value) in recipe.as_object().into_iter().flatten() {
            let tables = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            for table in tables {
                let Some(keys) = table.as_object() else {
                    self.put_json(name, table);
                    continue;
                };
                self.builder.open(name);
                keys.iter().for_each(|(key, value)| self.put_json(&format!("{name}.{key}"), value));
            }
        }
        if let Some(base) = self.import_options.base {
            self.builder.remove("model.revision");
            self.name_model("model.base", base, "--base");
        }
        self.note("a file has only the names of the model and the folders; correct `base` and `images`");
        self.note(
            "a file does not record `start`, `caption_prefix`, `caption_suffix`, which caption files were read, masks, \
             [validation] or [samples]; set any that you used",
        );
        if self.builder.has_table("buckets") {
            self.note("the images had several sizes; the keys under [buckets] were not recorded");
        }
    }

    fn put_json(&mut self, key: &str, value: &Value) {
        // TOML's integers cannot hold every seed.
        self.put(key, toml::Value::try_from(value).unwrap_or_else(|_| value.to_string().into()), key);
    }
}
