//! `coord-demo SHEET.png IMAGE...` lays the images out in three rows of equal length.
//!
//! May import: nothing.

use anyhow::{Context, Result};
use image::imageops::{FilterType, replace};
use image::{Rgb, RgbImage};

const ROWS: u32 = 3;
const SIDE: u32 = 128;
const GAP: u32 = 8;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (output, images) = arguments.split_first().context("usage: coord-demo SHEET.png IMAGE...")?;
    let columns = (images.len() as u32).div_ceil(ROWS);
    let offset = |cell: u32| GAP + cell * (SIDE + GAP);
    let mut sheet = RgbImage::from_pixel(offset(columns), offset(ROWS), Rgb([255; 3]));
    for (path, cell) in images.iter().zip(0..) {
        let image = image::open(path).with_context(|| format!("cannot read {path}"))?;
        let image = image.resize_exact(SIDE, SIDE, FilterType::CatmullRom).into_rgb8();
        replace(&mut sheet, &image, offset(cell % columns).into(), offset(cell / columns).into());
    }
    Ok(sheet.save(output)?)
}
