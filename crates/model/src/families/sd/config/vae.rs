//! The config and blocks of diffusers' `AutoencoderKL`.

use serde::Deserialize;

use crate::config::{Config, divides};
use crate::families::sd::blocks::{Block, BlockKind, BlockList};

const RESNET: BlockKind = BlockKind::Resnet { time_embed_dim: None };

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct VaeConfig {
    pub block_out_channels: Vec<u32>,
    pub layers_per_block: u32,
    pub latent_channels: u32,
    #[serde(default = "default_norm_num_groups")]
    pub norm_num_groups: u32,
    /// Older configs leave it out.
    #[serde(default = "default_scaling_factor")]
    pub scaling_factor: f64,
}

fn default_norm_num_groups() -> u32 {
    32
}

fn default_scaling_factor() -> f64 {
    0.18215
}

impl Config for VaeConfig {
    const FIXED: &[(&str, &str)] = &[
        ("_class_name", r#""AutoencoderKL""#),
        ("act_fn", r#""silu""#),
        ("in_channels", "3"),
        ("latents_mean", "null"),
        ("mid_block_add_attention", "true"),
        ("out_channels", "3"),
        ("shift_factor", "null"),
        ("use_post_quant_conv", "true"),
        ("use_quant_conv", "true"),
    ];

    fn is_valid(&self) -> bool {
        // More than four levels would need image dimensions that are multiples of 16.
        (1..=4).contains(&self.block_out_channels.len())
            && (1..=8).contains(&self.layers_per_block)
            && (1..=64).contains(&self.latent_channels)
            && self.scaling_factor > 0.0
            && self.block_out_channels.iter().all(|&width| divides(self.norm_num_groups, width))
    }
}

impl VaeConfig {
    fn deepest(&self) -> usize {
        self.block_out_channels.len() - 1
    }

    /// Image pixels per latent pixel along each dimension: diffusers' `vae_scale_factor`.
    pub fn scale_factor(&self) -> u32 {
        1 << self.deepest()
    }

    /// The blocks that map pixels to the latents' mean and log-variance.
    pub fn encoder(&self) -> Vec<Block> {
        let mut list = BlockList::new(3, 0);
        list.add("encoder.conv_in".into(), BlockKind::Conv { kernel: 3 }, self.block_out_channels[0]);
        for (level, &width) in self.block_out_channels.iter().enumerate() {
            for layer in 0..self.layers_per_block {
                list.add(format!("encoder.down_blocks.{level}.resnets.{layer}"), RESNET, width);
            }
            if level < self.deepest() {
                list.add(format!("encoder.down_blocks.{level}.downsamplers.0"), BlockKind::Downsample, width);
            }
        }
        self.add_mid_block(&mut list, "encoder");
        list.add("encoder".into(), BlockKind::Head, 2 * self.latent_channels);
        list.add("quant_conv".into(), BlockKind::Conv { kernel: 1 }, 2 * self.latent_channels);
        list.finish()
    }

    pub fn decoder(&self) -> Vec<Block> {
        let mut list = BlockList::new(self.latent_channels, self.deepest() as u32);
        list.add("post_quant_conv".into(), BlockKind::Conv { kernel: 1 }, self.latent_channels);
        list.add(
            "decoder.conv_in".into(),
            BlockKind::Conv { kernel: 3 },
            self.block_out_channels[self.deepest()],
        );
        self.add_mid_block(&mut list, "decoder");
        for (stage, &width) in self.block_out_channels.iter().rev().enumerate() {
            for layer in 0..=self.layers_per_block {
                list.add(format!("decoder.up_blocks.{stage}.resnets.{layer}"), RESNET, width);
            }
            if stage < self.deepest() {
                list.add(format!("decoder.up_blocks.{stage}.upsamplers.0"), BlockKind::Upsample, width);
            }
        }
        list.add("decoder".into(), BlockKind::Head, 3);
        list.finish()
    }

    fn add_mid_block(&self, list: &mut BlockList, prefix: &str) {
        let width = self.block_out_channels[self.deepest()];
        list.add(format!("{prefix}.mid_block.resnets.0"), RESNET, width);
        list.add(format!("{prefix}.mid_block.attentions.0"), BlockKind::Attention, width);
        list.add(format!("{prefix}.mid_block.resnets.1"), RESNET, width);
    }
}
