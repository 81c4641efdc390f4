//! What the large text encoders share. They run once for each prompt, in fp32, and may be larger than the device.

use anyhow::{Context, Result};
use coord_model::{Component, TensorInfo, Weights};
use tch::{Kind, Tensor};

use crate::nn::{Loader, Placement};
use crate::watchdog;
use crate::weight_files::read_stored;

type LoadBlock<B> = Box<dyn Fn(Loader) -> Result<B>>;

/// An encoder's blocks. The first ones stay on the device, and the others are loaded one at a time for each prompt.
pub(super) struct Blocks<B> {
    resident: Vec<B>,
    paths: Vec<String>,
    weights: Weights,
    component: Component,
    placement: Placement,
    load: LoadBlock<B>,
}

impl<B> Blocks<B> {
    /// `list` is the path of the numbered blocks. Those that fit in `resident_bytes` are loaded now.
    pub fn load(
        root: &Loader,
        list: &str,
        count: u32,
        resident_bytes: u64,
        load: LoadBlock<B>,
    ) -> Result<Self> {
        let (weights, paths) =
            (root.weights().clone(), Vec::from_iter((0..count).map(|number| format!("{list}.{number}"))));
        let mut bytes = 0;
        let resident = paths.iter().take_while(|path| {
            watchdog::mark_progress();
            bytes += weights.bytes_under(&format!("{path}."));
            bytes <= resident_bytes
        });
        let resident = resident.map(|path| load(root.child(path))).collect::<Result<_>>()?;
        Ok(Self { resident, paths, weights, component: root.component(), placement: root.placement, load })
    }

    pub fn for_each(&self, mut run: impl FnMut(&B)) -> Result<()> {
        let root = Loader::of(&self.weights, self.component, self.placement);
        for (number, path) in self.paths.iter().enumerate() {
            match self.resident.get(number) {
                Some(block) => run(block),
                None => run(&(self.load)(root.child(path))?),
            }
            watchdog::mark_progress();
        }
        Ok(())
    }
}

/// A table of token embeddings that stays in its file. It is up to a gigabyte, of which a prompt needs a few rows.
pub(super) struct TokenTable(TensorInfo, Placement);

impl TokenTable {
    pub fn open(loader: &Loader, name: &str) -> Result<Self> {
        let table = loader.weights().parts(name).and_then(<[_]>::first);
        Ok(Self(table.with_context(|| format!("the model has no {name}"))?.clone(), loader.placement))
    }

    /// The tokenizer has checked that its ids lie within the table.
    pub fn rows(&self, ids: &[u32]) -> Result<Tensor> {
        let rows =
            ids.iter().map(|&id| read_stored(&self.0.clone().rows(id, 1))).collect::<Result<Vec<_>>>()?;
        Ok(self.1.put(&Tensor::cat(&rows, 0)))
    }
}

/// Attention over `[tokens, heads, head_dim]` inputs with a bias on its scores, which fused kernels do not all take.
/// Returns `[tokens, heads * head_dim]`.
pub(super) fn biased_attention(
    [query, key, value]: [Tensor; 3],
    scale: f64,
    bias: Option<&Tensor>,
) -> Tensor {
    let mut scores = (query * scale).transpose(0, 1).bmm(&key.permute([1, 2, 0]));
    bias.inspect(|&bias| scores += bias);
    scores
        .softmax(2, Kind::Float)
        .to_kind(value.kind())
        .bmm(&value.transpose(0, 1))
        .transpose(0, 1)
        .flatten(1, 2)
}
