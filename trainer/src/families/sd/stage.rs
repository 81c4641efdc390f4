//! Runs a list of blocks: the UNet, or the VAE's encoder or decoder.

use anyhow::Result;
use coord_model::families::sd::blocks::{Block, BlockKind, Skip};
use tch::Tensor;

use super::resnet::Resnet;
use super::transformer::Transformer;
use crate::nn::attention::{Attention, AttentionKind};
use crate::nn::layers::{Conv, GroupNormConfig, ImageNorm, add_rows, to_rows};
use crate::nn::loader::Loader;
use crate::nn::runner::BlockRunner;
use crate::watchdog;

/// How a downsampler pads its input.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Padding {
    Symmetric,
    BottomRight,
}

/// The timestep embedding and the text encoder's hidden states.
pub(super) struct UnetConditioning<'t> {
    pub time: &'t Tensor,
    pub context: &'t Tensor,
}

enum Stage {
    Conv(Conv),
    PaddedConv(Conv),
    Upsample(Conv),
    Head(ImageNorm, Conv),
    Resnet(Box<Resnet>),
    Attention(Box<VaeAttention>),
    Transformer(Box<Transformer>),
}

/// Each stage, with its role in the skip connections and whether it has trainable parameters.
pub(super) struct Stages(Vec<(Stage, Skip, bool)>);

impl Stages {
    pub fn load(
        root: &Loader,
        blocks: &[Block],
        norm_config: GroupNormConfig,
        padding: Padding,
    ) -> Result<Self> {
        let load = |block: &Block| {
            watchdog::mark_progress();
            let loader = root.child(&block.path);
            let trains = loader.trains();
            let stage = match block.kind {
                BlockKind::Conv { .. } => Stage::Conv(Conv::load(loader)?),
                BlockKind::Downsample if padding == Padding::Symmetric => {
                    Stage::Conv(Conv::load(loader.child("conv"))?.strided(1))
                }
                BlockKind::Downsample => Stage::PaddedConv(Conv::load(loader.child("conv"))?.strided(0)),
                BlockKind::Upsample => Stage::Upsample(Conv::load(loader.child("conv"))?),
                BlockKind::Head => Stage::Head(
                    ImageNorm::load(loader.child("conv_norm_out"), norm_config)?,
                    Conv::load(loader.child("conv_out"))?,
                ),
                BlockKind::Resnet { .. } => Stage::Resnet(Resnet::load(loader, norm_config)?.into()),
                BlockKind::Attention => Stage::Attention(VaeAttention::load(loader, norm_config)?.into()),
                BlockKind::Transformer { heads, depth, .. } => {
                    Stage::Transformer(Transformer::load(loader, norm_config, heads, depth)?.into())
                }
            };
            Ok((stage, block.skip, trains))
        };
        blocks.iter().map(load).collect::<Result<_>>().map(Self)
    }

    pub fn forward<'a>(
        &'a self,
        runner: &mut dyn BlockRunner<'a>,
        mut x: Tensor,
        conditioning: Option<UnetConditioning>,
    ) -> Tensor {
        let mut skips: Vec<Tensor> = Vec::new();
        for &(ref stage, ref skip, trains) in &self.0 {
            let residual = if *skip == Skip::Pop { skips.pop() } else { None };
            x = match (stage, &conditioning, residual) {
                (Stage::Conv(conv), ..) => runner.block(trains, [&x], |[x]| conv.forward(x)),
                (Stage::PaddedConv(conv), ..) => conv.forward(&x.constant_pad_nd([0, 1, 0, 1])),
                (Stage::Upsample(conv), ..) => {
                    // Downsampling rounds an odd dimension up, so doubling would overshoot the skip connection's size.
                    let doubled = || x.size()[2..].iter().map(|dim| 2 * dim).collect();
                    let size: Vec<_> = skips.last().map_or_else(doubled, |skip| skip.size()[2..].into());
                    runner.block(trains, [&x], move |[x]| {
                        conv.forward(&x.upsample_nearest2d(&size[..], None, None))
                    })
                }
                (Stage::Head(norm, conv), ..) => {
                    runner.block(trains, [&x], |[x]| conv.forward(&norm.forward_silu(x)))
                }
                (Stage::Attention(attention), ..) => attention.forward(&x),
                (Stage::Resnet(resnet), None, _) => resnet.forward(&x, None),
                (Stage::Resnet(resnet), Some(conditioning), None) => {
                    runner.block(trains, [&x, conditioning.time], |[x, time]| resnet.forward(x, Some(time)))
                }
                (Stage::Resnet(resnet), Some(conditioning), Some(residual)) => {
                    runner.block(trains, [&x, &residual, conditioning.time], |[x, residual, time]| {
                        resnet.forward(&Tensor::cat(&[x, residual], 1), Some(time))
                    })
                }
                (Stage::Transformer(transformer), Some(conditioning), _) => {
                    transformer.forward(runner, &x, conditioning.context)
                }
                (Stage::Transformer(_), None, _) => unreachable!("only the UNet has transformers"),
            };
            watchdog::mark_progress();
            if *skip == Skip::Push {
                skips.push(x.shallow_clone());
            }
        }
        x
    }
}

/// The VAE's self-attention over pixels.
struct VaeAttention {
    group_norm: ImageNorm,
    attention: Attention,
}

impl VaeAttention {
    fn load(loader: Loader, norm_config: GroupNormConfig) -> Result<Self> {
        Ok(Self {
            group_norm: ImageNorm::load(loader.child("group_norm"), norm_config)?,
            attention: Attention::load(loader, 1, AttentionKind::SelfAttention)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let rows = to_rows(&self.group_norm.forward(x));
        add_rows(x, &self.attention.forward(&rows, &rows, x.size()[0]))
    }
}
