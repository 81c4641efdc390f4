//! A tensor that a job trains: its role, its names and its learning rate.

use crate::Component;

/// A parameter's role, which decides its initial value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ParameterKind {
    Factor(Factor),
    /// DoRA's norm for each row of an adapted weight.
    Magnitude,
    /// An untrained multiplier of a LoHa's change. LyCORIS limits a LoHa's norm by this, and leaves its factors alone.
    Scalar,
    /// What is added to a norm's weight or bias.
    NormChange,
    /// One of the base model's own weights.
    Weight,
    /// A textual inversion's vectors.
    Vectors,
    HyperWeight,
    HyperNormWeight,
    HyperBias,
}

/// One tensor of a layer's change. The change is made of one matrix for a LoRA, and of two for a LoKr or a LoHa.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Factor {
    /// The index of the matrix that it belongs to.
    pub matrix: usize,
    pub part: Part,
    pub init: Init,
}

/// A matrix is stored whole, or as `up` times `down`, or as a Tucker decomposition with a core between those.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Whole,
    Down,
    Core,
    Up,
    /// LoKr and LoHa store the `up` of a Tucker decomposition with its rank first.
    TransposedUp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    Zero,
    /// PyTorch's default for a linear layer: uniform, up to the reciprocal root of the number of inputs.
    Kaiming,
    /// With this standard deviation.
    Normal(f64),
}

/// One of a job's learning rates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RateSource {
    Main,
    Text,
    /// The second text encoder's, if it has its own.
    SecondText,
}

/// For the first and the second text encoder, the learning rate that it trains at, or `None` if it is frozen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TextRates(pub [Option<RateSource>; 2]);

/// A parameter's learning rate. The parameters that share one are a group, which is contiguous in the flat buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub source: RateSource,
    /// The multiplier of the parameter's layer.
    pub factor: f64,
    /// The multiplier of LoRA+.
    pub plus_ratio: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub component: Component,
    /// The name under which the trainer loads the parameter.
    pub path: String,
    /// The parameter's name in the exported file.
    pub name: String,
    pub shape: Vec<u32>,
    pub kind: ParameterKind,
    pub rate: Rate,
}

impl Parameter {
    pub(crate) fn new(component: Component, name: String, shape: Vec<u32>, kind: ParameterKind) -> Self {
        let rate = Rate { source: RateSource::Main, factor: 1.0, plus_ratio: 1.0 };
        Self { component, path: name.clone(), name, shape, kind, rate }
    }

    pub fn count(&self) -> u64 {
        self.shape.iter().map(|&dim| u64::from(dim)).product()
    }
}
