//! A contact sheet: one web page with each image as it will be trained on, and its caption.

use std::io::Cursor;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use coord_blobs::Blob;
use image::codecs::jpeg::JpegEncoder;
use image::{Pixel, RgbImage};
use rayon::prelude::*;

use crate::images::{self, Frame};
use crate::settings::Size;
use crate::{ImageRecord, Manifest, Randomness};

/// The most images in each section. A browser struggles with more.
const MAX_SHOWN: usize = 1000;
/// A thumbnail's longer side, in pixels.
const SIDE: u32 = 256;
const STYLE: &str = "body{font:14px system-ui,sans-serif;margin:24px;color-scheme:light dark}\
    section{display:grid;grid-template-columns:repeat(auto-fill,256px);gap:20px}figure{margin:0;overflow-wrap:anywhere}\
    figure div{height:256px;display:grid;place-items:center;background:#8882;margin-bottom:6px}small{display:block;opacity:.65}";

/// Renders the page. `locate` returns a blob's local path.
pub fn contact_sheet(manifest: &Manifest, locate: &(dyn Fn(&Blob) -> Option<PathBuf> + Sync)) -> String {
    let name = escape(manifest.name.as_str());
    let mut page = format!(
        "<!doctype html>\n<meta charset=utf-8><title>{name}</title><style>{STYLE}</style><h1>{name}</h1>\n"
    );
    let kinds = [
        ("Images", &manifest.images),
        ("Class images", &manifest.class_images),
        ("Held out", &manifest.validation_images),
    ];
    for (title, images) in
        kinds.into_iter().filter(|(_, images)| images.iter().any(|image| image.file.is_some()))
    {
        let shown: Vec<_> = images.iter().zip(0..).step_by(images.len().div_ceil(MAX_SHOWN)).collect();
        let figures: String =
            shown.par_iter().map(|&(image, index)| figure(manifest, image, index, locate)).collect();
        page +=
            &format!("<h2>{title}: {} of {}</h2><section>\n{figures}</section>\n", shown.len(), images.len());
    }
    page
}

fn figure(
    manifest: &Manifest,
    image: &ImageRecord,
    index: u64,
    locate: &dyn Fn(&Blob) -> Option<PathBuf>,
) -> String {
    let prompt = manifest
        .augmentation(image)
        .prompt(&image.caption, Randomness::new(manifest.settings.train.seed, "preview", index));
    let content = thumbnail(image, locate).map_or("It cannot be read any more.".into(), |jpeg| {
        format!("<img alt=\"\" src=\"data:image/jpeg;base64,{}\">", BASE64_STANDARD.encode(jpeg))
    });
    let (prompt, name, size, repeats) =
        (escape(&prompt), escape(&image.name), image.size, image.repeats.get());
    format!(
        "<figure><div>{content}</div><figcaption>{prompt}<small>{name}, {size}, {repeats} an epoch</small></figcaption></figure>\n"
    )
}

/// A JPEG of the centre crop, darkened where the mask lowers the loss.
fn thumbnail(image: &ImageRecord, locate: &dyn Fn(&Blob) -> Option<PathBuf>) -> Option<Vec<u8>> {
    let decode = |blob: Blob| images::decode(&std::fs::read(locate(&blob)?).ok()?).ok();
    let whole = decode(image.file?)?.over_white();
    let (frame, Size { width, height }) = (image.frame(whole.dimensions()), image.size);
    let shrink = |side: u32| (side * SIDE / width.max(height)).max(1);
    let small = Frame::covering((width, height), Size { width: shrink(width), height: shrink(height) });
    let cut = |whole: &RgbImage| small.cut(&frame.cut(whole, frame.centre()).ok()?, small.centre()).ok();
    let mut shown = cut(&whole)?;
    if let Some(mask) = image.mask {
        let weights = cut(&decode(mask)?.into_mask(image.file == Some(mask)))?;
        for (pixel, weight) in shown.pixels_mut().zip(weights.pixels()) {
            pixel.apply2(weight, |value, weight| (u32::from(value) * (85 + u32::from(weight)) / 340) as u8);
        }
    }
    let mut jpeg = Cursor::new(Vec::new());
    shown.write_with_encoder(JpegEncoder::new_with_quality(&mut jpeg, 85)).ok()?;
    Some(jpeg.into_inner())
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
