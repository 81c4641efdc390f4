//! Keys of the cache of latents and text embeddings, which all jobs on a coordinator share.
//!
//! A key is the hash of a JSON object that names everything its tensors depend on. The objects are written out
//! here, so renaming a Rust type cannot change a key.

use std::collections::BTreeMap;

use coord_blobs::{Blob, Digest};
use coord_model::files::{ASSISTANT, START};
use coord_model::{Component, ModelSpec};
use serde_json::{Value, json};

use crate::settings::GenerationConfig;
use crate::{ImageRecord, Manifest};

/// Raise this when encoding or generation gives other values for the same inputs.
const VERSION: u32 = 4;

impl Manifest {
    /// One key for each of [`Self::all_images`].
    pub fn latent_keys(&self, is_inpainting: bool) -> Vec<Digest> {
        let key = |(position, image): (usize, &ImageRecord)| {
            let augmentation = self.augmentation(image);
            let inputs = json!({
                "version": VERSION,
                "vae": self.model_hashes(|name| self.is_file_of(Component::Vae, name)),
                "tiled_vae": self.settings.train.tiled_vae,
                "inpainting": is_inpainting,
                "file": image.file,
                "mask": image.mask,
                "size": image.size,
                "scaled": image.scaled,
                "crop": augmentation.crop,
                "flip": augmentation.flip,
                "generation": self.class_image(position).map(|config| self.generation_inputs(config)),
            });
            hash(inputs)
        };
        self.all_images().enumerate().map(key).collect()
    }

    /// One key for each of [`Self::cached_prompts`].
    pub fn text_embedding_keys(&self, spec: &dyn ModelSpec) -> Vec<Digest> {
        let files = self.model_hashes(|name| {
            name.contains("tokenizer")
                || spec.text_encoders().iter().any(|&component| self.is_file_of(component, name))
        });
        let (train, recipe) = (&self.settings.train, spec.text_recipe());
        let key = |prompt: String| {
            let mut inputs = json!({
                "version": VERSION,
                "text_encoders": files,
                "prompt": prompt,
                "frozen_weights": spec.rounding(Component::TextEncoder, train.frozen_weights),
                "clip_skip": train.clip_skip,
                "max_tokens": train.max_tokens,
            });
            if train.weighted_captions {
                inputs["weighted_captions"] = true.into();
            }
            if let Some(recipe) = &recipe {
                inputs["recipe"] = json!([recipe, train.caches_text_in_bf16(spec)]);
            }
            hash(inputs)
        };
        self.cached_prompts(spec, &self.trainable()).into_iter().flatten().map(key).collect()
    }

    /// The base model generates class images, without the adapter that the job starts from.
    fn generation_inputs(&self, config: GenerationConfig) -> Value {
        let GenerationConfig {
            prompt,
            negative_prompt,
            size,
            seed,
            steps,
            guidance,
            guidance_input: _,
            shift: _,
            strength: _,
            sampler,
        } = config;
        let train = &self.settings.train;
        let mut inputs = json!({
            "model": self.model_hashes(|name| name != START && name != ASSISTANT),
            "prompt": prompt,
            "negative_prompt": negative_prompt,
            "size": size,
            "seed": seed,
            "steps": steps,
            "guidance": guidance,
            "sampler": sampler,
            "precision": train.precision,
            "frozen_weights": train.frozen_weights,
            "clip_skip": train.clip_skip,
            "max_tokens": train.max_tokens,
        });
        if train.weighted_captions {
            inputs["weighted_captions"] = true.into();
        }
        inputs
    }

    fn is_file_of(&self, component: Component, name: &str) -> bool {
        name == component.config()
            || component.weight_files(&self.model.files).iter().any(|(own, _)| *own == name)
    }

    fn model_hashes(&self, is_wanted: impl Fn(&str) -> bool) -> BTreeMap<&String, &Blob> {
        self.model.files.iter().filter(|(name, _)| is_wanted(name)).collect()
    }
}

