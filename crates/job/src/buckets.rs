//! Aspect ratio bucketing as in kohya's sd-scripts, which chooses the size that each image is trained at.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::images::Frame;
use crate::settings::{Count, Size};

const MIN_SIDE: u32 = 16;
const MAX_SIDE: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Buckets {
    /// The shortest side.
    /// Default: half the resolution.
    pub min: Option<Count<MIN_SIDE, MAX_SIDE>>,
    /// The longest side.
    /// Default: twice the resolution.
    pub max: Option<Count<MIN_SIDE, MAX_SIDE>>,
    /// Sides are multiples of this.
    pub step: Count<8, 1024>,
    /// `false` leaves small images at their size, and ignores `min` and `max`.
    pub upscale: bool,
}

impl Default for Buckets {
    fn default() -> Self {
        Self { min: None, max: None, step: Count::of::<64>(), upscale: true }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum BucketError {
    #[error("in [buckets], `step` must be a multiple of 8, and at most the resolution, {0}")]
    Step(Size),
    #[error("in [buckets], the resolution, {0}, must lie between `min` and `max`")]
    Range(Size),
}

/// Chooses each image's bucket, and how the image is scaled to fill it.
pub enum BucketSelector {
    Nearest(Vec<Size>),
    NoUpscale { area: f64, step: u32 },
}

impl BucketSelector {
    pub fn new(resolution: Size, buckets: Option<Buckets>) -> Result<Self, BucketError> {
        let Some(Buckets { min, max, step, upscale }) = buckets else {
            return Ok(Self::Nearest(vec![resolution]));
        };
        let (step, area) = (step.get(), resolution.width * resolution.height);
        let (short, long) =
            (resolution.width.min(resolution.height), resolution.width.max(resolution.height));
        let round_down = |side: u32| side - side % step;
        if step % 8 != 0 || step > short {
            return Err(BucketError::Step(resolution));
        } else if !upscale {
            return Ok(Self::NoUpscale { area: area.into(), step });
        }
        let min = round_down(min.map_or(short / 2, Count::get)).max(MIN_SIDE.next_multiple_of(step));
        let max = max.map_or(2 * long, Count::get).next_multiple_of(step).min(round_down(MAX_SIDE));
        if min > short || max < round_down(long) {
            return Err(BucketError::Range(resolution));
        }
        let side = round_down(area.isqrt());
        let pairs =
            (min..=max).step_by(step as usize).map(|width| (width, round_down(area / width).min(max)));
        let both_ways = pairs.filter(|&(_, height)| height >= min).flat_map(|(a, b)| [(a, b), (b, a)]);
        let mut sizes: Vec<_> =
            both_ways.chain([(side, side)]).map(|(width, height)| Size { width, height }).collect();
        sizes.sort();
        sizes.dedup();
        Ok(Self::Nearest(sizes))
    }

    pub fn frame(&self, (width, height): (u32, u32)) -> Frame {
        let (own, aspect) = (Size { width, height }, f64::from(width) / f64::from(height));
        let aspect_error = |width: f64, height: f64| (width / height - aspect).abs();
        match *self {
            Self::Nearest(ref sizes) => {
                let cost = |size: &Size| {
                    if *size == own { -1.0 } else { aspect_error(size.width.into(), size.height.into()) }
                };
                let nearest = sizes.iter().copied().min_by(|a, b| cost(a).total_cmp(&cost(b)));
                Frame::covering((width, height), nearest.unwrap_or(own))
            }
            Self::NoUpscale { area, step } => {
                let round_down = |side: u32| side - side % step;
                let snap = |side: f64| f64::from(round_down(side.round() as u32));
                let (across, up) = (snap((area * aspect).sqrt()), snap((area / aspect).sqrt()));
                let scaled = if f64::from(width) * f64::from(height) <= area {
                    (width, height)
                } else if aspect_error(across, snap(across / aspect)) < aspect_error(snap(up * aspect), up) {
                    (across as u32, (across / aspect).round() as u32)
                } else {
                    ((up * aspect).round() as u32, up as u32)
                };
                let (size, min_side) = (
                    Size { width: round_down(scaled.0), height: round_down(scaled.1) },
                    MIN_SIDE.next_multiple_of(step),
                );
                if [size.width, size.height].iter().all(|side| (min_side..=MAX_SIDE).contains(side)) {
                    return Frame { scaled, size };
                }
                // kohya's trainer divides by zero on so thin an image. Here its short side becomes one bucket
                // step.
                let long = round_down(
                    (f64::from(width.max(height)).min(area / f64::from(min_side)) as u32).min(MAX_SIDE),
                )
                .max(min_side);
                let size = if width > height {
                    Size { width: long, height: min_side }
                } else {
                    Size { width: min_side, height: long }
                };
                Frame::covering((width, height), size)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use image::RgbImage;
    use proptest::prelude::*;

    use super::*;
    use crate::Crop;

    fn selector(side: u32, step: u32, upscale: bool) -> BucketSelector {
        let buckets = Buckets {
            min: Count::new(256.min(side)),
            max: Count::new(2 * side),
            step: Count::new(step).unwrap(),
            upscale,
        };
        BucketSelector::new(Size { width: side, height: side }, Some(buckets)).unwrap()
    }

    #[test]
    fn the_buckets_are_kohyas() {
        let table = [
            ((4032, 3024), "576x448 (597, 448) 512x384 1152x896 (1195, 896) 1088x832"),
            ((1920, 1080), "640x384 (683, 384) 640x384 1344x768 (1365, 768) 1344x768"),
            ((1000, 1500), "384x640 (427, 640) 384x576 832x1216 (832, 1248) 832x1216"),
            ((300, 200), "640x384 (640, 427) 256x192 1216x832 (1248, 832) 256x192"),
        ];
        for (image, expected) in table {
            let columns = [512, 1024].map(|side| {
                let [default, small] = [true, false].map(|upscale| selector(side, 64, upscale).frame(image));
                format!("{} {:?} {}", default.size, default.scaled, small.size)
            });
            assert_eq!(columns.join(" "), expected);
        }
        let count = |side| {
            if let BucketSelector::Nearest(sizes) = selector(side, 64, true) { sizes.len() } else { 0 }
        };
        assert_eq!([count(512), count(1024)], [17, 41]);
    }

    #[test]
    fn a_banner_gets_the_thinnest_bucket() {
        assert_eq!(selector(512, 64, false).frame((500, 40)).size.to_string(), "448x64");
        assert_eq!(selector(512, 64, true).frame((500, 40)).size.to_string(), "1024x256");
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]

        #[test]
        fn any_image_gets_a_frame_that_it_covers(
            width in prop_oneof![1..80_u32, 1..3000_u32],
            height in prop_oneof![1..80_u32, 1..3000_u32],
            side in 1..5_u32,
            step in prop::sample::select(&[8, 32, 64]),
            upscale: bool,
        ) {
            let frame = selector(64 * side, step, upscale).frame((width, height));
            let Frame { scaled, size } = frame;
            prop_assert!(size.width % step == 0 && size.height % step == 0 && size.width.min(size.height) >= MIN_SIDE);
            prop_assert!(scaled.0 >= size.width && scaled.1 >= size.height);
            prop_assert!(f64::from(size.width * size.height) <= 1.05 * f64::from(64 * side).powi(2));
            let stretch = f64::from(scaled.0) * f64::from(height) / f64::from(scaled.1) / f64::from(width);
            prop_assert!((stretch - 1.0).abs() < 0.04);
            let is_thin = size.width.min(size.height) == step.max(MIN_SIDE);
            prop_assert!(upscale || is_thin || scaled.0 <= width && scaled.1 <= height);
            for view in frame.views(Crop::Random, false).into_iter().take(3) {
                prop_assert!(frame.cut(&RgbImage::new(width, height), view).is_ok());
            }
        }
    }
}
