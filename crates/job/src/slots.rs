//! Chooses what each slot of each step trains on. The choice depends only on the seed, the step and the slot,
//! and not on the machine that computes it, so the fleet does not change the training.

use std::collections::BTreeMap;

use rand::seq::SliceRandom;

use crate::settings::Size;
use crate::{ImageRecord, Manifest, Purpose, Randomness};

/// One use of an image in a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Example {
    /// A position in [`Manifest::all_images`].
    pub image: usize,
    /// The weight of this example in the slot's loss.
    pub weight: f64,
    pub randomness: Randomness,
    /// For a validation image, its fixed position in the noise schedule, from 0 to 1.
    pub fixed_noise: Option<f64>,
}

/// Each validation image at four noise levels. They ignore the job's seed, so that jobs can be compared.
pub fn validation_examples(manifest: &Manifest) -> Vec<Example> {
    const LEVELS: u32 = 4;
    let first = manifest.images.len() + manifest.class_images.len();
    let indices =
        (0..manifest.validation_images.len()).flat_map(|image| (0..LEVELS).map(move |level| (image, level)));
    let example = |((image, level), index)| Example {
        image: first + image,
        weight: 1.0,
        randomness: Randomness::new(0, "validation", index),
        fixed_noise: Some((f64::from(level) + 0.5) / f64::from(LEVELS)),
    };
    indices.zip(0..).map(example).collect()
}

/// Yields a set of images in a new order every epoch.
struct EpochSampler {
    label: &'static str,
    weight: f64,
    /// For each image size, the positions of its images, each listed as often as it repeats.
    buckets: Vec<Vec<u32>>,
    length: u64,
    /// The latest epoch that was asked for, and its order.
    shuffled: Option<(u64, Vec<u32>)>,
}

impl EpochSampler {
    fn new<'a>(
        label: &'static str,
        weight: f64,
        images: impl Iterator<Item = (u32, &'a ImageRecord)>,
    ) -> Self {
        let mut buckets = BTreeMap::<Size, Vec<u32>>::new();
        for (position, image) in images {
            buckets
                .entry(image.size)
                .or_default()
                .extend(std::iter::repeat_n(position, image.repeats.get() as usize));
        }
        let length = buckets.values().map(|bucket| bucket.len() as u64).sum();
        Self { label, weight, buckets: buckets.into_values().collect(), length, shuffled: None }
    }

    /// Shuffles one epoch. A step takes its images from one bucket where possible, since only images of one
    /// size run as one pass. The buckets' remainders share steps, so that every step is full and no image is
    /// left out or repeated.
    fn order(&self, seed: u64, epoch: u64, batch: u64) -> Vec<u32> {
        let mut rng = Randomness::new(seed, self.label, epoch).stream(Purpose::Order);
        let mut buckets = self.buckets.clone();
        buckets.iter_mut().for_each(|bucket| bucket.shuffle(&mut rng));
        if let [only] = &mut buckets[..] {
            return std::mem::take(only);
        }
        let start = epoch * self.length;
        let (lead, batch) = ((start.next_multiple_of(batch) - start) as usize, batch as usize);
        buckets.shuffle(&mut rng);
        let (mut steps, partial): (Vec<_>, Vec<_>) =
            buckets.iter().flat_map(|bucket| bucket.chunks(batch)).partition(|step| step.len() == batch);
        let mut rest = partial.concat();
        if rest.len() < lead {
            rest.extend(steps.pop().unwrap_or_default());
        }
        // The step in which the previous epoch ended is filled first.
        let (first, rest) = rest.split_at(lead.min(rest.len()));
        let mixed = rest.chunks_exact(batch);
        let last = mixed.remainder();
        steps.extend(mixed);
        steps.shuffle(&mut rng);
        [first, &steps.concat(), last].concat()
    }

    fn example(&mut self, seed: u64, index: u64, batch: u64) -> Option<Example> {
        let epoch = index.checked_div(self.length)?;
        let cached = self.shuffled.take().filter(|(cached, _)| *cached == epoch);
        let (_, order) =
            self.shuffled.insert(cached.unwrap_or_else(|| (epoch, self.order(seed, epoch, batch))));
        let image = order[(index % order.len() as u64) as usize] as usize;
        Some(Example {
            image,
            weight: self.weight,
            randomness: Randomness::new(seed, self.label, index),
            fixed_noise: None,
        })
    }
}

pub struct Slots {
    seed: u64,
    batch: u64,
    samplers: [EpochSampler; 2],
}

impl Slots {
    pub fn new(manifest: &Manifest) -> Self {
        let classes = (manifest.images.len() as u32..).zip(&manifest.class_images);
        Self {
            seed: manifest.settings.train.seed,
            batch: manifest.settings.train.batch.get().into(),
            samplers: [
                EpochSampler::new("instance", 1.0, (0..).zip(&manifest.images)),
                EpochSampler::new("class", manifest.prior_weight.get(), classes),
            ],
        }
    }

