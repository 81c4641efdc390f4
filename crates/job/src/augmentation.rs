//! Random changes to an image and its caption, chosen anew for each slot.

use std::sync::LazyLock;

use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, RngExt};
use regex::{Captures, Regex};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::{Count, Probability, is_default};
use crate::{Purpose, Randomness};

pub(crate) const FILEWORDS: &str = "[filewords]";

/// A doubled brace, which stands for itself, or choices such as `{red|green}`.
static WILDCARD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{\{|\}\}|\{([^{}]+)\}").unwrap_or_else(|_| unreachable!("the expression is valid"))
});

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Augmentation {
    /// Each slot picks one of these, and puts the caption in place of `[filewords]`.
    pub templates: Vec<String>,
    pub shuffle_tags: bool,
    /// This many leading tags are neither shuffled nor dropped.
    pub keep_tags: u32,
    /// The tags before this text, and those after its second occurrence, are kept in place of the first `keep_tags`.
    #[serde(skip_serializing_if = "is_default")]
    pub keep_tags_separator: String,
    /// Joins tags that are shuffled and dropped as one, and then becomes a comma.
    #[serde(skip_serializing_if = "is_default")]
    pub secondary_separator: String,
    /// Each slot picks one of a caption's lines, and one choice in each of its `{a|b}`.
    #[serde(skip_serializing_if = "is_default")]
    pub wildcards: bool,
    pub tag_dropout: Probability,
    pub caption_dropout: Probability,
    /// If set, a caption is edited in this many fixed ways, of which each slot picks one.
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

    /// Whether the caption's words differ from slot to slot.
    fn varies(&self, caption: &str) -> bool {
        self.edits_tags() || self.wildcards && caption.contains(['\n', '|'])
    }

    pub fn prompt(&self, caption: &str, randomness: Randomness) -> String {
        let mut rng = randomness.stream(Purpose::Caption);
        if rng.random_bool(self.caption_dropout.get()) {
            return String::new();
        }
        let words = match self.variants {
            _ if !self.varies(caption) => self.unedited(caption),
            Some(count) => self.variant(caption, rng.random_range(0..count.get())),
            None => self.edit(caption, &mut rng),
        };
        match self.templates.choose(&mut rng) {
            Some(template) => template.replace(FILEWORDS, &words),
            None => words,
        }
    }

    /// `pick` chooses among a caption's lines, and then among each wildcard's choices.
    fn resolve_wildcards(
        &self,
        caption: &str,
        mut pick: impl for<'a> FnMut(&[&'a str]) -> Option<&'a str>,
    ) -> String {
        if !self.wildcards {
            return caption.into();
        }
        let line = pick(&Vec::from_iter(caption.split('\n'))).unwrap_or_default();
        let resolve = |found: &Captures| match found.get(1) {
            Some(choices) => {
                pick(&Vec::from_iter(choices.as_str().split('|'))).unwrap_or_default().to_owned()
            }
            None => found[0][..1].to_owned(),
        };
        WILDCARD.replace_all(line, resolve).into_owned()
    }

    /// Lets `edit` change the tags that are not kept in place, and removes the separators.
    fn with_tags(&self, caption: &str, edit: Option<impl FnOnce(&mut Vec<&str>)>) -> String {
        let separator =
            Some(&self.keep_tags_separator[..]).filter(|own| !own.is_empty() && caption.contains(own));
        let mut words = caption.to_owned();
        if edit.is_some() || separator.is_some() {
            let mut parts = separator
                .map_or(vec![caption], |separator| caption.splitn(3, separator).collect())
                .into_iter();
            let [mut first, mut movable, last] = [(); 3].map(|()| {
                Vec::from_iter(
                    parts.next().unwrap_or_default().split(',').map(str::trim).filter(|tag| !tag.is_empty()),
                )
            });
            if separator.is_none() {
                movable = first.split_off(first.len().min(self.keep_tags as usize));
            }
            edit.into_iter().for_each(|edit| edit(&mut movable));
            words = [first, movable, last].concat().join(", ");
        }
        if self.secondary_separator.is_empty() {
            words
        } else {
            words.replace(&self.secondary_separator, ",")
        }
    }

    fn edit(&self, caption: &str, rng: &mut impl Rng) -> String {
        let caption = self.resolve_wildcards(caption, |choices| choices.choose(rng).copied());
        let edit = |tags: &mut Vec<&str>| {
            if self.shuffle_tags {
                tags.shuffle(rng);
            }
            tags.retain(|_| !rng.random_bool(self.tag_dropout.get()));
        };
        self.with_tags(&caption, self.edits_tags().then_some(edit))
    }

    /// The caption with its longest choices, and with no tag shuffled or dropped.
    fn unedited(&self, caption: &str) -> String {
        let caption =
            self.resolve_wildcards(caption, |choices| choices.iter().copied().max_by_key(|own| own.len()));
        self.with_tags(&caption, None::<fn(&mut Vec<&str>)>)
    }

    /// A variant does not depend on the job's seed, so that the jobs of a sweep share its cached embeddings.
    fn variant(&self, caption: &str, number: u32) -> String {
        self.edit(caption, &mut Randomness::new(0, caption, number.into()).stream(Purpose::Caption))
    }

    fn in_templates(&self, words: String) -> Vec<String> {
        let filled = self.templates.iter().map(|template| template.replace(FILEWORDS, &words));
        if self.templates.is_empty() { vec![words] } else { filled.collect() }
    }

    /// The unedited caption in each template.
    pub fn unedited_prompts(&self, caption: &str) -> impl Iterator<Item = String> + use<> {
        self.in_templates(self.unedited(caption)).into_iter()
    }

    /// Every prompt that [`Self::prompt`] can return, or `None` if edits make them too many to list.
    pub(crate) fn prompts(&self, caption: &str) -> Option<impl Iterator<Item = String>> {
        let versions = match self.varies(caption) {
            true => (0..self.variants?.get()).map(|number| self.variant(caption, number)).collect(),
            false => vec![self.unedited(caption)],
        };
        let filled = versions.into_iter().flat_map(|words| self.in_templates(words));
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
    fn separators_and_wildcards_give_the_prompts_that_kohya_documents() {
        let separators = json!({"keep_tags_separator": "|||", "secondary_separator": ";;;", "keep_tags": 9});
        let mut shuffled = separators.clone();
        shuffled["shuffle_tags"] = true.into();
        let cases: [(_, _, &[&str]); 5] = [
            (&shuffled, "sks ||| a;;;b, c ||| end", &["sks, a,b, c, end", "sks, c, a,b, end"]),
            (&shuffled, "a, b", &["a, b"]),
            (&separators, "sks,|||a;;;b, c", &["sks, a,b, c"]),
            (
                &json!({"wildcards": true}),
                "{red|} dog, {{sic}}\na {cat}",
                &[" dog, {sic}", "a cat", "red dog, {sic}"],
            ),
            (&json!({}), "{red|blue} dog ||| a;;;b", &["{red|blue} dog ||| a;;;b"]),
        ];
        for (augmentation, caption, expected) in cases {
            assert_eq!(Vec::from_iter(BTreeSet::from_iter(prompts(augmentation.clone(), caption))), expected);
        }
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
            json!({"shuffle_tags": true, "tag_dropout": 0.2, "keep_tags": 1, "variants": 5, "wildcards": true}),
            "sks, a, b, c, d, e, {f|g}",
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
