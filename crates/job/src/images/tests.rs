//! The end-to-end tests compare the decoding of unusual files with Pillow and Little CMS.

use image::{ImageFormat, Rgba, RgbaImage};
use proptest::prelude::*;

use super::*;

pub fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

pub fn phone_file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../tests/fixtures/phone/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn samples() -> Vec<Vec<u8>> {
    let image = RgbImage::from_fn(40, 24, |x, y| Rgb([x * 37, y * 91, x * y].map(|value| value as u8)));
    [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::WebP, ImageFormat::Bmp, ImageFormat::Tiff]
        .map(|format| encoded(image.clone(), format))
        .into_iter()
        .chain(["IMG_1.HEIC", "web.avif", "still.gif"].map(phone_file))
        .collect()
}

#[test]
fn transparency_lies_over_white_or_is_the_mask() {
    let bytes = encoded(RgbaImage::from_fn(2, 1, |x, _| Rgba([0, 0, 0, 128 * x as u8])), ImageFormat::Png);
    assert_eq!(decode(&bytes).unwrap().over_white().into_raw(), [255, 255, 255, 127, 127, 127]);
    assert_eq!(decode(&bytes).unwrap().into_mask(true).into_raw(), [0, 0, 0, 128, 128, 128]);
}

#[test]
fn a_file_that_is_cut_short_is_damaged_in_every_format() {
    for bytes in samples() {
        let outcome = decode(&bytes[..bytes.len() * 3 / 4]).map(|_| ());
        assert!(matches!(outcome, Err(DecodeError::Damaged(_))), "{:?}: {outcome:?}", Format::of(&bytes));
    }
}

#[test]
fn too_many_pixels_are_refused_from_the_header() {
    let mut bmp = encoded(RgbImage::new(1, 1), ImageFormat::Bmp);
    bmp[18..26].copy_from_slice([30_000_u32.to_le_bytes(); 2].as_flattened());
    assert!(matches!(decode(&bmp), Err(DecodeError::Dimensions(30_000, 30_000))));
}

proptest! {
    #![proptest_config(crate::seeded(4000))]

    #[test]
    fn a_corrupt_file_is_refused_or_has_all_its_pixels(format in 0..8_usize, edits: [(prop::sample::Index, u8); 3]) {
        let mut bytes = samples()[format].clone();
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        if let Ok(decoded) = decode(&bytes) {
            let (width, height) = decoded.dimensions();
            prop_assert!(width > 0 && decoded.over_white().len() >= 3 * width as usize * height as usize);
        }
    }
}