    /// The instance image of a slot and, under prior preservation, its class image. Steps count from 1.
    pub fn examples(&mut self, step: u32, slot: u32) -> Vec<Example> {
        let index = u64::from(step.saturating_sub(1)) * self.batch + u64::from(slot);
        self.samplers.iter_mut().filter_map(|sampler| sampler.example(self.seed, index, self.batch)).collect()
    }
}

#[cfg(test)]
mod tests {
    use coord_blobs::Blob;
    use serde_json::json;

    use super::*;

    /// Three images, of which the first appears twice in an epoch, and two class images, at batch 3.
    fn slots(seed: u64) -> Slots {
        let image = |repeats| json!({"name": "p", "file": Blob::of(b""), "caption": "", "size": 64, "repeats": repeats});
        let manifest = json!({
            "format": 1, "name": "j", "model": {"name": "m", "files": {}}, "prior_weight": 0.5,
            "pictures": [image(2), image(1), image(1)], "class_pictures": [image(1), image(1)],
            "settings": {"train": {"batch": 3, "seed": seed}},
        });
        Slots::new(&Manifest::from_json(manifest.to_string().as_bytes()).unwrap())
    }

    fn indices() -> impl DoubleEndedIterator<Item = (u32, u32)> {
        (1..=8).flat_map(|step| (0..3).map(move |slot| (step, slot)))
    }

    #[test]
    fn every_epoch_holds_each_image_as_often_as_it_repeats() {
        let mut slots = slots(1);
        let chosen: Vec<_> = indices().map(|(step, slot)| slots.examples(step, slot)).collect();
        for epoch in chosen.chunks(4) {
            let mut images: Vec<_> = epoch.iter().flatten().map(|example| example.image).collect();
            images.sort_unstable();
            assert_eq!(images, [0, 0, 1, 2, 3, 3, 4, 4]);
        }
        assert!(chosen.iter().all(|slot| slot[0].weight == 1.0 && slot[1].weight == 0.5));
        assert_ne!(chosen[0][0].randomness, chosen[0][1].randomness);
    }

    #[test]
    fn a_slot_does_not_depend_on_what_was_asked_before() {
        let (mut forwards, mut backwards) = (slots(1), slots(1));
        let mut reversed: Vec<_> =
            indices().rev().map(|(step, slot)| backwards.examples(step, slot)).collect();
        reversed.reverse();
        assert_eq!(indices().map(|(step, slot)| forwards.examples(step, slot)).collect::<Vec<_>>(), reversed);
        assert_ne!(slots(2).examples(1, 0), reversed[0]);
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn buckets_keep_epochs_whole_and_most_steps_of_one_size(counts in proptest::collection::vec(1..40_u32, 2..5), batch in 1..7_u32) {
            let image = |(repeats, bucket): (_, u32)| json!({"name": "p", "file": null, "caption": "", "size": 64 * bucket, "repeats": repeats});
            let manifest = json!({
                "format": 1, "name": "j", "model": {"name": "m", "files": {}}, "settings": {"train": {"batch": batch}},
                "pictures": Vec::from_iter(counts.iter().zip(1..).map(image)),
            });
            let (mut slots, length) = (Slots::new(&Manifest::from_json(manifest.to_string().as_bytes()).unwrap()), counts.iter().sum::<u32>());
            let chosen: Vec<_> = (0..6 * length).map(|index| slots.examples(1 + index / batch, index % batch)[0].image).collect();
            for epoch in chosen.chunks(length as usize) {
                let seen = (0..counts.len()).map(|image| epoch.iter().filter(|&&own| own == image).count() as u32);
                proptest::prop_assert_eq!(&Vec::from_iter(seen), &counts);
            }
            let mixed = chosen.chunks(batch as usize).filter(|step| step.iter().any(|&own| own != step[0])).count();
            proptest::prop_assert!(mixed <= 6 * (counts.len() + 1));
        }
    }

    /// A resumed job must see the same random numbers, even after an upgrade of `rand`.
    #[test]
    fn the_streams_are_those_of_earlier_releases() {
        let mut slots = slots(1);
        let order: Vec<_> =
            indices().take(8).map(|(step, slot)| slots.examples(step, slot)[0].image).collect();
        let randomness = slots.examples(1, 0)[0].randomness;
        let values = (randomness.below(Purpose::Timestep, 1000), randomness.normal(Purpose::Noise, 2));
        assert_eq!((order, values), (vec![1, 0, 0, 2, 2, 1, 0, 0], (152, vec![0.08756335, 0.09177128])));
    }
}
