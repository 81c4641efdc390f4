//! The settings that an exported file carries, so that `coord import` can make a job.toml of it again.

use serde_json::{Map, Value, json};

use crate::settings::{Settings, Size};
use crate::{Augmentation, ImageRecord, Manifest};

/// The metadata key of the recipe, which is JSON with job.toml's tables and keys.
pub const RECIPE_METADATA: &str = "coord.recipe";

/// The keys of `value` that differ from those of `default`, without nulls, which TOML lacks.
pub(crate) fn changed(value: &Value, default: &Value) -> Value {
    match value {
        Value::Object(keys) => {
            let keys = keys.iter().filter(|(key, value)| !value.is_null() && **value != default[key]);
            Map::from_iter(keys.map(|(key, value)| (key.clone(), changed(value, &default[key])))).into()
        }
        Value::Array(items) => items.iter().map(|item| changed(item, &Value::Null)).collect(),
        plain => plain.clone(),
    }
}

fn folder_of(image: &ImageRecord) -> &str {
    image.name.rsplit_once('/').map_or("", |(folder, _)| folder)
}

fn shared_caption(images: &[ImageRecord]) -> Option<&str> {
    images
        .first()
        .map(|first| &first.caption[..])
        .filter(|first| images.iter().all(|image| image.caption == *first))
}

fn shared_size(images: &[ImageRecord]) -> Option<Size> {
    images.first().map(|first| first.size).filter(|&first| images.iter().all(|image| image.size == first))
}

impl Manifest {
    /// It has no path, no sample prompt and nothing about the cluster, since files are shared.
    pub fn recipe(&self) -> Value {
        let Settings { samples, checkpoint, cluster, .. } = Settings::default();
        let settings = Settings { samples, checkpoint, cluster, ..self.settings.clone() };
        let mut recipe = changed(&json!(settings), &json!(Settings::default()));
        let table = |images: &[ImageRecord]| {
            let mut table = changed(&json!(self.augmentation(&images[0])), &json!(Augmentation::default()));
            table["caption_variants"] = table["variants"].take();
            (table["images"], table["repeats"]) = (folder_of(&images[0]).into(), json!(images[0].repeats));
            (table["subfolders"], table["prompt"]) = (false.into(), shared_caption(images).into());
            table["resolution"] = json!(shared_size(images).filter(|&size| size != self.resolution()));
            table
        };
        let is_same_table = |a: &ImageRecord, b: &ImageRecord| {
            (folder_of(a), a.repeats, a.augmentation) == (folder_of(b), b.repeats, b.augmentation)
        };
        let tables = || self.images.chunk_by(is_same_table);
        recipe["data"] = tables().map(table).collect();
        (recipe["name"], recipe["model"]) =
            (json!(self.name), json!({"base": self.model.name, "revision": self.model.revision}));
        if let Some(first) = self.class_images.first() {
            let (images, prompt) = (first.file.map(|_| folder_of(first)), shared_caption(&self.class_images));
            recipe["prior"] = json!({"images": images, "prompt": prompt, "count": self.class_images.len(), "weight": self.prior_weight});
        }
        if tables().any(|images| shared_size(images).is_none()) {
            recipe["buckets"] = json!({});
        }
        changed(&recipe, &Value::Null)
    }
}
