//! Where each layer's tensors are stored, in a diffusers folder and in the single files that ComfyUI loads. One table
//! serves for loading weights, exporting them and reading LoRA files, so the three cannot disagree.

use std::collections::HashMap;

use crate::layer::{Layer, join};
use crate::stored::{Index, TensorError, TensorInfo};
use crate::weights::Weights;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Diffusers,
    /// The names that the model's authors gave, which single files keep.
    Native,
}

/// Consecutive rows of a stored weight, and of its bias.
#[derive(Clone, Debug)]
pub struct Rows {
    /// The name of the stored weight.
    pub weight: String,
    pub first: u32,
    pub count: u32,
    /// How many rows the stored weight has.
    pub total: u32,
    /// Whether a matrix is stored as one vector.
    pub is_flat: bool,
}

impl Rows {
    fn whole(weight: String, count: u32) -> Self {
        Self { weight, first: 0, count, total: count, is_flat: false }
    }

    pub fn module(&self) -> &str {
        self.weight.trim_end_matches(".weight")
    }

    /// The stored name of the layer's tensor `name`, which is its weight or its bias.
    pub fn tensor(&self, name: &str) -> String {
        if name.ends_with(".bias") { join(self.module(), "bias") } else { self.weight.clone() }
    }
}

/// A layer, and for each layout the stored rows that make it up when they are concatenated.
#[derive(Clone, Debug)]
pub struct NamedLayer {
    pub layer: Layer,
    stored: [Vec<Rows>; 2],
}

impl From<Layer> for NamedLayer {
    fn from(layer: Layer) -> Self {
        let rows = Rows::whole(join(&layer.path, "weight"), layer.shape[0]);
        Self { layer, stored: [vec![rows.clone()], vec![rows]] }
    }
}

impl NamedLayer {
    pub fn stored(&self, layout: Layout) -> &[Rows] {
        &self.stored[layout as usize]
    }

    fn with(mut self, layout: Layout, rows: Vec<Rows>) -> Self {
        self.stored[layout as usize] = rows;
        self
    }

    /// The weight is a tensor of this exact name, such as a norm's `scale`.
    pub(super) fn in_tensor(self, layout: Layout, name: &str) -> Self {
        let rows = Rows::whole(name.into(), self.layer.shape[0]);
        self.with(layout, vec![rows])
    }

    pub(super) fn in_vector(self, layout: Layout, name: &str) -> Self {
        let rows = Rows { is_flat: true, ..Rows::whole(name.into(), self.layer.shape[0]) };
        self.with(layout, vec![rows])
    }

    pub(super) fn renamed(self, layout: Layout, module: &str) -> Self {
        self.in_tensor(layout, &join(module, "weight"))
    }

    /// The layer is the query (0), key (1) or value (2) rows of `module`.
    pub(super) fn in_third(self, layout: Layout, module: &str, which: u32) -> Self {
        let count = self.layer.shape[0];
        let rows =
            Rows { first: which * count, total: 3 * count, ..Rows::whole(join(module, "weight"), count) };
        self.with(layout, vec![rows])
    }

    /// The layer is several modules, each with its number of rows.
    pub(super) fn split(self, layout: Layout, modules: &[(&str, u32)]) -> Self {
        let rows = modules.iter().map(|&(module, count)| Rows::whole(join(module, "weight"), count));
        self.with(layout, rows.collect())
    }

    /// `module` holds the layer's second half first.
    pub(super) fn with_halves_swapped(self, layout: Layout, module: &str) -> Self {
        let total = self.layer.shape[0];
        let half = |first| Rows { first, total, ..Rows::whole(join(module, "weight"), total / 2) };
        self.with(layout, vec![half(total / 2), half(0)])
    }

    /// Puts the layer in a block, whose paths are given for coord, for diffusers and for single files.
    pub(super) fn within(mut self, [own, diffusers, native]: [&str; 3]) -> Self {
        for (stored, prefix) in self.stored.iter_mut().zip([diffusers, native]) {
            stored.iter_mut().for_each(|rows| rows.weight = join(prefix, &rows.weight));
        }
        Self { layer: self.layer.with_prefix(own), ..self }
    }
}

/// `count` numbered copies of a block. `paths` are those of the list, as in [`NamedLayer::within`].
pub(super) fn repeat(block: &[NamedLayer], count: u32, paths: [&str; 3]) -> Vec<NamedLayer> {
    let numbered = |number: u32| {
        let paths = paths.map(|path| join(path, &number.to_string()));
        block.iter().map(move |layer| layer.clone().within(paths.each_ref().map(String::as_str)))
    };
    (0..count).flat_map(numbered).collect()
}

/// What precedes `anchor` in the names that end with it, shortest first. Tools save the same tensors under prefixes
/// such as `model.diffusion_model.`.
pub(super) fn prefixes<'a>(files: &[&'a Index], anchor: &str) -> Vec<&'a str> {
    let names = files.iter().flat_map(|file| file.tensors.keys());
    let mut found: Vec<_> = names
        .filter_map(|name| name.strip_suffix(anchor))
        .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))
        .collect();
    found.sort_by_key(|prefix| (prefix.len(), *prefix));
    found
}

fn lookup<'a>(files: &[&'a Index], name: &str) -> Option<&'a TensorInfo> {
    let get = |name: &str| files.iter().find_map(|file| file.tensors.get(name));
    // ComfyUI saves FLUX's norms under either name.
    get(name).or_else(|| get(&format!("{}.weight", name.strip_suffix(".scale")?)))
}

/// Fails unless the files hold every tensor of `layers` with the expected shape.
pub(super) fn find(files: &[&Index], layers: &[NamedLayer]) -> Result<Weights, TensorError> {
    let found = |&(layout, prefix): &(Layout, &str)| {
        let stored = layers.iter().flat_map(|layer| layer.stored(layout));
        stored.filter(|rows| lookup(files, &format!("{prefix}{}", rows.weight)).is_some()).count()
    };
    let candidates = [Layout::Native, Layout::Diffusers].into_iter().flat_map(|layout| {
        let anchor = layers.first().map_or("", |layer| &layer.stored(layout)[0].weight);
        prefixes(files, anchor).into_iter().take(8).chain([""]).map(move |prefix| (layout, prefix))
    });
    let (layout, prefix) = candidates.max_by_key(found).unwrap_or((Layout::Diffusers, ""));
    let mut tensors = HashMap::new();
    for named in layers {
        for (name, shape) in named.layer.tensors() {
            let part = |rows: &Rows| {
                let stored_name = format!("{prefix}{}", rows.tensor(&name));
                let info =
                    lookup(files, &stored_name).ok_or_else(|| TensorError::Missing(stored_name.clone()))?;
                let info = match info.shape.len() {
                    // A causal 3-D convolution pads a single frame with zeros in front, so only its last slice acts.
                    5 => info.clone().last_along(2),
                    1 if rows.is_flat => info.clone().unflattened(rows.total),
                    _ => info.clone(),
                };
                Ok(info
                    .shaped(&stored_name, &[&[rows.total], &shape[1..]].concat())?
                    .rows(rows.first, rows.count))
            };
            let parts = named.stored(layout).iter().map(part).collect::<Result<_, TensorError>>()?;
            tensors.insert(name, parts);
        }
    }
    Ok(Weights(tensors))
}
