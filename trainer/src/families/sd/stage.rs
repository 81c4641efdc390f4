//! Runs a list of blocks: the UNet, or either half of the VAE.

use anyhow::Result;
use coord_model::families::sd::blocks::{Block, BlockKind, Skip};
use tch::Tensor;

use super::resnet::Resnet;
use super::transformer::Transformer;
use crate::nn::attention::{Attending, Attention};
use crate::nn::layers::{Conv, GroupNorm, Grouping, add_rows, to_rows};
use crate::nn::loader::Loader;
use crate::nn::runner::BlockRunner;
use crate::watchdog;

/// Which sides are padded before an image is halved.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Padding {
    AllRound,
    RightAndBelow,
}

/// What the UNet is told besides the image.
pub(super) struct UnetInputs<'t> {
    pub time: &'t Tensor,
    pub context: &'t Tensor,
}

enum Stage {
    Conv(Conv),
    PaddedConv(Conv),
    Upsample(Conv),
    Head(GroupNorm, Conv),
    Resnet(Box<Resnet>),
    Attention(Box<PixelAttention>),
    Transformer(Box<Transformer>),
}

/// Each with whether it trains.
pub(super) struct Stages(Vec<(Stage, Skip, bool)>);

impl Stages {
    pub fn load(root: &Loader, blocks: &[Block], grouping: Grouping, padding: Padding) -> Result<Self> {
        let load = |block: &Block| {
            watchdog::progressed();
            let at = root.at(&block.path);
            let trains = at.trains();
            let stage = match block.kind {
                BlockKind::Conv { .. } => Stage::Conv(Conv::load(at)?),
                BlockKind::Downsample if padding == Padding::AllRound => {
                    Stage::Conv(Conv::load(at.at("conv"))?.halving(1))
                }
                BlockKind::Downsample => Stage::PaddedConv(Conv::load(at.at("conv"))?.halving(0)),
                BlockKind::Upsample => Stage::Upsample(Conv::load(at.at("conv"))?),
                BlockKind::Head => Stage::Head(
                    GroupNorm::load(at.at("conv_norm_out"), grouping)?,
                    Conv::load(at.at("conv_out"))?,
                ),
                BlockKind::Resnet { .. } => Stage::Resnet(Resnet::load(at, grouping)?.into()),
                BlockKind::Attention => Stage::Attention(PixelAttention::load(at, grouping)?.into()),
                BlockKind::Transformer { heads, depth, .. } => {
                    Stage::Transformer(Transformer::load(at, grouping, heads, depth)?.into())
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
        given: Option<UnetInputs>,
    ) -> Tensor {
        let mut kept: Vec<Tensor> = Vec::new();
        for &(ref stage, ref skip, trains) in &self.0 {
            let joined = if *skip == Skip::Take { kept.pop() } else { None };
            x = match (stage, &given, joined) {
                (Stage::Conv(conv), ..) => runner.block(trains, [&x], |[x]| conv.forward(x)),
                (Stage::PaddedConv(conv), ..) => conv.forward(&x.constant_pad_nd([0, 1, 0, 1])),
                (Stage::Upsample(conv), ..) => {
                    // An odd side was rounded up on the way down, so doubling would overshoot.
                    let doubled = || x.size()[2..].iter().map(|side| 2 * side).collect();
                    let size: Vec<_> = kept.last().map_or_else(doubled, |skip| skip.size()[2..].into());
                    runner.block(trains, [&x], move |[x]| {
                        conv.forward(&x.upsample_nearest2d(&size[..], None, None))
                    })
                }
                (Stage::Head(norm, conv), ..) => {
                    runner.block(trains, [&x], |[x]| conv.forward(&norm.activate(x)))
                }
                (Stage::Attention(attention), ..) => attention.forward(&x),
                (Stage::Resnet(resnet), None, _) => resnet.forward(&x, None),
                (Stage::Resnet(resnet), Some(given), None) => {
                    runner.block(trains, [&x, given.time], |[x, time]| resnet.forward(x, Some(time)))
                }
                (Stage::Resnet(resnet), Some(given), Some(joined)) => {
                    runner.block(trains, [&x, &joined, given.time], |[x, joined, time]| {
                        resnet.forward(&Tensor::cat(&[x, joined], 1), Some(time))
                    })
                }
                (Stage::Transformer(transformer), Some(given), _) => {
                    transformer.forward(runner, &x, given.context)
                }
                (Stage::Transformer(_), None, _) => unreachable!("only the UNet has transformers"),
            };
            watchdog::progressed();
            if *skip == Skip::Keep {
                kept.push(x.shallow_clone());
            }
        }
        x
    }
}

/// The VAE's attention among an image's pixels.
struct PixelAttention {
    group_norm: GroupNorm,
    attention: Attention,
}

impl PixelAttention {
    fn load(at: Loader, grouping: Grouping) -> Result<Self> {
        Ok(Self {
            group_norm: GroupNorm::load(at.at("group_norm"), grouping)?,
            attention: Attention::load(at, 1, Attending::Itself)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        let rows = to_rows(&self.group_norm.forward(x));
        add_rows(x, &self.attention.forward(&rows, &rows, x.size()[0]))
    }
}
