//! From a picture file to the pixels that are trained on.

use std::io::Cursor;

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, Rgb, RgbImage};

use crate::settings::Size;

/// Well above a 200-megapixel phone.
const MAX_PIXELS: u64 = 300_000_000;

#[derive(Debug, thiserror::Error)]
pub enum PictureError {
    #[error("it is not a JPEG, PNG, WebP, BMP or TIFF picture; convert it or move it away")]
    UnknownFormat,
    #[error("it has {0}x{1} pixels, and a picture has from 1 to {MAX_PIXELS}; scale it down")]
    Extent(u32, u32),
    #[error("it is damaged ({0}); replace it or move it away")]
    Damaged(String),
}

impl From<ImageError> for PictureError {
    fn from(error: ImageError) -> Self {
        match error {
            ImageError::Unsupported(_) => Self::UnknownFormat,
            other => Self::Damaged(other.to_string().trim().replace('\n', " ")),
        }
    }
}

/// Decodes a picture by its content, turns it upright, and lays any transparency over white.
pub fn decode(bytes: &[u8]) -> Result<RgbImage, PictureError> {
    upright(bytes).map(over_white)
}

/// How much each pixel counts, in grey: by a picture's own opacity, or by a separate one's brightness.
pub fn decode_mask(bytes: &[u8], is_own: bool) -> Result<RgbImage, PictureError> {
    let picture = upright(bytes)?.into_luma_alpha8();
    Ok(RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [brightness, alpha] = picture.get_pixel(x, y).0;
        Rgb([if is_own { alpha } else { brightness.min(alpha) }; 3])
    }))
}

fn upright(bytes: &[u8]) -> Result<DynamicImage, PictureError> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), image::guess_format(bytes)?);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(8 * MAX_PIXELS);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(PictureError::Extent(width, height));
    }
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    Ok(picture)
}

fn over_white(picture: DynamicImage) -> RgbImage {
    if !picture.color().has_alpha() {
        return picture.into_rgb8();
    }
    let picture = picture.into_rgba8();
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [red, green, blue, alpha] = picture.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}

/// The largest centred part of a picture that has the shape of `size`, scaled to it.
pub fn fit(picture: &RgbImage, size: Size) -> RgbImage {
    let (width, height) = picture.dimensions();
    let zoom = f64::min(f64::from(width) / f64::from(size.width), f64::from(height) / f64::from(size.height));
    let part = |side: u32, whole: u32| ((f64::from(side) * zoom).round() as u32).clamp(1, whole);
    let (part_width, part_height) = (part(size.width, width), part(size.height, height));
    let part = imageops::crop_imm(
        picture,
        (width - part_width) / 2,
        (height - part_height) / 2,
        part_width,
        part_height,
    );
    imageops::resize(&*part, size.width, size.height, FilterType::Lanczos3)
}

#[cfg(test)]
pub(crate) mod tests {
    use image::codecs::png::PngEncoder;
    use image::{ImageEncoder, ImageFormat, Rgba, RgbaImage};

    use super::*;

    pub fn png(picture: impl Into<DynamicImage>) -> Vec<u8> {
        let mut bytes = Cursor::new(Vec::new());
        picture.into().write_to(&mut bytes, ImageFormat::Png).unwrap();
        bytes.into_inner()
    }

    #[test]
    fn transparency_lies_over_white() {
        let picture = RgbaImage::from_fn(2, 1, |x, _| Rgba([0, 0, 0, if x == 0 { 0 } else { 128 }]));
        assert_eq!(decode(&png(picture)).unwrap().into_raw(), [255, 255, 255, 127, 127, 127]);
    }

    #[test]
    fn a_phones_sideways_picture_is_turned_upright() {
        let rotate_90_clockwise = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
        let mut bytes = Vec::new();
        let mut encoder = PngEncoder::new(&mut bytes);
        encoder.set_exif_metadata(rotate_90_clockwise.to_vec()).unwrap();
        encoder.write_image(&[1, 1, 1, 2, 2, 2], 2, 1, image::ExtendedColorType::Rgb8).unwrap();
        let upright = decode(&bytes).unwrap();
        assert_eq!((upright.dimensions(), upright.get_pixel(0, 0).0), ((1, 2), [1, 1, 1]));
    }

    #[test]
    fn fitting_keeps_the_middle_without_stretching() {
        let stripes =
            RgbImage::from_fn(120, 40, |x, _| Rgb([if (40..80).contains(&x) { 200 } else { 0 }; 3]));
        let fitted = fit(&stripes, Size { width: 16, height: 16 });
        assert_eq!(fitted, RgbImage::from_pixel(16, 16, Rgb([200; 3])));
        assert_eq!(fit(&RgbImage::new(500, 1), Size { width: 16, height: 64 }).dimensions(), (16, 64));
    }
}
