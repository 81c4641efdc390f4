//! The UNet and the VAE as lists of blocks with known shapes. The trainer's modules, the expected weights, the adapters
//! and the memory estimate all derive from these lists, so they cannot disagree.

use crate::layer::{Layer, Role};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BlockKind {
    Conv {
        kernel: u32,
    },
    Resnet {
        time_embed_dim: Option<u32>,
    },
    Transformer {
        heads: u32,
        context: u32,
        depth: u32,
        /// Whether `proj_in` and `proj_out` are stored as linear layers instead of 1x1 convolutions.
        is_linear: bool,
    },
    /// The VAE's single-head self-attention.
    Attention,
    Downsample,
    Upsample,
    /// The final norm, activation and convolution.
    Head,
}

/// A block's role in the UNet's skip connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Skip {
    None,
    /// The block's output is pushed onto the stack of skip connections.
    Push,
    /// The top of the stack is popped and concatenated to the block's input.
    Pop,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    /// The prefix of the block's weight names.
    pub path: String,
    pub kind: BlockKind,
    /// Input channels, including those of a skip connection.
    pub inputs: u32,
    pub outputs: u32,
    /// How many times the block's input has been downsampled by 2.
    pub level: u32,
    pub skip: Skip,
}

impl Block {
    /// The pixels of the block's input, if the first block's has this width and height.
    pub fn pixels(&self, (width, height): (u32, u32)) -> u64 {
        [width, height].iter().map(|dim| u64::from(dim.div_ceil(1 << self.level))).product()
    }

    pub fn layers(&self) -> Vec<Layer> {
        let (inputs, outputs) = (self.inputs, self.outputs);
        let layers = match self.kind {
            BlockKind::Conv { kernel } => vec![Layer::conv("", inputs, outputs, kernel).auxiliary()],
            BlockKind::Downsample | BlockKind::Upsample => {
                vec![Layer::conv("conv", inputs, outputs, 3).convolution()]
            }
            BlockKind::Head => {
                vec![
                    Layer::norm("conv_norm_out", inputs),
                    Layer::conv("conv_out", inputs, outputs, 3).auxiliary(),
                ]
            }
            BlockKind::Resnet { time_embed_dim } => resnet_layers(inputs, outputs, time_embed_dim),
            BlockKind::Transformer { context, depth, is_linear, .. } => {
                transformer_layers(outputs, context, depth, is_linear)
            }
            BlockKind::Attention => {
                let projections =
                    ["to_q", "to_k", "to_v", "to_out.0"].map(|name| Layer::linear(name, inputs, inputs));
                [&projections[..], &[Layer::norm("group_norm", inputs)]].concat()
            }
        };
        layers.into_iter().map(|layer| layer.with_prefix(&self.path)).collect()
    }
}

fn resnet_layers(inputs: u32, outputs: u32, time_embed_dim: Option<u32>) -> Vec<Layer> {
    let norm = |name, width| Layer { role: Role::ResnetNorm, ..Layer::norm(name, width) };
    let mut layers = vec![
        norm("norm1", inputs),
        Layer::conv("conv1", inputs, outputs, 3).convolution(),
        norm("norm2", outputs),
        Layer::conv("conv2", outputs, outputs, 3).convolution(),
    ];
    layers.extend(time_embed_dim.map(|width| Layer::linear("time_emb_proj", width, outputs).convolution()));
    layers
        .extend((inputs != outputs).then(|| Layer::conv("conv_shortcut", inputs, outputs, 1).convolution()));
    layers
}

fn transformer_layers(width: u32, context: u32, depth: u32, is_linear: bool) -> Vec<Layer> {
    let attention = |name: &'static str, source| {
        let unbiased = |name, inputs| Layer { bias: false, ..Layer::linear(name, inputs, width) };
        let out = Layer::linear("to_out.0", width, width);
        [unbiased("to_q", width), unbiased("to_k", source), unbiased("to_v", source), out]
            .map(|layer| layer.attention().with_prefix(name))
    };
    let norm = |name| Layer { role: Role::TransformerNorm, ..Layer::norm(name, width) };
    let inner = [
        &["norm1", "norm2", "norm3"].map(norm)[..],
        &attention("attn1", width),
        &attention("attn2", context),
        &[Layer::linear("ff.net.0.proj", width, 8 * width).projection()],
        &[Layer::linear("ff.net.2", 4 * width, width).projection()],
    ];
    let mut layers = vec![norm("norm")];
    let outer =
        |name| if is_linear { Layer::linear(name, width, width) } else { Layer::conv(name, width, width, 1) };
    layers.extend(["proj_in", "proj_out"].map(|name| outer(name).projection()));
    for number in 0..depth {
        layers.extend(
            inner
                .concat()
                .into_iter()
                .map(|layer| layer.with_prefix(&format!("transformer_blocks.{number}"))),
        );
    }
    layers
}

/// Builds a list of blocks, tracking the channels and the level from one to the next.
pub(crate) struct BlockList {
    blocks: Vec<Block>,
    skip_channels: Vec<u32>,
    channels: u32,
    level: u32,
}

impl BlockList {
    pub fn new(channels: u32, level: u32) -> Self {
        Self { blocks: Vec::new(), skip_channels: Vec::new(), channels, level }
    }

    pub fn add(&mut self, path: String, kind: BlockKind, outputs: u32) {
        self.add_with(Skip::None, path, kind, outputs);
    }

    pub fn add_with(&mut self, skip: Skip, path: String, kind: BlockKind, outputs: u32) {
        let skip_inputs = if skip == Skip::Pop { self.skip_channels.pop().unwrap_or(0) } else { 0 };
        self.blocks.push(Block {
            path,
            kind,
            inputs: self.channels + skip_inputs,
            outputs,
            level: self.level,
            skip,
        });
        self.channels = outputs;
        match kind {
            BlockKind::Downsample => self.level += 1,
            BlockKind::Upsample => self.level -= 1,
            _ => {}
        }
    }

    pub fn push_skip(&mut self) {
        if let Some(last) = self.blocks.last_mut() {
            last.skip = Skip::Push;
            self.skip_channels.push(last.outputs);
        }
    }

    pub fn finish(self) -> Vec<Block> {
        self.blocks
    }
}
