//! An image's latents. Their distribution is cached, and each slot samples from it.

use std::io::Cursor;

use anyhow::{Result, ensure};
use coord_job::images::{Frame, View};
use coord_job::settings::Size;
use coord_job::{Purpose, Randomness};
use image::RgbImage;
use tch::{Kind, Tensor};

use crate::tensor_file::{Entry, TensorFile, serialize};

/// Masks per image. Each costs a VAE pass, so they are cached and not made for every slot.
const INPAINTING_MASKS: u64 = 8;

pub trait VaeEncoder {
    /// The latents' mean and standard deviation, scaled for the denoiser and on the host. `pixels` are in [-1, 1].
    fn encode(&self, pixels: &Tensor) -> [Tensor; 2];
}

pub trait VaeDecoder {
    /// Pixels in about [-1, 1], on the host.
    fn decode(&self, latents: &Tensor) -> Tensor;
}

/// SDXL's size conditioning: the original height and width, the crop's top and left, and the target height and width.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SizeConditioning(pub [f32; 6]);

impl SizeConditioning {
    pub fn whole(size: Size) -> Self {
        Self([size.height, size.width, 0, 0, size.height, size.width].map(|dim| dim as f32))
    }

    /// The crop is measured after scaling and flipping.
    pub fn cropped((width, height): (u32, u32), frame: Frame, view: View) -> Self {
        let left = if view.is_flipped { frame.excess().0 - view.left } else { view.left };
        Self([height, width, view.top, left, frame.size.height, frame.size.width].map(|dim| dim as f32))
    }
}

pub struct Latent {
    pub mean: Tensor,
    pub std_dev: Tensor,
    pub size_conditioning: SizeConditioning,
    /// The weight of each latent in the loss.
    pub mask: Option<Tensor>,
    /// For an inpainting model, several results of [`inpainting_input`], of which a slot takes one.
    pub inpainting_inputs: Option<Tensor>,
}

/// Converts an image to shape `[1, 3, height, width]`, with values in [-1, 1].
pub fn pixels(image: &RgbImage) -> Tensor {
    let bytes = Tensor::from_slice(image.as_raw()).view([1, image.height().into(), image.width().into(), 3]);
    bytes.permute([0, 3, 1, 2]).contiguous().to_kind(Kind::Float) / 127.5 - 1.0
}

impl Latent {
    pub fn encode(
        encoder: &dyn VaeEncoder,
        pixels: &Tensor,
        size_conditioning: SizeConditioning,
    ) -> Result<Self> {
        let [mean, std_dev] = encoder.encode(pixels);
        let finite = (mean.sum(Kind::Double) + std_dev.sum(Kind::Double)).double_value(&[]).is_finite();
        ensure!(finite, "the VAE produced latents that are not finite");
        Ok(Self { mean, std_dev, size_conditioning, mask: None, inpainting_inputs: None })
    }

    /// `mask` is grey, and has the image's size.
    pub fn set_mask(&mut self, mask: &RgbImage) {
        self.mask =
            Some(((pixels(mask).narrow(1, 0, 1) + 1.0) / 2.0).adaptive_avg_pool2d(&self.mean.size()[2..]));
    }

    /// Encodes random masks. A quarter cover the whole image, and the rest are up to three rectangles and ellipses.
    pub fn add_inpainting_inputs(
        &mut self,
        encoder: &dyn VaeEncoder,
        pixels: &Tensor,
        randomness: Randomness,
    ) {
        let size = pixels.size();
        let axis = |dim: usize| Tensor::linspace(0.0, 1.0, size[dim], tch::kind::FLOAT_CPU);
        let mask = |number: u64| {
            let fractions: Vec<_> = randomness
                .within(&number.to_string())
                .fractions(Purpose::Hole)
                .take(5 * (1 + number as usize % 3))
                .collect();
            let shape = |&[x, y, width, height, roundness]: &[f32; 5]| {
                let distance = |dim, centre: f32, radius: f32| {
                    ((axis(dim) - f64::from(centre)) / f64::from(0.15 + 0.3 * radius)).abs()
                };
                let (rows, columns) =
                    (distance(2, y, height).unsqueeze(1), distance(3, x, width).unsqueeze(0));
                if roundness < 0.5 { rows.maximum(&columns) } else { rows.hypot(&columns) }.le(1.0)
            };
            let none_or_all =
                Tensor::full(&size[2..], i64::from(number.is_multiple_of(4)), (Kind::Bool, pixels.device()));
            let covered = fractions
                .as_chunks()
                .0
                .iter()
                .map(shape)
                .fold(none_or_all, |covered, shape| covered.logical_or(&shape));
            inpainting_input(encoder, pixels, &covered.to_kind(Kind::Float).view([1, 1, size[2], size[3]]))
        };
        self.inpainting_inputs = Some(Tensor::cat(&Vec::from_iter((0..INPAINTING_MASKS).map(mask)), 0));
    }

    /// Serializes all the crops and flips of an image as one file.
    pub fn write_all(views: &[Self]) -> Result<Vec<u8>> {
        let mut entries = Vec::new();
        for (number, view) in views.iter().enumerate() {
            let size_conditioning = Tensor::from_slice(&view.size_conditioning.0);
            let parts = [
                ("mean", Some(&view.mean)),
                ("deviation", Some(&view.std_dev)),
                ("extent", Some(&size_conditioning)),
                ("mask", view.mask.as_ref()),
                ("holes", view.inpainting_inputs.as_ref()),
            ];
            entries.extend(
                parts
                    .into_iter()
                    .filter_map(|(name, tensor)| Some(Entry::of(format!("{number}.{name}"), tensor?))),
            );
        }
        serialize(entries, &Default::default())
    }

    /// Reads the crop or flip that `randomness` selects.
    pub fn read_one(bytes: &[u8], randomness: Randomness) -> Result<Self> {
        let file = TensorFile::open(Cursor::new(bytes))?;
        let views = file.names().iter().filter(|name| name.ends_with(".mean")).count();
        let view = randomness.below(Purpose::View, views as u32);
        let part = |name: &str| file.tensor(&format!("{view}.{name}"));
        let optional = |name: &str| file.has(&format!("{view}.{name}")).then(|| part(name)).transpose();
        let size_conditioning = Vec::try_from(part("extent")?)?.try_into().unwrap_or_default();
        Ok(Self {
            mean: part("mean")?,
            std_dev: part("deviation")?,
            size_conditioning: SizeConditioning(size_conditioning),
            mask: optional("mask")?,
            inpainting_inputs: optional("holes")?,
        })
    }
}

/// An inpainting model's extra channels: the mask (1 where the image is hidden), then the masked image's latents.
pub fn inpainting_input(encoder: &dyn VaeEncoder, pixels: &Tensor, mask: &Tensor) -> Tensor {
    let [masked, _] = encoder.encode(&(pixels * mask.lt(0.5)));
    Tensor::cat(&[mask.upsample_nearest2d(&masked.size()[2..], None, None), masked], 1)
}
