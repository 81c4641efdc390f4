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
    let record = job.image(position)?;
    let file = record.file.context("the image has no file")?;
    let job_error = |error| JobError(format!("{}: {error}", record.name));
    let decode = |blob| anyhow::Ok(images::decode(&job.blobs.read(&blob)?).map_err(job_error)?);
    let original = decode(file)?.over_white();
    let mask = record.mask.map(|mask| anyhow::Ok(decode(mask)?.into_mask(mask == file))).transpose()?;
    let frame = record.frame(original.dimensions());
    let cut = |view| {
        Ok(DecodedView {
            image: frame.cut(&original, view).map_err(job_error)?,
            mask: mask.as_ref().map(|mask| frame.cut(mask, view)).transpose().map_err(job_error)?,
            size_conditioning: SizeConditioning::cropped(original.dimensions(), frame, view),
        })
    };
    job.manifest.views(record, frame).into_iter().map(cut).collect()
}
