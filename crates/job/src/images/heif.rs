//! Decodes HEIC and AVIF. Both are HEIF files (ISO/IEC 23008-12): a graph of items, whose leaves are HEVC or
//! AV1 frames. A phone's photo is a grid of such frames, which is then cropped, rotated and mirrored.

use moxcms::ColorProfile;
use oxideav_heif::compose::{GridCanvas, apply_transforms_owned, attach_alpha};
use oxideav_heif::derived::{ImageKind, ImageNode, build_primary_graph};
use oxideav_heif::error::HeifError;
use oxideav_heif::file::HeifFile;
use oxideav_heif::image::HeifFrame;
use oxideav_heif::props::Colr;
use oxideav_heif::rgb::planes_to_rgb8;

use super::{ColourModel, DecodeError, RawPixels, check_dimensions, video_frames};

const HEVC: [u8; 4] = *b"hvc1";
const AV1: [u8; 4] = *b"av01";
/// Code points of ITU-T H.273.
const DISPLAY_P3: u16 = 12;
const BT_2020: u16 = 9;
const HDR_TRANSFERS: [u16; 2] = [16, 18];

impl From<HeifError> for DecodeError {
    fn from(error: HeifError) -> Self {
        match error {
            HeifError::Unsupported(what) => Self::Unreadable(format!("an unusual variant ({what})")),
            other => Self::damaged(other),
        }
    }
}

pub(super) fn read(bytes: &[u8]) -> Result<RawPixels, DecodeError> {
    let file = HeifFile::parse_borrowed(bytes)?;
    if file.has_moov() {
        return Err(DecodeError::Animated);
    }
    let mut primary = &build_primary_graph(&file)?;
    // A gain map only brightens its base image on an HDR screen.
    if let (ImageKind::ToneMap(_), Some(base)) = (&primary.kind, primary.inputs.first()) {
        primary = base;
    }
    let (frame, in_stream) = decode_item(&file, primary)?;
    // A grid may leave its colour properties to its tiles.
    let properties = || [primary].into_iter().chain(primary.inputs.first()).map(|node| &node.properties);
    let coding = properties().find_map(|own| own.nclx()).unwrap_or(&in_stream);
    let profile = match (properties().find_map(|own| own.icc_profile()), coding) {
        (_, Colr::Nclx { transfer, .. }) if HDR_TRANSFERS.contains(transfer) => {
            return Err(DecodeError::Unreadable("an HDR image".into()));
        }
        (Some(profile), _) => Some(profile.to_vec()),
        (_, Colr::Nclx { primaries: DISPLAY_P3, .. }) => ColorProfile::new_display_p3().encode().ok(),
        (_, Colr::Nclx { primaries: BT_2020, .. }) => ColorProfile::new_bt2020().encode().ok(),
        _ => None,
    };
    let HeifFrame { width, height, format, planes } = frame;
    let mut values = planes_to_rgb8(width, height, format, &planes, Some(coding), format.has_alpha)?;
    if format.has_alpha && primary.premultiplied_alpha {
        for [red, green, blue, alpha] in values.as_chunks_mut().0 {
            for value in [red, green, blue] {
                *value = (u32::from(*value) * 255 / u32::from(*alpha).max(1)).min(255) as u8;
            }
        }
    }
    // The file's own transforms have made the image upright. Its EXIF orientation only repeats them.
    Ok(RawPixels {
        width,
        height,
        colour_model: ColourModel::Rgb,
        has_alpha: format.has_alpha,
        values,
        profile,
        orientation: None,
    })
}

/// Returns the item's pixels, and the colour coding that its bitstream declares.
fn decode_item(file: &HeifFile<&[u8]>, node: &ImageNode) -> Result<(HeifFrame, Colr), DecodeError> {
    let (width, height) = node.reconstructed_size()?;
    check_dimensions(width, height)?;
    let (mut frame, coding) = match (&node.kind, node.properties.hvcc(), &node.inputs[..]) {
        (ImageKind::Coded(HEVC), Some(config), _) => {
            video_frames::hevc(config, &file.item_data(node.item.id)?)?
        }
        (ImageKind::Coded(AV1), ..) => video_frames::av1(file.item_data_owned(node.item.id)?)?,
        (ImageKind::Identity, _, [input]) => decode_item(file, input)?,
        (ImageKind::Grid(grid), _, tiles) => {
            check_dimensions(grid.output_width, grid.output_height)?;
            let (mut canvas, mut coding) = (GridCanvas::new(grid), None);
            for (position, tile) in tiles.iter().enumerate() {
                let (frame, own) = decode_item(file, tile)?;
                canvas.place(position, &frame)?;
                coding = Some(own);
            }
            (canvas.finish()?, coding.ok_or(DecodeError::damaged("it has no tiles"))?)
        }
        _ => return Err(DecodeError::Unreadable("an unusual variant of HEIF".into())),
    };
    if (frame.width, frame.height) != (width, height) {
        frame = oxideav_heif::compose::crop(&frame, 0, 0, width, height)?;
    }
    let (width, height) = node.output_size()?;
    check_dimensions(width, height)?;
    frame = apply_transforms_owned(frame, node.properties.transformative(), false)?;
    if let Some(alpha) = &node.alpha {
        frame = attach_alpha(&frame, &decode_item(file, alpha)?.0)?;
    }
    Ok((frame, coding))
}
