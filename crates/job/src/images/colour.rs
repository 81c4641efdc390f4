//! Converts decoded pixels to upright sRGB.

use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};

use super::Decoded;

/// Each variant's value is its number of channels.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ColourModel {
    Grey = 1,
    Rgb = 3,
    /// 255 is full ink.
    Cmyk = 4,
}

pub(super) struct RawPixels {
    pub width: u32,
    pub height: u32,
    pub colour_model: ColourModel,
    /// Whether an alpha value follows each pixel's colours. The colours are not premultiplied.
    pub has_alpha: bool,
    pub values: Vec<u8>,
    pub profile: Option<Vec<u8>>,
    pub orientation: Option<Orientation>,
}

impl RawPixels {
    pub fn into_srgb(self) -> Option<Decoded> {
        let Self { width, height, colour_model, has_alpha, mut values, profile, orientation } = self;
        let (count, mut opacity) = (colour_model as usize, None);
        if has_alpha {
            let pixels = values.chunks_exact(count + 1);
            opacity =
                Some(GrayImage::from_raw(width, height, pixels.clone().map(|pixel| pixel[count]).collect())?);
            values = pixels.flat_map(|pixel| &pixel[..count]).copied().collect();
        }
        let converted = profile.map(|profile| apply_profile(&profile, colour_model, &values));
        let has_bad_profile = matches!(converted, Some(None));
        let rgb = match converted.flatten() {
            Some(Conversion::Done(rgb)) => rgb,
            _ => to_rgb(colour_model, values),
        };
        let upright = |mut image: DynamicImage| {
            image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
            image
        };
        Some(Decoded {
            colours: upright(RgbImage::from_raw(width, height, rgb)?.into()).into_rgb8(),
            opacity: opacity.map(|opacity| upright(opacity.into()).into_luma8()),
            has_bad_profile,
            lacks_end_marker: false,
        })
    }
}

/// Converts to RGB without a colour profile.
fn to_rgb(colour_model: ColourModel, values: Vec<u8>) -> Vec<u8> {
    let paper = |ink: u8, black: u8| ((u32::from(255 - ink) * u32::from(255 - black) + 127) / 255) as u8;
    match colour_model {
        ColourModel::Rgb => values,
        ColourModel::Grey => values.into_iter().flat_map(|grey| [grey; 3]).collect(),
        ColourModel::Cmyk => {
            values.as_chunks().0.iter().flat_map(|&[c, m, y, k]| [c, m, y].map(|ink| paper(ink, k))).collect()
        }
    }
}

enum Conversion {
    AlreadySrgb,
    Done(Vec<u8>),
}

/// Returns `None` if the ICC profile is unusable.
fn apply_profile(profile: &[u8], colour_model: ColourModel, values: &[u8]) -> Option<Conversion> {
    let profile = ColorProfile::new_from_slice(profile).ok()?;
    let (layout, colour_model, widened) = match (profile.color_space, colour_model) {
        (DataColorSpace::Gray, ColourModel::Grey) => (Layout::Gray, colour_model, None),
        // Editors keep a colour profile when they save in grey.
        (DataColorSpace::Rgb, ColourModel::Grey) => {
            (Layout::Rgb, ColourModel::Rgb, Some(to_rgb(colour_model, values.into())))
        }
        (DataColorSpace::Rgb, ColourModel::Rgb) => (Layout::Rgb, colour_model, None),
        (DataColorSpace::Cmyk, ColourModel::Cmyk) => (Layout::Rgba, colour_model, None),
        _ => return None,
    };
    let transform = profile
        .create_transform_8bit(layout, &ColorProfile::new_srgb(), Layout::Rgb, TransformOptions::default())
        .ok()?;
    let convert = |values: &[u8]| {
        let mut rgb = vec![0; values.len() / colour_model as usize * 3];
        transform.transform(values, &mut rgb).ok().map(|()| rgb)
    };
    // The many sRGB profiles differ by rounding. Skipping them gives a tagged image the same pixels as an
    // untagged copy.
    let probe: Vec<u8> =
        (0..216).flat_map(|at| [at / 36, at / 6 % 6, at % 6].map(|level: u8| level * 51)).collect();
    let is_srgb = colour_model != ColourModel::Cmyk
        && convert(&probe)?
            .iter()
            .zip(to_rgb(colour_model, probe))
            .all(|(ours, plain)| ours.abs_diff(plain) <= 3);
    if is_srgb {
        Some(Conversion::AlreadySrgb)
    } else {
        convert(widened.as_deref().unwrap_or(values)).map(Conversion::Done)
    }
}
