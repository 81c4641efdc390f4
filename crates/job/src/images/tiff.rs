//! Decodes TIFF with the `tiff` crate directly. The `image` crate supports no palettes, grey with alpha,
//! premultiplied alpha or CMYK profiles.

use std::io::Cursor;

use image::metadata::Orientation;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::Tag;
use tiff::{ColorType, TiffError};

use super::{ColourModel, DecodeError, MAX_PIXELS, RawPixels, check_dimensions, format};

const DNG_VERSION: Tag = Tag::Unknown(50706);
const PALETTE: u16 = 3;
const PREMULTIPLIED: u16 = 1;

type Reader<'a> = Decoder<Cursor<&'a [u8]>>;

impl From<TiffError> for DecodeError {
    fn from(error: TiffError) -> Self {
        match error {
            TiffError::UnsupportedError(cause) => unusual(cause.to_string()),
            other => Self::damaged(other),
        }
    }
}

fn unusual(what: String) -> DecodeError {
    DecodeError::Unreadable(format!("an unusual TIFF ({what})"))
}

fn open(bytes: &[u8]) -> Result<Reader<'_>, TiffError> {
    let mut limits = Limits::default();
    (limits.decoding_buffer_size, limits.intermediate_buffer_size) =
        (8 * MAX_PIXELS as usize, 8 * MAX_PIXELS as usize);
    Ok(Decoder::new(Cursor::new(bytes))?.with_limits(limits))
}

fn number(reader: &mut Reader, tag: Tag) -> Option<u16> {
    reader.find_tag_unsigned_vec(tag).ok()??.first().copied()
}

fn is_thumbnail(reader: &mut Reader) -> bool {
    number(reader, Tag::NewSubfileType).is_some_and(|kind| kind & 1 == 1)
}

pub(super) fn read(bytes: &[u8]) -> Result<RawPixels, DecodeError> {
    let mut reader = open(bytes)?;
    // Most raw formats are TIFFs that begin with a thumbnail.
    if is_thumbnail(&mut reader) || reader.find_tag(DNG_VERSION)?.is_some() {
        return Err(DecodeError::Unreadable(format::RAW.into()));
    }
    let (width, height) = reader.dimensions()?;
    check_dimensions(width, height)?;
    let samples = if number(&mut reader, Tag::PhotometricInterpretation) == Some(PALETTE) {
        let palette = reader.get_tag_u16_vec(Tag::ColorMap)?;
        let grey = relabelled_as_grey(bytes).ok_or_else(|| unusual("a BigTIFF with a palette".into()))?;
        apply_palette(read_page(&mut open(&grey)?)?, &palette)
    } else {
        read_page(&mut reader)?
    };
    if reader.more_images() && reader.next_image().is_ok() && !is_thumbnail(&mut reader) {
        return Err(DecodeError::Animated);
    }
    Ok(samples)
}

