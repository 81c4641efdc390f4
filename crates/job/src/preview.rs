//! A contact sheet: one web page with each picture as it will be trained on, and its caption.

use std::io::Cursor;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use coord_blobs::Blob;
use image::codecs::jpeg::JpegEncoder;
use image::{Pixel, RgbImage};
use rayon::prelude::*;

use crate::picture::{self, Frame};
use crate::settings::Size;
use crate::{Manifest, Picture, Randomness};

/// Of each kind. A browser struggles with more.
const MAX_SHOWN: usize = 1000;
const SIDE: u32 = 256;
const STYLE: &str = "body{font:14px system-ui,sans-serif;margin:24px;color-scheme:light dark}\
    section{display:grid;grid-template-columns:repeat(auto-fill,256px);gap:20px}figure{margin:0;overflow-wrap:anywhere}\
    figure div{height:256px;display:grid;place-items:center;background:#8882;margin-bottom:6px}small{display:block;opacity:.65}";

/// `locate` says where a blob is on this machine.
pub fn contact_sheet(manifest: &Manifest, locate: &(dyn Fn(&Blob) -> Option<PathBuf> + Sync)) -> String {
    let name = escape(manifest.name.as_str());
    let mut page = format!(
        "<!doctype html>\n<meta charset=utf-8><title>{name}</title><style>{STYLE}</style><h1>{name}</h1>\n"
    );
    let kinds = [
        ("Pictures", &manifest.pictures),
        ("Class pictures", &manifest.class_pictures),
        ("Held out", &manifest.validation_pictures),
    ];
    for (title, pictures) in
        kinds.into_iter().filter(|(_, pictures)| pictures.iter().any(|picture| picture.file.is_some()))
    {
        let shown: Vec<_> = pictures.iter().zip(0..).step_by(pictures.len().div_ceil(MAX_SHOWN)).collect();
        let figures: String =
            shown.par_iter().map(|&(picture, turn)| figure(manifest, picture, turn, locate)).collect();
        page += &format!(
            "<h2>{title}: {} of {}</h2><section>\n{figures}</section>\n",
            shown.len(),
            pictures.len()
        );
    }
    page
}

fn figure(
    manifest: &Manifest,
    picture: &Picture,
    turn: u64,
    locate: &dyn Fn(&Blob) -> Option<PathBuf>,
) -> String {
    let prompt = manifest
        .variety(picture)
        .prompt(&picture.caption, Randomness::new(manifest.settings.train.seed, "preview", turn));
    let image = thumbnail(picture, locate).map_or("It cannot be read any more.".into(), |jpeg| {
        format!("<img alt=\"\" src=\"data:image/jpeg;base64,{}\">", BASE64_STANDARD.encode(jpeg))
    });
    let (prompt, name, size, repeats) =
        (escape(&prompt), escape(&picture.name), picture.size, picture.repeats.get());
    format!(
        "<figure><div>{image}</div><figcaption>{prompt}<small>{name}, {size}, {repeats} an epoch</small></figcaption></figure>\n"
    )
}

/// The centre crop, darkened where its mask does not count it.
fn thumbnail(picture: &Picture, locate: &dyn Fn(&Blob) -> Option<PathBuf>) -> Option<Vec<u8>> {
    let decode = |blob: Blob| picture::decode(&std::fs::read(locate(&blob)?).ok()?).ok();
    let whole = decode(picture.file?)?.over_white();
    let (frame, Size { width, height }) = (picture.frame(whole.dimensions()), picture.size);
    let shrink = |side: u32| (side * SIDE / width.max(height)).max(1);
    let small = Frame::covering((width, height), Size { width: shrink(width), height: shrink(height) });
    let cut = |whole: &RgbImage| small.cut(&frame.cut(whole, frame.centre()).ok()?, small.centre()).ok();
    let mut shown = cut(&whole)?;
    if let Some(mask) = picture.mask {
        let weights = cut(&decode(mask)?.into_mask(picture.file == Some(mask)))?;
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
