//! `coord-demo SHEET.png PICTURE...` lays the pictures out in three rows of equal length.

use anyhow::{Context, Result};
use image::imageops::{FilterType, replace};
use image::{Rgb, RgbImage};

const ROWS: u32 = 3;
const SIDE: u32 = 128;
const GAP: u32 = 8;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (output, pictures) = arguments.split_first().context("usage: coord-demo SHEET.png PICTURE...")?;
    let columns = (pictures.len() as u32).div_ceil(ROWS);
    let offset = |cell: u32| GAP + cell * (SIDE + GAP);
    let mut sheet = RgbImage::from_pixel(offset(columns), offset(ROWS), Rgb([255; 3]));
    for (path, cell) in pictures.iter().zip(0..) {
        let picture = image::open(path).with_context(|| format!("cannot read {path}"))?;
        let picture = picture.resize_exact(SIDE, SIDE, FilterType::CatmullRom).into_rgb8();
        replace(&mut sheet, &picture, offset(cell % columns).into(), offset(cell / columns).into());
    }
    Ok(sheet.save(output)?)
}
