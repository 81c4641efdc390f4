use anyhow::Result;
use coord_model::config::UnetConfig;
use tch::{Device, Kind, Tensor};

use super::layers::{Grouping, Linear};
use super::loader::{Loader, Placement};
use super::stage::{Conditioning, Padding, Stages};
use super::tape::Tape;

pub struct Unet {
    placement: Placement,
    frequencies: Tensor,
    linear_1: Linear,
    linear_2: Linear,
    stages: Stages,
}

impl Unet {
    pub fn load(at: Loader, config: &UnetConfig) -> Result<Self> {
        let half = i64::from(config.time_features() / 2);
        let exponents = Tensor::arange(half, (Kind::Float, Device::Cpu)) * -(10_000f64.ln()) / half as f64;
        let grouping = Grouping { groups: config.norm_num_groups, eps: config.norm_eps };
        Ok(Self {
            placement: at.placement,
            frequencies: exponents.exp(),
            linear_1: Linear::load(at.at("time_embedding.linear_1"))?,
            linear_2: Linear::load(at.at("time_embedding.linear_2"))?,
            stages: Stages::load(&at, &config.blocks(), grouping, Padding::AllRound)?,
        })
    }

    /// The noise that it sees in `latents`, in fp32. `context` is the text encoder's output.
    pub fn forward<'a>(
        &'a self,
        tape: &mut Tape<'a>,
        latents: &Tensor,
        timesteps: &[u32],
        context: &Tensor,
    ) -> Tensor {
        let timesteps: Vec<_> = timesteps.iter().map(|&timestep| timestep as f32).collect();
        // On the host and in fp32: angles of up to 1000 radians leave no digits to spare.
        let angles = Tensor::from_slice(&timesteps).outer(&self.frequencies);
        let features = self.placement.put(&Tensor::cat(&[angles.cos(), angles.sin()], 1));
        let time = self.linear_2.forward(&self.linear_1.forward(&features).silu()).silu();
        let given = Conditioning { time: &time, context };
        self.stages.forward(tape, self.placement.put(latents), Some(given)).to_kind(Kind::Float)
    }
}