fn read_page(reader: &mut Reader) -> Result<RawPixels, DecodeError> {
    let ((width, height), kind) = (reader.dimensions()?, reader.colortype()?);
    let (colour_model, has_alpha, bits) = match kind {
        ColorType::Gray(bits) => (ColourModel::Grey, false, bits),
        ColorType::GrayA(bits) | ColorType::Multiband { bit_depth: bits, num_samples: 2 } => {
            (ColourModel::Grey, true, bits)
        }
        ColorType::RGB(bits) | ColorType::YCbCr(bits) => (ColourModel::Rgb, false, bits),
        ColorType::RGBA(bits) => (ColourModel::Rgb, true, bits),
        ColorType::CMYK(bits) => (ColourModel::Cmyk, false, bits),
        ColorType::CMYKA(bits) => (ColourModel::Cmyk, true, bits),
        other => return Err(unusual(format!("{other:?}"))),
    };
    let (channels, pixels) =
        (colour_model as usize + usize::from(has_alpha), width as usize * height as usize);
    let mut stored = DecodingResult::U8(Vec::new());
    let planes = reader.read_image_to_buffer(&mut stored)?.planes;
    let mut values = match (stored, bits) {
        (DecodingResult::U8(values), 8) => values,
        (DecodingResult::U8(packed), 1 | 2 | 4) if planes == 1 => {
            unpack(&packed, bits.into(), width as usize * channels)
        }
        (DecodingResult::U16(values), 16) => {
            values.into_iter().map(|value| ((u32::from(value) + 128) / 257) as u8).collect()
        }
        (DecodingResult::F32(values), _) => {
            values.into_iter().map(|value| (value * 255.0).round() as u8).collect()
        }
        _ => return Err(unusual(format!("{kind:?}"))),
    };
    if values.len() < pixels * channels {
        return Err(unusual(format!("{kind:?} in {planes} planes")));
    }
    if planes > 1 {
        values = (0..pixels * channels).map(|at| values[at % channels * pixels + at / channels]).collect();
    }
    if matches!(kind, ColorType::YCbCr(_)) {
        values.as_chunks_mut().0.iter_mut().for_each(|pixel| *pixel = ycbcr_to_rgb(*pixel));
    }
    if has_alpha && number(reader, Tag::ExtraSamples) == Some(PREMULTIPLIED) {
        for (colours, alpha) in
            values.chunks_exact_mut(channels).map(|pixel| pixel.split_at_mut(channels - 1))
        {
            let alpha = u32::from(alpha[0]).max(1);
            colours
                .iter_mut()
                .for_each(|value| *value = ((u32::from(*value) * 255 + alpha / 2) / alpha).min(255) as u8);
        }
    }
    let orientation =
        number(reader, Tag::Orientation).and_then(|code| Orientation::from_exif(code.try_into().ok()?));
    Ok(RawPixels {
        width,
        height,
        colour_model,
        has_alpha,
        values,
        profile: reader.get_tag_u8_vec(Tag::IccProfile).ok(),
        orientation,
    })
}

/// Expands samples of 1, 2 or 4 bits to 8. Each row starts on a byte boundary.
fn unpack(packed: &[u8], bits: usize, in_a_row: usize) -> Vec<u8> {
    let most = (1 << bits) - 1;
    let value =
        move |row: &[u8], at: usize| (row[at * bits / 8] >> (8 - bits - at * bits % 8) & most) * (255 / most);
    packed
        .chunks_exact((in_a_row * bits).div_ceil(8))
        .flat_map(|row| (0..in_a_row).map(move |at| value(row, at)))
        .collect()
}

fn ycbcr_to_rgb([luma, blue, red]: [u8; 3]) -> [u8; 3] {
    let (luma, blue, red) = (f32::from(luma), f32::from(blue) - 128.0, f32::from(red) - 128.0);
    [luma + 1.402 * red, luma - 0.344_136 * blue - 0.714_136 * red, luma + 1.772 * blue]
        .map(|value| value.round() as u8)
}

/// A copy of the file that is labelled as grey. The decoder refuses a palette image, but reads the indices of
/// this copy.
fn relabelled_as_grey(bytes: &[u8]) -> Option<Vec<u8>> {
    let is_big_endian = bytes.starts_with(b"MM");
    let word = |at: usize, length: usize| {
        let (digits, push) =
            (bytes.get(at..at + length)?.iter(), |number, &digit| number << 8 | usize::from(digit));
        Some(if is_big_endian { digits.fold(0, push) } else { digits.rev().fold(0, push) })
    };
    let directory = word(4, 4).filter(|_| word(2, 2) == Some(42))?;
    let mut entries = (0..word(directory, 2)?).map(|entry| directory + 2 + 12 * entry);
    let entry =
        entries.find(|&entry| word(entry, 2) == Some(Tag::PhotometricInterpretation.to_u16().into()))?;
    let mut copy = bytes.to_vec();
    *copy.get_mut(entry + 8..entry + 12)?.iter_mut().find(|digit| u16::from(**digit) == PALETTE)? = 1;
    Some(copy)
}

/// Looks the indices up in a palette, which lists every red, then every green, then every blue.
fn apply_palette(indices: RawPixels, palette: &[u16]) -> RawPixels {
    let (colours, channels) = (palette.len() / 3, 1 + usize::from(indices.has_alpha));
    let colour = |pixel: &[u8]| {
        let index = usize::from(pixel[0]) * colours.saturating_sub(1) / 255;
        [0, 1, 2].map(|ink| palette.get(ink * colours + index).map_or(0, |value| (value >> 8) as u8))
    };
    let pixels = indices.values.chunks_exact(channels);
    let values = pixels.flat_map(|pixel| colour(pixel).into_iter().chain(pixel.get(1).copied())).collect();
    RawPixels { colour_model: ColourModel::Rgb, values, ..indices }
}
