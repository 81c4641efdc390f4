//! Decodes image files to the pixels that are trained on.

mod colour;
mod format;
mod frame;
mod heif;
mod jpeg;
#[cfg(test)]
pub(crate) mod tests;
mod tiff;
mod video_frames;

use std::fmt::Display;
use std::io::Cursor;

use colour::{ColourModel, RawPixels};
pub use format::Format;
pub use frame::{Frame, View};
use image::codecs::{
    bmp::BmpDecoder, gif::GifDecoder, jpeg::JpegEncoder, png::PngDecoder, webp::WebPDecoder,
};
use image::{
    AnimationDecoder, DynamicImage, GrayImage, ImageDecoder, ImageError, Limits, Luma, Rgb, RgbImage,
};

use crate::settings::Size;

/// This is well above the size of a 200-megapixel phone's photos.
const MAX_PIXELS: u64 = 300_000_000;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("it is not a JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF image; convert it or move it away")]
    UnknownFormat,
    #[error("it is {0}, which coord cannot read; save it as JPEG or PNG, or move it away")]
    Unreadable(String),
    #[error("it is an animation, or has several pages; save one of them, or move it away")]
    Animated,
    #[error("it has {0}x{1} pixels, and an image has from 1 to {MAX_PIXELS}; scale it down")]
    Dimensions(u32, u32),
    #[error("it is damaged ({0}); replace it or move it away")]
    Damaged(String),
}

impl DecodeError {
    fn damaged(cause: impl Display) -> Self {
        Self::Damaged(cause.to_string().trim().replace('\n', " "))
    }
}

impl From<ImageError> for DecodeError {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Unsupported(error) => Self::Unreadable(format!("an unusual variant ({error})")),
            other => Self::damaged(other),
        }
    }
}

/// A decoded image, upright and in sRGB.
pub struct Decoded {
    colours: RgbImage,
    opacity: Option<GrayImage>,
    /// The file has an unusable colour profile, so its colours were not converted.
    pub has_bad_profile: bool,
    /// The file is a JPEG without its end marker, but with every pixel.
    pub lacks_end_marker: bool,
}

/// Decodes an image in the format that its content shows.
pub fn decode(bytes: &[u8]) -> Result<Decoded, DecodeError> {
    let mut lacks_end_marker = false;
    let samples = match Format::of(bytes).ok_or(DecodeError::UnknownFormat)? {
        Format::Jpeg => {
            let pixels;
            (pixels, lacks_end_marker) = jpeg::read(bytes)?;
            pixels
        }
        Format::Tiff => tiff::read(bytes)?,
        Format::Png => {
            let mut limits = Limits::no_limits();
            limits.max_alloc = Some(8 * MAX_PIXELS);
            let decoder = PngDecoder::with_limits(Cursor::new(bytes), limits)?;
            read_still(decoder.is_apng()?, decoder)?
        }
        Format::Webp => {
            let decoder = WebPDecoder::new(Cursor::new(bytes))?;
            read_still(decoder.has_animation(), decoder)?
        }
        Format::Heif => heif::read(bytes)?,
        Format::Gif => {
            let decoder = GifDecoder::new(Cursor::new(bytes))?;
            let still = read_still(false, decoder)?;
            if GifDecoder::new(Cursor::new(bytes))?.into_frames().nth(1).is_some_and(|second| second.is_ok())
            {
                return Err(DecodeError::Animated);
            }
            still
        }
        Format::Bmp => read_still(false, BmpDecoder::new(Cursor::new(bytes))?)?,
        Format::Other(name) => return Err(DecodeError::Unreadable(name.into())),
    };
    let decoded =
        samples.into_srgb().ok_or_else(|| DecodeError::damaged("it has fewer pixels than it claims"))?;
    Ok(Decoded { lacks_end_marker, ..decoded })
}

fn check_dimensions(width: u32, height: u32) -> Result<(), DecodeError> {
    let is_valid = (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height)));
    is_valid.then_some(()).ok_or(DecodeError::Dimensions(width, height))
}

