//! A picture's latents. Their distribution is cached, and each slot draws from it anew.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use image::RgbImage;
use tch::{Kind, Tensor};

use crate::nn::Encoder;
use crate::tensor_file::{TensorFile, serialize};

pub struct Latent {
    pub mean: Tensor,
    pub deviation: Tensor,
}

impl Latent {
    pub fn encode(encoder: &Encoder, picture: &RgbImage, tiled: bool) -> Result<Self> {
        let bytes = Tensor::from_slice(picture.as_raw()).view([
            1,
            picture.height().into(),
            picture.width().into(),
            3,
        ]);
        let pixels = bytes.permute([0, 3, 1, 2]).contiguous().to_kind(Kind::Float) / 127.5 - 1.0;
        let [mean, deviation] = encoder.encode(&pixels, tiled);
        let finite = (mean.sum(Kind::Double) + deviation.sum(Kind::Double)).double_value(&[]).is_finite();
        ensure!(finite, "the VAE gave numbers that are not finite");
        Ok(Self { mean, deviation })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let tensors = [("mean", &self.mean), ("deviation", &self.deviation)];
        serialize(&tensors.map(|(name, tensor)| (name.to_owned(), tensor.shallow_clone())), HashMap::new())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let file = TensorFile::parse(bytes)?;
        Ok(Self { mean: file.tensor("mean")?, deviation: file.tensor("deviation")? })
    }
}
