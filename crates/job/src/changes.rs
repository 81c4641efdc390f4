//! Compares two manifests of one job, to decide whether the second can continue from the first one's checkpoint.

use serde_json::{Value, json};

use crate::{ImageRecord, Manifest};

/// The keys and tables that leave the weights of a step as they are. The job's length does move a decaying
/// learning rate, which is what a user who trains on expects.
const NO_EFFECT_ON_WEIGHTS: [&str; 11] = [
    "train.steps",
    "train.epochs",
    "samples",
    "output",
    "checkpoint",
    "cluster.workers",
    "cluster.priority",
    "cluster.vendors",
    "cluster.agents",
    "cluster.min_memory",
    "cluster.max_cost",
];

/// The dotted keys at which two JSON objects differ.
fn differing_keys(old: &Value, new: &Value, prefix: &str) -> Vec<String> {
    let is_compared = |key: &String| !NO_EFFECT_ON_WEIGHTS.contains(&key.as_str());
    let differences =
        |(name, value): (&String, &Value)| match Some(format!("{prefix}{name}")).filter(is_compared) {
            Some(key) if value.is_object() => differing_keys(&old[name], value, &format!("{key}.")),
            key => Vec::from_iter(key.filter(|_| old[name] != *value)),
        };
    // Some keys are left out while they are unset.
    let removed = old.as_object().into_iter().flatten().filter(|(name, _)| new.get(name).is_none());
    new.as_object()
        .into_iter()
        .flatten()
        .chain(removed.map(|(name, _)| (name, &Value::Null)))
        .flat_map(differences)
        .collect()
}

impl Manifest {
    /// What differs from `old` and would change the weights, in words for the user.
    pub fn training_changes(&self, old: &Self) -> Vec<String> {
        let keys = differing_keys(&json!(old.settings), &json!(self.settings), "");
        let differ = |part: fn(&Self, &ImageRecord) -> Value| {
            let [ours, theirs] = [self, old].map(|job| job.images.iter().map(move |image| part(job, image)));
            ours.zip(theirs).any(|(ours, theirs)| ours != theirs)
        };
        let has_other_images = self.images.len() != old.images.len() || differ(|_, image| json!(image.file));
        let in_same_images = |part| !has_other_images && differ(part);
        let prior = |job: &Self| {
            let images =
                job.class_images.iter().map(|image| ImageRecord { name: String::new(), ..image.clone() });
            (Vec::from_iter(images), job.class_generation, job.prior_weight)
        };
        let others = [
            (self.model.files != old.model.files, "a file under [model]"),
            (has_other_images, "the images"),
            (in_same_images(|_, image| json!(image.caption)), "the captions"),
            (in_same_images(|_, image| json!(image.repeats)), "`repeats`"),
            (in_same_images(|_, image| json!(image.mask)), "the masks"),
            (in_same_images(|_, image| json!((image.size, image.scaled))), "the images' sizes"),
            (in_same_images(|job, image| json!(job.augmentation(image))), "an augmentation under [[data]]"),
            (prior(self) != prior(old), "[prior]"),
            (self.only_samples != old.only_samples, "[[data]]"),
        ];
        let others = others.into_iter().filter(|(differs, _)| *differs).map(|(_, words)| words.to_owned());
        keys.iter().map(|key| format!("`{key}`")).chain(others).collect()
    }

    /// Whether the models that `old` exports are those that this one would.
    pub fn exports_like(&self, old: &Self) -> bool {
        self.settings.output == old.settings.output && self.validation_images == old.validation_images
    }
}

#[cfg(test)]
mod tests {
    use coord_blobs::Blob;

    use super::*;

    #[test]
    fn only_what_changes_the_weights_is_named() {
        let image = json!({"name": "a", "file": Blob::of(b"a"), "caption": "a dog", "size": 64});
        let sparse =
            json!({"format": 1, "name": "job", "model": {"name": "", "files": {}}, "pictures": [image]});
        let old: Manifest = serde_json::from_value(sparse).unwrap();
        let cases = [
            ("/settings/samples/prompts", json!(["a cat"]), ""),
            ("/settings/output/every", json!(5), ""),
            ("/settings/checkpoint/keep", json!(9), ""),
            ("/settings/cluster/max_cost", json!(9), ""),
            ("/settings/train/steps", json!(9), ""),
            ("/model/name", json!("moved"), ""),
            ("/pictures/0/name", json!("renamed"), ""),
            ("/validation_pictures", json!([image]), ""),
            ("/settings/train/learning_rate", json!(1), "`train.learning_rate`"),
            ("/settings/cluster/sync", json!("local"), "`cluster.sync`"),
            ("/settings/method", json!("full"), "`method`"),
            ("/model/files", json!({"start": Blob::of(b"b")}), "a file under [model]"),
            ("/pictures", json!([image, image]), "the images"),
            ("/pictures/0/caption", json!("a cat"), "the captions"),
            ("/class_pictures", json!([image]), "[prior]"),
        ];
        for (pointer, value, expected) in cases {
            let mut new = json!(old);
            *new.pointer_mut(pointer).unwrap() = value;
            let new: Manifest = serde_json::from_value(new).unwrap();
            assert_eq!(new.training_changes(&old).join(", "), expected, "{pointer}");
        }
    }
}