fn read_still(is_animated: bool, mut decoder: impl ImageDecoder) -> Result<RawPixels, DecodeError> {
    if is_animated {
        return Err(DecodeError::Animated);
    }
    let ((width, height), kind) = (decoder.dimensions(), decoder.color_type());
    check_dimensions(width, height)?;
    let profile = decoder.icc_profile().ok().flatten();
    let orientation = decoder.orientation().ok();
    let image = DynamicImage::from_decoder(decoder)?;
    let (colour_model, values) = match (kind.has_color(), kind.has_alpha()) {
        (true, true) => (ColourModel::Rgb, image.into_rgba8().into_raw()),
        (true, false) => (ColourModel::Rgb, image.into_rgb8().into_raw()),
        (false, true) => (ColourModel::Grey, image.into_luma_alpha8().into_raw()),
        (false, false) => (ColourModel::Grey, image.into_luma8().into_raw()),
    };
    Ok(RawPixels { width, height, colour_model, has_alpha: kind.has_alpha(), values, profile, orientation })
}

/// Scales an image down until no side is longer than `side`.
pub fn shrink(image: RgbImage, side: u32) -> Result<RgbImage, DecodeError> {
    let (width, height) = image.dimensions();
    if width.max(height) <= side {
        return Ok(image);
    }
    let scale = |own: u32| (u64::from(own) * u64::from(side) / u64::from(width.max(height))).max(1) as u32;
    let size = Size { width: scale(width), height: scale(height) };
    let frame = Frame { scaled: (size.width, size.height), size };
    frame.cut(&image, frame.centre())
}

/// A JPEG of an image file, upright and at most `side` pixels long. It has none of the file's metadata.
pub fn small_jpeg(bytes: &[u8], side: u32) -> Result<Vec<u8>, DecodeError> {
    let mut jpeg = Vec::new();
    shrink(decode(bytes)?.over_white(), side)?
        .write_with_encoder(JpegEncoder::new_with_quality(&mut jpeg, 88))?;
    Ok(jpeg)
}

impl Decoded {
    pub fn dimensions(&self) -> (u32, u32) {
        self.colours.dimensions()
    }

    /// The mean colour in each cell of a 4x4 grid, to tell whether two files
    /// show the same photo.
    pub fn fingerprint(&self) -> [u8; 48] {
        let (width, height) = self.dimensions();
        std::array::from_fn(|at| {
            let (cell, channel) = (at as u32 / 3, at % 3);
            let along =
                |cell: u32, step: u32, side: u32| (u64::from(8 * cell + step) * u64::from(side) / 32) as u32;
            let point = |step: u32| {
                self.colours[(along(cell % 4, step % 8, width), along(cell / 4, step / 8, height))][channel]
            };
            ((0..64).map(point).map(u32::from).sum::<u32>() / 64) as u8
        })
    }

    pub fn is_opaque(&self) -> bool {
        self.opacity.as_ref().is_none_or(|opacity| opacity.iter().all(|&alpha| alpha == 255))
    }

    pub fn over_white(mut self) -> RgbImage {
        for (pixel, &Luma([alpha])) in
            self.colours.pixels_mut().zip(self.opacity.iter().flat_map(GrayImage::pixels))
        {
            let alpha = u32::from(alpha);
            pixel.0 =
                pixel.0.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
        }
        self.colours
    }

    /// Each pixel's loss weight, as grey: the alpha of a training image if `is_own`, and otherwise the
    /// brightness of a separate mask.
    pub fn into_mask(self, is_own: bool) -> RgbImage {
        let (width, height) = self.dimensions();
        RgbImage::from_fn(width, height, |x, y| {
            let alpha = self.opacity.as_ref().map_or(255, |opacity| opacity[(x, y)].0[0]);
            let brightness = self.colours[(x, y)].0.into_iter().max().unwrap_or(0);
            Rgb([if is_own { alpha } else { brightness.min(alpha) }; 3])
        })
    }
}
