//! Decodes JPEG with zune-jpeg directly. The `image` crate fills a truncated file with grey, and converts
//! CMYK before its profile can be applied.

use image::metadata::Orientation;
use zune_core::bytestream::ZCursor;
use zune_core::colorspace::ColorSpace;
use zune_core::options::DecoderOptions;
use zune_jpeg::JpegDecoder;

use super::{ColourModel, DecodeError, RawPixels, check_dimensions};

const END_MARKER: [u8; 2] = [0xff, 0xd9];
/// More than the largest group of blocks takes, so that one which is cut is decoded to its end.
const PADDING_BYTES: usize = 4096;

/// Also returns whether the file lacks its end marker, as some phones and messengers save it.
pub(super) fn read(bytes: &[u8]) -> Result<(RawPixels, bool), DecodeError> {
    let error = match read_whole(bytes, true) {
        Ok(pixels) => return Ok((pixels, false)),
        Err(error @ DecodeError::Damaged(_)) => error,
        Err(error) => return Err(error),
    };
    // The decoder makes up whatever a marker cuts off. So the file is ended in several ways, and has every pixel
    // only if none depends on what follows it. A cut just before a restart marker shows only once that is added.
    let body = bytes.strip_suffix(&END_MARKER[..1]).unwrap_or(bytes);
    let ended =
        |padding: &[u8], is_strict| read_whole(&[body, padding, &END_MARKER].concat(), is_strict).ok();
    let Some(pixels) = ended(&[], true).filter(|pixels| has_all_scans(body, pixels.colour_model)) else {
        return Err(error);
    };
    let restarts = Vec::from_iter((0xd0..0xd8).flat_map(|marker| [0xff, marker, 0x5a, 0x5a, 0x5a, 0x5a]));
    let mut others =
        [(&[0x5a; PADDING_BYTES][..], true), (&[0xa5; PADDING_BYTES], true), (&restarts, false)].into_iter();
    let is_whole = others.all(|(padding, is_strict)| {
        ended(padding, is_strict).is_some_and(|other| other.values == pixels.values)
    });
    if is_whole { Ok((pixels, true)) } else { Err(error) }
}

/// Whether the scans' headers (ITU-T T.81, B.2.3) reach the last bit of all 64 coefficients of every component.
/// A progressive file that is cut between two scans is otherwise only blurred.
fn has_all_scans(bytes: &[u8], colour_model: ColourModel) -> bool {
    const START_OF_SCAN: [u8; 2] = [0xff, 0xda];
    // The segments before the first scan are skipped, since one may hold a thumbnail.
    let mut rest = bytes.get(2..).unwrap_or_default();
    while let [0xff, marker, high, low, ..] = *rest
        && marker != START_OF_SCAN[1]
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    let finished = |at: usize| {
        let [_, _, components, header @ ..] = rest[at..].strip_prefix(&START_OF_SCAN)? else { return None };
        let &[first, last, bits] = header.get(2 * usize::from(*components)..)?.first_chunk()?;
        (bits & 0x0f == 0).then(|| usize::from(*components) * (first..=last).len())
    };
    (0..rest.len()).filter_map(finished).sum::<usize>() >= 64 * colour_model as usize
}

/// Unless `is_strict`, a truncated file and stray markers are accepted.
fn read_whole(bytes: &[u8], is_strict: bool) -> Result<RawPixels, DecodeError> {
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
    decoder.set_incremental_mode(is_strict);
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
