//! The config and blocks of diffusers' `UNet2DConditionModel`.

use serde::Deserialize;

use crate::config::{Config, divides};
use crate::families::sd::blocks::{Block, BlockKind, BlockList, Skip};
use crate::layer::Layer;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct UnetConfig {
    pub sample_size: u32,
    pub in_channels: u32,
    pub out_channels: u32,
    pub block_out_channels: Vec<u32>,
    pub down_block_types: Vec<DownBlock>,
    pub up_block_types: Vec<UpBlock>,
    pub layers_per_block: u32,
    pub cross_attention_dim: u32,
    /// The number of heads, despite its name.
    attention_head_dim: PerLevel,
    transformer_layers_per_block: Option<PerLevel>,
    #[serde(default)]
    pub use_linear_projection: bool,
    /// SDXL only: the embedding dimension of each of the six size and crop values. The next field is their total plus
    /// the dimension of the pooled text embedding.
    pub addition_time_embed_dim: Option<u32>,
    pub projection_class_embeddings_input_dim: Option<u32>,
    pub norm_num_groups: u32,
    pub norm_eps: f64,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "its attention is laid out as in a distilled model, which coord cannot train")]
enum PerLevel {
    Same(u32),
    Each(Vec<u32>),
}

impl PerLevel {
    fn at(&self, level: usize) -> u32 {
        match self {
            Self::Same(number) => *number,
            Self::Each(numbers) => numbers.get(level).copied().unwrap_or(0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum DownBlock {
    CrossAttnDownBlock2D,
    DownBlock2D,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum UpBlock {
    CrossAttnUpBlock2D,
    UpBlock2D,
}

impl Config for UnetConfig {
    const FIXED: &[(&str, &str)] = &[
        ("_class_name", r#""UNet2DConditionModel""#),
        ("addition_embed_type", r#""text_time""#),
        ("act_fn", r#""silu""#),
        ("attention_type", r#""default""#),
        ("center_input_sample", "false"),
        ("class_embed_type", "null"),
        ("cross_attention_norm", "null"),
        ("downsample_padding", "1"),
        ("dropout", "0"),
        ("dual_cross_attention", "false"),
        ("encoder_hid_dim", "null"),
        ("flip_sin_to_cos", "true"),
        ("freq_shift", "0"),
        ("mid_block_scale_factor", "1"),
        ("mid_block_type", r#""UNetMidBlock2DCrossAttn""#),
        ("num_attention_heads", "null"),
        ("num_class_embeds", "null"),
        ("only_cross_attention", "false"),
        ("resnet_out_scale_factor", "1"),
        ("resnet_skip_time_act", "false"),
        ("resnet_time_scale_shift", r#""default""#),
        ("reverse_transformer_layers_per_block", "null"),
        ("time_cond_proj_dim", "null"),
        ("time_embedding_act_fn", "null"),
        ("time_embedding_type", r#""positional""#),
        ("timestep_post_act", "null"),
    ];

    fn is_valid(&self) -> bool {
        let levels = self.block_out_channels.len();
        let is_valid_level = |(level, &width): (usize, &u32)| {
            [2, self.norm_num_groups, self.attention_head_dim.at(level)].iter().all(|&by| divides(by, width))
                && (1..=32).contains(&self.depth(level))
        };
        (1..=8).contains(&levels)
            && [self.down_block_types.len(), self.up_block_types.len()] == [levels; 2]
            && (1..=8).contains(&self.layers_per_block)
            && (2..=512).contains(&self.sample_size)
            && self.block_out_channels.iter().enumerate().all(is_valid_level)
            && self.addition_time_embed_dim.is_none_or(|features| divides(2, features))
    }
}

impl UnetConfig {
    /// The dimension of the sinusoidal timestep embedding.
    pub fn time_features(&self) -> u32 {
        self.block_out_channels[0]
    }

    fn time_embed_dim(&self) -> u32 {
        4 * self.time_features()
    }

    pub(super) fn time_layers(&self) -> Vec<Layer> {
        let embedding = |(name, inputs): (&str, u32)| {
            [("linear_1", inputs), ("linear_2", self.time_embed_dim())].map(|(layer, inputs)| {
                Layer::linear(layer, inputs, self.time_embed_dim()).auxiliary().with_prefix(name)
            })
        };
        let added = self.projection_class_embeddings_input_dim.map(|inputs| ("add_embedding", inputs));
        [("time_embedding", self.time_features())].into_iter().chain(added).flat_map(embedding).collect()
    }

    fn depth(&self, level: usize) -> u32 {
        self.transformer_layers_per_block.as_ref().map_or(1, |depths| depths.at(level))
    }

    /// The UNet's blocks, in execution order.
    pub fn blocks(&self) -> Vec<Block> {
        let resnet = BlockKind::Resnet { time_embed_dim: Some(self.time_embed_dim()) };
        let transformer = |level| BlockKind::Transformer {
            heads: self.attention_head_dim.at(level),
            context: self.cross_attention_dim,
            depth: self.depth(level),
            is_linear: self.use_linear_projection,
        };
        let deepest = self.block_out_channels.len() - 1;
        let mut list = BlockList::new(self.in_channels, 0);
        list.add("conv_in".into(), BlockKind::Conv { kernel: 3 }, self.block_out_channels[0]);
        list.push_skip();

        for (level, &width) in self.block_out_channels.iter().enumerate() {
            for layer in 0..self.layers_per_block {
                list.add(format!("down_blocks.{level}.resnets.{layer}"), resnet, width);
                if self.down_block_types[level] == DownBlock::CrossAttnDownBlock2D {
                    list.add(format!("down_blocks.{level}.attentions.{layer}"), transformer(level), width);
                }
                list.push_skip();
            }
            if level < deepest {
                list.add(format!("down_blocks.{level}.downsamplers.0"), BlockKind::Downsample, width);
                list.push_skip();
            }
        }

        let width = self.block_out_channels[deepest];
        list.add("mid_block.resnets.0".into(), resnet, width);
        list.add("mid_block.attentions.0".into(), transformer(deepest), width);
        list.add("mid_block.resnets.1".into(), resnet, width);

        for (stage, &width) in self.block_out_channels.iter().rev().enumerate() {
            for layer in 0..=self.layers_per_block {
                list.add_with(Skip::Pop, format!("up_blocks.{stage}.resnets.{layer}"), resnet, width);
                if self.up_block_types[stage] == UpBlock::CrossAttnUpBlock2D {
                    list.add(
                        format!("up_blocks.{stage}.attentions.{layer}"),
                        transformer(deepest - stage),
                        width,
                    );
                }
            }
            if stage < deepest {
                list.add(format!("up_blocks.{stage}.upsamplers.0"), BlockKind::Upsample, width);
            }
        }
        list.add(String::new(), BlockKind::Head, self.out_channels);
        list.finish()
    }
}
