//! Decodes the single HEVC or AV1 frame of a HEIF item. Each also returns the colour coding that it declares.

use hpvcd::{ChromaFormat, SampleBuf, VideoDecoder};
use oxideav_heif::hvcc::{HevcConfig, split_length_prefixed};
use oxideav_heif::image::{Chroma, HeifFrame, HeifPixelFormat, Plane};
use oxideav_heif::props::Colr;
use re_rav1d::{PixelLayout, PlanarImageComponent};

use super::{DecodeError, MAX_PIXELS};

pub(super) fn hevc(config: &HevcConfig, data: &[u8]) -> Result<(HeifFrame, Colr), DecodeError> {
    // The decoder takes the byte stream of H.265 Annex B, with the parameter sets first.
    let parameter_sets = config.arrays.iter().flat_map(|array| &array.nal_units).map(Vec::as_slice);
    let units = parameter_sets.chain(split_length_prefixed(data, config.length_size)?);
    let stream = Vec::from_iter(units.flat_map(|unit| [&[0, 0, 0, 1], unit])).concat();
    let decode = || {
        VideoDecoder::with_threads(1)
            .decode_all(&stream)
            .map(|frames| frames.first().map(|frame| (frame.to_yuv(), frame.color())))
    };
    let decoded =
        std::panic::catch_unwind(decode).map_err(|_| DecodeError::damaged("its HEVC data is invalid"))?;
    let (yuv, coding) =
        decoded.map_err(DecodeError::damaged)?.ok_or(DecodeError::damaged("it has no frame"))?;
    let chroma = match yuv.chroma {
        ChromaFormat::Monochrome => Chroma::Mono,
        ChromaFormat::Yuv420 => Chroma::Yuv420,
        ChromaFormat::Yuv422 => Chroma::Yuv422,
        ChromaFormat::Yuv444 => Chroma::Yuv444,
    };
    let plane = |(samples, width)| match samples {
        SampleBuf::U8(bytes) => Plane::new(width, bytes),
        SampleBuf::U16(words) => {
            Plane::new(2 * width, words.into_iter().flat_map(u16::to_le_bytes).collect())
        }
    };
    let planes = [(yuv.y, yuv.width), (yuv.cb, yuv.chroma_width), (yuv.cr, yuv.chroma_width)];
    let planes = planes.into_iter().take(chroma.colour_planes()).map(plane).collect();
    let format = HeifPixelFormat::new(chroma, yuv.bit_depth, false)?;
    let frame = HeifFrame { width: yuv.width as u32, height: yuv.height as u32, format, planes };
    frame.validate()?;
    let (primaries, transfer, matrix) =
        (coding.primaries as u16, coding.transfer as u16, coding.matrix as u16);
    Ok((frame, Colr::Nclx { primaries, transfer, matrix, full_range: coding.full_range }))
}

pub(super) fn av1(data: Vec<u8>) -> Result<(HeifFrame, Colr), DecodeError> {
    let invalid = |_| DecodeError::damaged("its AV1 data is invalid");
    if data.is_empty() {
        return Err(DecodeError::damaged("it has no frame"));
    }
    let mut settings = re_rav1d::Settings::new();
    settings.set_n_threads(1);
    settings.set_all_layers(false);
    settings.set_frame_size_limit(MAX_PIXELS as u32);
    let mut decoder = re_rav1d::Decoder::with_settings(&settings).map_err(invalid)?;
    decoder.send_data(data, None, None, None).map_err(invalid)?;
    let picture = decoder.get_picture().map_err(invalid)?;
    let chroma = match picture.pixel_layout() {
        PixelLayout::I400 => Chroma::Mono,
        PixelLayout::I420 => Chroma::Yuv420,
        PixelLayout::I422 => Chroma::Yuv422,
        PixelLayout::I444 => Chroma::Yuv444,
    };
    let components = [PlanarImageComponent::Y, PlanarImageComponent::U, PlanarImageComponent::V];
    let plane = |component| Plane::new(picture.stride(component) as usize, picture.plane(component).to_vec());
    let planes = components.into_iter().take(chroma.colour_planes()).map(plane).collect();
    let format = HeifPixelFormat::new(chroma, picture.bit_depth() as u8, false)?;
    let frame = HeifFrame { width: picture.width(), height: picture.height(), format, planes };
    frame.validate()?;
    let coding = Colr::Nclx {
        primaries: picture.color_primaries() as u16,
        transfer: picture.transfer_characteristic() as u16,
        matrix: picture.matrix_coefficients() as u16,
        full_range: picture.color_range() == re_rav1d::pixel::YUVRange::Full,
    };
    Ok((frame, coding))
}
