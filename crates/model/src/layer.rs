//! A layer's name and shape, which is all that adapters and the memory estimate need.

/// The set of LoRA targets that a layer belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Never adapted.
    Fixed,
    Attention,
    /// A feed-forward layer, or a projection into or out of a transformer block.
    Projection,
    /// A layer in a ResNet block, a downsampler or an upsampler.
    Convolution,
    /// A layer that is usually left alone, such as a modulation or a UNet's first convolution.
    Auxiliary,
    /// A norm in one of a UNet's transformers.
    TransformerNorm,
    ResnetNorm,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// The name under which the trainer loads the module. It is the one in diffusers or transformers, if they have it.
    pub path: String,
    /// The shape of `weight`, with the output dimension first.
    pub shape: Vec<u32>,
    pub bias: bool,
    pub role: Role,
}

/// Joins two parts of a weight's name, either of which may be empty.
pub fn join(prefix: &str, name: &str) -> String {
    [prefix, name].join(".").trim_matches('.').to_owned()
}

/// Whether a layer lies in one of a network's repeated blocks, and not before or after them.
pub fn is_in_block(path: &str) -> bool {
    path.split('.')
        .any(|part| ["block", "blocks", "layers", "_refiner"].iter().any(|end| part.ends_with(end)))
}

impl Layer {
    fn new(path: &str, shape: &[u32]) -> Self {
        Self { path: path.to_owned(), shape: shape.to_vec(), bias: true, role: Role::Fixed }
    }

    pub(crate) fn linear(path: &str, inputs: u32, outputs: u32) -> Self {
        Self::new(path, &[outputs, inputs])
    }

    /// A linear layer without a bias.
    pub(crate) fn matrix(path: &str, inputs: u32, outputs: u32, role: Role) -> Self {
        Self { bias: false, role, ..Self::linear(path, inputs, outputs) }
    }

    /// A norm without a bias.
    pub(crate) fn scale(path: &str, width: u32) -> Self {
        Self { bias: false, ..Self::norm(path, width) }
    }

    pub(crate) fn norm(path: &str, width: u32) -> Self {
        Self::new(path, &[width])
    }

    pub(crate) fn embedding(path: &str, rows: u32, width: u32) -> Self {
        Self { bias: false, ..Self::new(path, &[rows, width]) }
    }

    pub(crate) fn conv(path: &str, inputs: u32, outputs: u32, kernel: u32) -> Self {
        Self::new(path, &[outputs, inputs, kernel, kernel])
    }

    pub(crate) fn attention(self) -> Self {
        Self { role: Role::Attention, ..self }
    }

    pub(crate) fn projection(self) -> Self {
        Self { role: Role::Projection, ..self }
    }

    pub(crate) fn auxiliary(self) -> Self {
        Self { role: Role::Auxiliary, ..self }
    }

    pub(crate) fn convolution(self) -> Self {
        Self { role: Role::Convolution, ..self }
    }

    pub(crate) fn with_prefix(self, prefix: &str) -> Self {
        Self { path: join(prefix, &self.path), ..self }
    }

    /// The names and shapes of the layer's weight and bias.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Vec<u32>)> + use<> {
        let bias = self.bias.then(|| (join(&self.path, "bias"), self.shape[..1].to_vec()));
        [(join(&self.path, "weight"), self.shape.clone())].into_iter().chain(bias)
    }

    pub fn is_3x3(&self) -> bool {
        self.shape.len() == 4 && self.shape.ends_with(&[3, 3])
    }

    /// The number of elements in `weight`.
    pub fn weights(&self) -> u64 {
        self.shape.iter().map(|&dim| u64::from(dim)).product()
    }
}

pub fn total_weights(layers: &[Layer]) -> u64 {
    layers.iter().map(Layer::weights).sum()
}

pub(crate) fn largest_weight(layers: &[Layer]) -> u64 {
    layers.iter().map(Layer::weights).max().unwrap_or(0)
}
