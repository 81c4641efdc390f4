//! Resizes and crops an image to its training size.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::{RgbImage, imageops};

use super::DecodeError;
use crate::Crop;
use crate::settings::Size;

/// The positions of a random crop, as (x, y) in quarters of the excess. Each costs a pass through the VAE, so
/// there are few.
const CROP_POSITIONS: [(u32, u32); 5] = [(2, 2), (0, 1), (4, 3), (1, 4), (3, 0)];

/// How an image is resized: it is scaled to `scaled` pixels, and `size` is cropped from that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    pub scaled: (u32, u32),
    pub size: Size,
}

/// One crop of a [`Frame`], with its offset in pixels of the scaled image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    pub left: u32,
    pub top: u32,
    /// Whether the crop is mirrored afterwards.
    pub is_flipped: bool,
}

impl Frame {
    /// Scales an image until it just covers `size`.
    pub fn covering((width, height): (u32, u32), size: Size) -> Self {
        let zoom =
            f64::max(f64::from(size.width) / f64::from(width), f64::from(size.height) / f64::from(height));
        let scale = |side: u32| (f64::from(side) * zoom).round() as u32;
        Self { scaled: (scale(width), scale(height)), size }
    }

    /// The width and height, in pixels, by which the scaled image exceeds the crop.
    pub fn excess(&self) -> (u32, u32) {
        (self.scaled.0.saturating_sub(self.size.width), self.scaled.1.saturating_sub(self.size.height))
    }

    pub fn centre(&self) -> View {
        self.view(CROP_POSITIONS[0], false)
    }

    /// The distinct crops and flips. The centre crop comes first.
    pub fn views(&self, crop: Crop, flip: bool) -> Vec<View> {
        let (positions, mut views) =
            (if crop == Crop::Random { &CROP_POSITIONS[..] } else { &CROP_POSITIONS[..1] }, Vec::new());
        for view in positions
            .iter()
            .flat_map(|&position| [false, flip].map(|is_flipped| self.view(position, is_flipped)))
        {
            if !views.contains(&view) {
                views.push(view);
            }
        }
        views
    }

    fn view(&self, (across, down): (u32, u32), is_flipped: bool) -> View {
        let (excess, part) = (self.excess(), |excess: u32, quarters: u32| {
            (u64::from(excess) * u64::from(quarters) / 4) as u32
        });
        View { left: part(excess.0, across), top: part(excess.1, down), is_flipped }
    }

    /// Resizes and crops `image`. Only the cropped part is scaled, so a long strip takes no more memory than
    /// a square.
    pub fn cut(&self, image: &RgbImage, view: View) -> Result<RgbImage, DecodeError> {
        let ((width, height), size) = (image.dimensions(), self.size);
        let span = |start: u32, length: u32, scaled: u32, whole: u32| {
            let edge = |at: u32| {
                (f64::from(at) * f64::from(whole) / f64::from(scaled.max(length))).min(whole.into())
            };
            let (start, end) = (edge(start), edge(start.saturating_add(length)));
            // Rounding must not carry the start plus the length past the image's edge.
            (start, if start + (end - start) > end { (end - start).next_down() } else { end - start })
        };
        let (left, across) = span(view.left, size.width, self.scaled.0, width);
        let (top, down) = span(view.top, size.height, self.scaled.1, height);
        let options = ResizeOptions::new()
            .resize_alg(ResizeAlg::Convolution(FilterType::Lanczos3))
            .crop(left, top, across, down);
        // The untyped interface would compile the resizer for every pixel type, which takes a minute.
        let source = TypedImageRef::<U8x3>::from_buffer(width, height, image.as_raw())
            .map_err(DecodeError::damaged)?;
        let mut part = RgbImage::new(size.width, size.height);
        let mut target =
            TypedImage::from_buffer(size.width, size.height, &mut part).map_err(DecodeError::damaged)?;
        Resizer::new().resize_typed(&source, &mut target, &options).map_err(DecodeError::damaged)?;
        if view.is_flipped {
            imageops::flip_horizontal_in_place(&mut part);
        }
        Ok(part)
    }
}

#[cfg(test)]
mod tests {
    use image::Rgb;

    use super::*;

    const SQUARE: Size = Size { width: 16, height: 16 };

    #[test]
    fn an_unscaled_view_has_the_original_pixels() {
        let ramp = RgbImage::from_fn(48, 16, |x, y| Rgb([x as u8, y as u8, 0]));
        let frame = Frame::covering(ramp.dimensions(), SQUARE);
        let corner = |view| frame.cut(&ramp, view).unwrap()[(0, 0)].0[0];
        let corners: Vec<_> = frame.views(Crop::Random, true).into_iter().map(corner).collect();
        assert_eq!(corners, [16, 31, 0, 15, 32, 47, 8, 23, 24, 39]);
        assert_eq!(Frame::covering((64, 64), SQUARE).views(Crop::Random, false).len(), 1);
    }

    #[test]
    fn fine_stripes_shrink_to_grey_and_not_to_bands() {
        let stripes = RgbImage::from_fn(250, 250, |x, _| Rgb([if x % 2 == 0 { 255 } else { 0 }; 3]));
        let frame = Frame::covering(stripes.dimensions(), SQUARE);
        assert!(frame.cut(&stripes, frame.centre()).unwrap().iter().all(|value| value.abs_diff(128) <= 6));
    }
}
