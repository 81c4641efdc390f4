//! Decodes JPEG with zune-jpeg directly. The `image` crate fills a truncated file with grey, and converts
//! CMYK before its profile can be applied.

use image::metadata::Orientation;
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::JpegDecoder;

use super::{ColourModel, DecodeError, RawPixels, check_dimensions};

pub(super) fn read(bytes: &[u8]) -> Result<RawPixels, DecodeError> {
    // Strict mode would refuse the stray bytes that many cameras leave between segments.
    let options =
        DecoderOptions::default().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    let damaged = |error: zune_jpeg::errors::DecodeErrors| {
        if error.is_recoverable_eof() {
            DecodeError::damaged("it is cut short")
        } else {
            DecodeError::damaged(error)
        }
    };
    decoder.decode_headers().map_err(damaged)?;
    let (width, height) = decoder.info().map_or((0, 0), |info| (info.width.into(), info.height.into()));
    check_dimensions(width, height)?;
    let (colour_model, space) = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => (ColourModel::Grey, ColorSpace::Luma),
        Some(ColorSpace::CMYK | ColorSpace::YCCK) => (ColourModel::Cmyk, ColorSpace::CMYK),
        _ => (ColourModel::Rgb, ColorSpace::RGB),
    };
    decoder.set_options(options.jpeg_set_out_colorspace(space));
    // Only incremental mode reports a truncated file as an error.
    decoder.set_incremental_mode(true);
    let mut values = decoder.decode().map_err(damaged)?;
    if colour_model == ColourModel::Cmyk {
        // JPEG files follow Adobe in storing 255 for no ink.
        values.iter_mut().for_each(|value| *value = !*value);
    }
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok(RawPixels {
        width,
        height,
        colour_model,
        has_alpha: false,
        values,
        profile: decoder.icc_profile(),
        orientation,
    })
}
