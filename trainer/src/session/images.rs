//! Decodes, scales and crops an image for the VAE. None of it needs the device.

use anyhow::{Context, Result};
use coord_job::images;
use image::RgbImage;

use crate::job::{Job, JobError};
use crate::latents::SizeConditioning;

/// One crop or flip of an image.
pub struct DecodedView {
    pub image: RgbImage,
    pub mask: Option<RgbImage>,
    pub size_conditioning: SizeConditioning,
}

pub fn decode_views(job: &Job, position: usize) -> Result<Vec<DecodedView>> {
    let wanted = job.image(position)?;
    let file = wanted.file.context("the image has no file")?;
    let unreadable = |error| JobError(format!("{}: {error}", wanted.name));
    let decode = |blob| anyhow::Ok(images::decode(&job.blobs.read(&blob)?).map_err(unreadable)?);
    let whole = decode(file)?.over_white();
    let mask = wanted.mask.map(|mask| anyhow::Ok(decode(mask)?.into_mask(mask == file))).transpose()?;
    let frame = wanted.frame(whole.dimensions());
    let cut = |view| {
        Ok(DecodedView {
            image: frame.cut(&whole, view).map_err(unreadable)?,
            mask: mask.as_ref().map(|mask| frame.cut(mask, view)).transpose().map_err(unreadable)?,
            size_conditioning: SizeConditioning::cropped(whole.dimensions(), frame, view),
        })
    };
    job.manifest.views(wanted, frame).into_iter().map(cut).collect()
}
