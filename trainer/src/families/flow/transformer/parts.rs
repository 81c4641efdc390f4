//! What the transformers share: patches, positions, attention over normalised heads, and feed-forward layers.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::fused::Gate;
use crate::nn::layers::{Linear, gated};
use crate::nn::norms::RmsNorm;
use crate::nn::rotary::Rotary;
use crate::nn::{AttentionKernel, Loader, attend};
use crate::watchdog;

/// The names of every transformer's inputs: [`Grid::to_patches`], the timesteps' features, and the rotary embedding.
pub const PATCHES: &str = "patches";
pub const TIME: &str = "time";
pub const TURNS: &str = "turns";

/// The order of the values in a token, which covers 2x2 latents.
#[derive(Clone, Copy)]
pub enum PatchOrder {
    ChannelsFirst,
    ChannelsLast,
}

/// The number of images, and the rows and columns of tokens in each.
#[derive(Clone, Copy)]
pub struct Grid {
    pub batch: i64,
    pub rows: i64,
    pub columns: i64,
}

impl Grid {
    pub fn of(latents: &Tensor) -> Self {
        let size = latents.size();
        Self { batch: size[0], rows: size[2] / 2, columns: size[3] / 2 }
    }

    pub fn tokens(self) -> i64 {
        self.rows * self.columns
    }

    /// Each token's row and column.
    pub fn cells(self) -> impl Iterator<Item = (i64, i64)> {
        (0..self.tokens()).map(move |token| (token / self.columns, token % self.columns))
    }

    /// The grid of the result of [`Self::to_patches`], and those patches as `[batch, tokens, values]`.
    pub fn with_tokens(patches: &Tensor) -> (Self, Tensor) {
        let size = patches.size();
        (Self { batch: size[0], rows: size[1], columns: size[2] }, patches.flatten(1, 2))
    }

    /// Returns `[batch, rows, columns, values]`.
    pub fn to_patches(self, latents: &Tensor, order: PatchOrder) -> Tensor {
        let dims = match order {
            PatchOrder::ChannelsFirst => [0, 2, 4, 1, 3, 5],
            PatchOrder::ChannelsLast => [0, 2, 4, 3, 5, 1],
        };
        latents.reshape([self.batch, -1, self.rows, 2, self.columns, 2]).permute(dims).reshape([
            self.batch,
            self.rows,
            self.columns,
            -1,
        ])
    }

    /// Returns the latents in fp32.
    pub fn to_latents(self, tokens: &Tensor, order: PatchOrder) -> Tensor {
        let (patch, dims) = match order {
            PatchOrder::ChannelsFirst => ([-1, 2, 2], [0, 3, 1, 4, 2, 5]),
            PatchOrder::ChannelsLast => ([2, 2, -1], [0, 5, 1, 3, 2, 4]),
        };
        let split = tokens.reshape([[self.batch, self.rows, self.columns], patch].concat());
        split.permute(dims).reshape([self.batch, -1, 2 * self.rows, 2 * self.columns]).to_kind(Kind::Float)
    }
}

/// Loads a numbered list of blocks, each with whether it has trainable parameters.
pub fn load_list<B>(
    root: &Loader,
    list: &str,
    count: u32,
    load: impl Fn(&Loader) -> Result<B>,
) -> Result<Vec<(B, bool)>> {
    let block = |number| {
        watchdog::mark_progress();
        let loader = root.child(&format!("{list}.{number}"));
        Ok((load(&loader)?, loader.trains()))
    };
    (0..count).map(block).collect()
}

/// Fuses the layers `names`, which share their input.
pub fn fused(loader: &Loader, names: &[&str]) -> Result<Linear> {
    Linear::join(&Vec::from_iter(names.iter().map(|name| loader.child(name))))
}

/// The RMS norms of each query head and each key head (Dehghani et al., 2023).
pub struct HeadNorms {
    pub norms: [RmsNorm; 2],
    pub head_dim: i64,
}

impl HeadNorms {
    pub fn load(loader: &Loader, names: [&str; 2], head_dim: u32, eps: f64) -> Result<Self> {
        let norms =
            [RmsNorm::load(loader.child(names[0]), eps)?, RmsNorm::load(loader.child(names[1]), eps)?];
        Ok(Self { norms, head_dim: head_dim.into() })
    }

    /// Splits the projected queries, keys and values into `[batch, tokens, heads, head_dim]`, and normalises the
    /// first two.
    pub fn split(&self, projected: &[Tensor]) -> [Tensor; 3] {
        let heads = |part: usize| projected[part].unflatten(2, [-1, self.head_dim]);
        [self.norms[0].forward(&heads(0)), self.norms[1].forward(&heads(1)), heads(2)]
    }
}

/// Attention over the heads of [`HeadNorms::split`]. Returns `[batch, tokens, width]`.
pub fn attention(
    [query, key, value]: [Tensor; 3],
    rotary: Option<&Rotary>,
    kernel: AttentionKernel,
) -> Tensor {
    let [query, key] =
        [query, key].map(|heads| rotary.iter().fold(heads, |heads, rotary| rotary.apply(&heads)));
    // Grouped-query attention. Not every vendor's fused kernel takes fewer key heads than query heads.
    let repeats = query.size()[2] / key.size()[2];
    let repeated = |heads: Tensor| match repeats {
        1 => heads,
        _ => heads.unsqueeze(3).expand([-1, -1, -1, repeats, -1], false).flatten(2, 3),
    };
    let inputs = [query, repeated(key), repeated(value)].map(|heads| heads.transpose(1, 2));
    attend(kernel, &inputs, false).transpose(1, 2).flatten(2, 3)
}

#[derive(Clone, Copy)]
pub enum Activation {
    Silu,
    Gelu,
    TanhGelu,
    SwiGlu,
}

impl Activation {
    pub fn apply(self, x: &Tensor) -> Tensor {
        match self {
            Self::Silu => x.silu(),
            Self::Gelu => x.gelu("none"),
            Self::TanhGelu => x.gelu("tanh"),
            Self::SwiGlu => gated(x, Gate::SwiGlu),
        }
    }
}

pub struct Mlp {
    first: Linear,
    activation: Activation,
    second: Linear,
}

impl Mlp {
    pub fn load(loader: &Loader, first: &[&str], activation: Activation, second: &str) -> Result<Self> {
        Ok(Self { first: fused(loader, first)?, activation, second: Linear::load(loader.child(second))? })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        let hidden = self.activation.apply(&self.first.forward(x));
        self.second.forward(&hidden)
    }
}