/// Sorts the keys first, since a feature of serde_json decides whether objects keep them sorted.
fn hash(mut inputs: Value) -> Digest {
    inputs.sort_all_objects();
    Digest::of(inputs.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest() -> Value {
        let blob = |name: &str| Blob::of(name.as_bytes());
        let names = [Component::Vae.config(), Component::Vae.weights(), Component::Unet.weights(), START];
        let train = json!({"precision": "auto", "frozen_weights": "saved", "clip_skip": 1, "max_tokens": 75,
                           "tiled_vae": false, "seed": 1});
        json!({
            "format": 1,
            "name": "dog",
            "model": {"name": "base", "files": BTreeMap::from(names.map(|name| (name, blob(name))))},
            "pictures": [{"name": "0.png", "file": blob("0.png"), "caption": "sks dog", "size": 512}],
            "class_pictures": [{"name": "", "file": null, "caption": "a dog", "size": 512}],
            "class_drawing": {"steps": 25, "guidance": 7.5},
            "settings": {"train": train},
        })
    }

    fn keys(manifest: Value) -> Vec<Digest> {
        serde_json::from_value::<Manifest>(manifest).unwrap().latent_keys(false)
    }

    #[test]
    fn a_prompts_key_depends_on_the_text_encoder_and_there_is_none_while_that_trains() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/shapes-sd");
        let spec =
            coord_model::read_spec(&coord_model::ModelFiles::in_folder(folder.as_ref()).unwrap()).unwrap();
        let keys_with = |key: &str, value: Value, weights: &str| {
            let mut manifest = manifest();
            manifest["settings"]["train"][key] = value;
            manifest["model"]["files"][Component::TextEncoder.weights()] =
                json!(Blob::of(weights.as_bytes()));
            serde_json::from_value::<Manifest>(manifest).unwrap().text_embedding_keys(&*spec)
        };
        // The caption, the class prompt, and the empty negative prompt.
        let usual = keys_with("seed", json!(1), "a");
        assert_eq!((usual.len(), &usual), (3, &keys_with("precision", json!("bf16"), "a")));
        let changes = [
            ("seed", json!(1), "b"),
            ("clip_skip", json!(2), "a"),
            ("max_tokens", json!(150), "a"),
            ("weighted_captions", json!(true), "a"),
            ("frozen_weights", json!("int8"), "a"),
        ];
        for (key, value, weights) in changes {
            assert!(keys_with(key, value, weights).iter().all(|key| !usual.contains(key)), "{key}");
        }
        assert_eq!(keys_with("text_encoder_learning_rate", json!(1e-4), "a"), []);
    }

    #[test]
    fn keys_are_the_same_in_every_build() {
        assert_eq!(
            Vec::from_iter(keys(manifest()).iter().map(|key| format!("{key:.12}"))),
            ["d4f82addbcb9", "7c2ccae6a615"]
        );
    }

    #[test]
    fn a_key_changes_with_exactly_what_its_latents_depend_on() {
        let other = json!(Blob::of(b"other"));
        let file = |name: &str| format!("/model/files/{}", name.replace('/', "~1"));
        // Whether the key of the image changes, and that of the generated class image.
        let cases = [
            ("/name".into(), json!("cat"), [false, false]),
            ("/settings/train/seed".into(), json!(2), [false, false]),
            ("/pictures/0/caption".into(), json!("sks cat"), [false, false]),
            (file(START), other.clone(), [false, false]),
            ("/pictures/0/file".into(), other.clone(), [true, false]),
            ("/pictures/0/size".into(), json!(256), [true, false]),
            (file(Component::Vae.weights()), other.clone(), [true, true]),
            ("/settings/train/tiled_vae".into(), json!(true), [true, true]),
            (file(Component::Unet.weights()), other, [false, true]),
            ("/class_pictures/0/caption".into(), json!("a cat"), [false, true]),
            ("/class_drawing/steps".into(), json!(5), [false, true]),
            ("/class_drawing/guidance".into(), json!(2), [false, true]),
            ("/settings/train/precision".into(), json!("fp32"), [false, true]),
            ("/settings/train/frozen_weights".into(), json!("int8"), [false, true]),
            ("/settings/train/clip_skip".into(), json!(2), [false, true]),
            ("/settings/train/max_tokens".into(), json!(150), [false, true]),
        ];
        for (pointer, value, expected) in cases {
            let mut edited = manifest();
            *edited.pointer_mut(&pointer).unwrap() = value;
            let (before, after) = (keys(manifest()), keys(edited));
            assert_eq!([0, 1].map(|image| before[image] != after[image]), expected, "{pointer}");
        }
    }
}
