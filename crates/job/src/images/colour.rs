//! Converts decoded pixels to upright sRGB.

use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, RgbImage};
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};

use super::Decoded;

/// Each variant's value is its number of channels.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Inks {
    Grey = 1,
    Rgb = 3,
    /// 255 is full ink.
    Cmyk = 4,
}

pub(super) struct Samples {
    pub width: u32,
    pub height: u32,
    pub inks: Inks,
    /// Whether an alpha value follows each pixel's colours. The colours are not premultiplied.
    pub has_alpha: bool,
    pub values: Vec<u8>,
    pub profile: Option<Vec<u8>>,
    pub orientation: Option<Orientation>,
}

impl Samples {
    pub fn develop(self) -> Option<Decoded> {
        let Self { width, height, inks, has_alpha, mut values, profile, orientation } = self;
        let (count, mut opacity) = (inks as usize, None);
        if has_alpha {
            let pixels = values.chunks_exact(count + 1);
            opacity =
                Some(GrayImage::from_raw(width, height, pixels.clone().map(|pixel| pixel[count]).collect())?);
            values = pixels.flat_map(|pixel| &pixel[..count]).copied().collect();
        }
        let converted = profile.map(|profile| by_profile(&profile, inks, &values));
        let has_bad_profile = matches!(converted, Some(None));
        let rgb = match converted.flatten() {
            Some(Conversion::Done(rgb)) => rgb,
            _ => plainly(inks, values),
        };
        let upright = |mut image: DynamicImage| {
            image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
            image
        };
        Some(Decoded {
            colours: upright(RgbImage::from_raw(width, height, rgb)?.into()).into_rgb8(),
            opacity: opacity.map(|opacity| upright(opacity.into()).into_luma8()),
            has_bad_profile,
        })
    }
}

/// Converts to RGB without a colour profile.
fn plainly(inks: Inks, values: Vec<u8>) -> Vec<u8> {
    let paper = |ink: u8, black: u8| ((u32::from(255 - ink) * u32::from(255 - black) + 127) / 255) as u8;
    match inks {
        Inks::Rgb => values,
        Inks::Grey => values.into_iter().flat_map(|grey| [grey; 3]).collect(),
        Inks::Cmyk => {
            values.as_chunks().0.iter().flat_map(|&[c, m, y, k]| [c, m, y].map(|ink| paper(ink, k))).collect()
        }
    }
}

enum Conversion {
    Needless,
    Done(Vec<u8>),
}

/// Returns `None` if the ICC profile is unusable.
fn by_profile(profile: &[u8], inks: Inks, values: &[u8]) -> Option<Conversion> {
    let profile = ColorProfile::new_from_slice(profile).ok()?;
    let (layout, inks, widened) = match (profile.color_space, inks) {
        (DataColorSpace::Gray, Inks::Grey) => (Layout::Gray, inks, None),
        // Editors keep a colour profile when they save in grey.
        (DataColorSpace::Rgb, Inks::Grey) => (Layout::Rgb, Inks::Rgb, Some(plainly(inks, values.into()))),
        (DataColorSpace::Rgb, Inks::Rgb) => (Layout::Rgb, inks, None),
        (DataColorSpace::Cmyk, Inks::Cmyk) => (Layout::Rgba, inks, None),
        _ => return None,
    };
    let transform = profile
        .create_transform_8bit(layout, &ColorProfile::new_srgb(), Layout::Rgb, TransformOptions::default())
        .ok()?;
    let convert = |values: &[u8]| {
        let mut rgb = vec![0; values.len() / inks as usize * 3];
        transform.transform(values, &mut rgb).ok().map(|()| rgb)
    };
    // The many sRGB profiles differ by rounding. Skipping them gives a tagged image the same pixels as an
    // untagged copy.
    let probe: Vec<u8> =
        (0..216).flat_map(|at| [at / 36, at / 6 % 6, at % 6].map(|level: u8| level * 51)).collect();
    let is_srgb = inks != Inks::Cmyk
        && convert(&probe)?.iter().zip(plainly(inks, probe)).all(|(ours, plain)| ours.abs_diff(plain) <= 3);
    if is_srgb {
        Some(Conversion::Needless)
    } else {
        convert(widened.as_deref().unwrap_or(values)).map(Conversion::Done)
    }
}
