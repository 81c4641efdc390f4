//! Random changes to an image and its caption, chosen anew for each slot.

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::{Count, Probability};
use crate::{Purpose, Randomness};

pub(crate) const FILEWORDS: &str = "[filewords]";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Augmentation {
    /// Each slot picks one of these, and puts the caption in place of `[filewords]`.
    pub templates: Vec<String>,
    pub shuffle_tags: bool,
    /// This many leading tags are neither shuffled nor dropped.
    pub keep_tags: u32,
    pub tag_dropout: Probability,
    pub caption_dropout: Probability,
    /// If set, a caption's tags are edited in this many fixed ways, of which each slot picks one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variants: Option<Count<1, 1000>>,
    pub flip: bool,
    pub crop: Crop,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Crop {
    #[default]
    #[serde(alias = "centre")]
    Center,
    Random,
}

impl Augmentation {
    pub(crate) fn edits_tags(&self) -> bool {
        self.shuffle_tags || self.tag_dropout.get() > 0.0
    }

    pub fn prompt(&self, caption: &str, randomness: Randomness) -> String {
        let mut rng = randomness.stream(Purpose::Caption);
        if rng.random_bool(self.caption_dropout.get()) {
            return String::new();
        }
        let words = match self.variants {
            _ if !self.edits_tags() => caption.to_owned(),
            Some(count) => self.variant(caption, rng.random_range(0..count.get())),
            None => self.edit_tags(caption, &mut rng),
        };
        match self.templates.choose(&mut rng) {
            Some(template) => template.replace(FILEWORDS, &words),
            None => words,
        }
    }

    fn edit_tags(&self, caption: &str, rng: &mut impl Rng) -> String {
        let mut tags: Vec<_> = caption.split(',').map(str::trim).filter(|tag| !tag.is_empty()).collect();
        let mut movable = tags.split_off(tags.len().min(self.keep_tags as usize));
        if self.shuffle_tags {
            movable.shuffle(rng);
        }
        tags.extend(movable.into_iter().filter(|_| !rng.random_bool(self.tag_dropout.get())));
        tags.join(", ")
    }

    /// A variant does not depend on the job's seed, so that the jobs of a sweep share its cached embeddings.
    fn variant(&self, caption: &str, number: u32) -> String {
        self.edit_tags(caption, &mut Randomness::new(0, caption, number.into()).stream(Purpose::Caption))
    }

    /// The caption in each template, with no tag shuffled or dropped.
    pub fn unedited_prompts<'a>(&'a self, caption: &'a str) -> impl Iterator<Item = String> + 'a {
        let filled = self.templates.iter().map(move |template| template.replace(FILEWORDS, caption));
        filled.chain(self.templates.is_empty().then(|| caption.to_owned()))
    }

    /// Every prompt that [`Self::prompt`] can return, or `None` if tag edits make them too many to list.
    pub(crate) fn prompts<'a>(&'a self, caption: &'a str) -> Option<impl Iterator<Item = String> + 'a> {
        let versions = match self.edits_tags() {
            true => (0..self.variants?.get()).map(|number| self.variant(caption, number)).collect(),
            false => vec![caption.to_owned()],
        };
        let filled = versions.into_iter().flat_map(|words| Vec::from_iter(self.unedited_prompts(&words)));
        Some(filled.chain((self.caption_dropout.get() > 0.0).then(String::new)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn prompts(augmentation: Value, caption: &str) -> Vec<String> {
        let augmentation: Augmentation = serde_json::from_value(augmentation).unwrap();
        (0..1000).map(|index| augmentation.prompt(caption, Randomness::new(1, "slot", index))).collect()
    }

    #[test]
    fn captions_and_tags_are_dropped_as_often_as_asked() {
        let count = |augmentation, prompt: &str| {
            prompts(augmentation, "sks, dog").iter().filter(|own| *own == prompt).count()
        };
        assert!((70..130).contains(&count(json!({"caption_dropout": 0.1}), "")));
        assert!((250..350).contains(&count(json!({"tag_dropout": 0.3, "keep_tags": 1}), "sks")));
        assert!((450..550).contains(&count(json!({"shuffle_tags": true}), "dog, sks")));
    }

    #[test]
    fn the_listed_prompts_are_those_that_slots_get() {
        let augmentation =
            json!({"templates": ["a photo of rex, [filewords]", "rex"], "caption_dropout": 0.2});
        let listed: BTreeSet<_> = serde_json::from_value::<Augmentation>(augmentation.clone())
            .unwrap()
            .prompts("asleep")
            .unwrap()
            .collect();
        assert_eq!(listed, BTreeSet::from_iter(prompts(augmentation, "asleep")));
        assert_eq!(Vec::from_iter(listed), ["", "a photo of rex, asleep", "rex"]);
    }

    #[test]
    fn slots_get_all_of_a_captions_variants_and_no_other() {
        let (augmentation, caption) = (
            json!({"shuffle_tags": true, "tag_dropout": 0.2, "keep_tags": 1, "variants": 5}),
            "sks, a, b, c, d, e, f",
        );
        let listed: BTreeSet<_> = serde_json::from_value::<Augmentation>(augmentation.clone())
            .unwrap()
            .prompts(caption)
            .unwrap()
            .collect();
        assert_eq!(listed, BTreeSet::from_iter(prompts(augmentation, caption)));
        assert!(listed.len() == 5 && listed.iter().all(|prompt| prompt.starts_with("sks, ")), "{listed:?}");
    }

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn kept_tags_stay_first_and_no_tag_is_made_up(
            tags in prop::collection::btree_set("[a-zé犬()]{1,3}( [a-z]{1,3})?", 1..12),
            keep in 0..14_usize,
            dropout in prop::sample::select(&[0.0, 0.5]),
            index: u64,
        ) {
            let tags = Vec::from_iter(tags.iter().map(String::as_str));
            let augmentation = json!({"shuffle_tags": true, "keep_tags": keep, "tag_dropout": dropout});
            let prompt = serde_json::from_value::<Augmentation>(augmentation).unwrap().prompt(&tags.join(" ,"), Randomness::new(1, "slot", index));
            let mut seen: Vec<_> = prompt.split(", ").filter(|tag| !tag.is_empty()).collect();
            prop_assert!(seen.starts_with(&tags[..keep.min(tags.len())]));
            seen.sort_unstable();
            prop_assert!(seen.is_sorted_by(|a, b| a < b) && seen.iter().all(|tag| tags.contains(tag)));
            prop_assert!(dropout > 0.0 || seen == tags);
        }
    }
}
