//! Chooses the layers to adapt, and each one's rank and learning rate.

use std::collections::HashSet;

use super::{LayerAdapter, Pattern, Structure};
use crate::Component;
use crate::layer::{Layer, Role, join};
use crate::parameters::{Rate, RateSource};
use crate::spec::{LoraFormat, ModelSpec};
use crate::trainable::TextRates;

/// A job's adapters, of any kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub structure: Structure,
    /// Whether feed-forward layers and the transformers' `proj_in` and `proj_out` are adapted too.
    pub adapts_projections: bool,
    /// Whether every layer is adapted that can be.
    pub adapts_all: bool,
    /// If this is not empty, only layers that match are adapted.
    pub include: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
    pub defaults: LayerSettings,
    /// Other settings for the layers that match. Of two that set a value, the later one wins.
    pub overrides: Vec<(Vec<Pattern>, LayerSettings)>,
    pub text: TextRates,
    /// Whether the norm of each layer's change is limited after every step.
    pub limits_norm: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LayerSettings {
    pub rank: Option<u32>,
    pub alpha: Option<f64>,
    /// LoCon: with this rank for 3x3 convolutions, the ResNet blocks are adapted. Their other layers use `rank`.
    pub conv_rank: Option<u32>,
    pub conv_alpha: Option<f64>,
    /// A multiplier of the learning rate.
    pub rate: Option<f64>,
    /// A further multiplier for the `up` factors, as in LoRA+ (Hayou et al., 2024).
    pub plus_ratio: Option<f64>,
}

impl LayerSettings {
    fn or(self, other: Self) -> Self {
        Self {
            rank: self.rank.or(other.rank),
            alpha: self.alpha.or(other.alpha),
            conv_rank: self.conv_rank.or(other.conv_rank),
            conv_alpha: self.conv_alpha.or(other.conv_alpha),
            rate: self.rate.or(other.rate),
            plus_ratio: self.plus_ratio.or(other.plus_ratio),
        }
    }

    /// An alpha of zero means the rank, as it does in kohya's trainer.
    pub fn rank_and_alpha(self, is_3x3: bool) -> (u32, f64) {
        let (rank, alpha) = match self.conv_rank.filter(|_| is_3x3) {
            Some(rank) => (rank, self.conv_alpha),
            None => (self.rank.unwrap_or(1), self.alpha),
        };
        (rank, alpha.filter(|&alpha| alpha > 0.0).unwrap_or(rank.into()))
    }
}

/// Each layer with the names that patterns are matched against: with and without its component's.
fn named_layers(spec: &dyn ModelSpec, component: Component) -> impl Iterator<Item = (Layer, Vec<String>)> {
    let mut others = spec.other_layer_names(component);
    spec.layers(component).into_iter().map(move |layer| {
        let paths = [layer.path.clone()].into_iter().chain(others.remove(&layer.path).unwrap_or_default());
        (layer, paths.flat_map(|path| [join(component.folder(), &path), path]).collect())
    })
}

impl Lora {
    fn targets(&self, role: Role, settings: LayerSettings) -> bool {
        let adapts_resnets = self.adapts_all || settings.conv_rank.is_some();
        match role {
            Role::Fixed => false,
            Role::Attention => true,
            Role::Projection => self.adapts_projections,
            Role::Auxiliary => self.adapts_all,
            Role::Convolution => adapts_resnets,
            Role::TransformerNorm => self.structure.norms && self.adapts_projections,
            Role::ResnetNorm => self.structure.norms && adapts_resnets,
        }
    }

    /// The highest ranks of any layer. Memory plans assume these for all layers, and that no pattern leaves one out.
    pub(crate) fn largest(&self) -> LayerSettings {
        let all = || self.overrides.iter().map(|(_, settings)| settings).chain([&self.defaults]);
        let (rank, conv_rank) = (all().filter_map(|one| one.rank), all().filter_map(|one| one.conv_rank));
        LayerSettings { rank: rank.max(), conv_rank: conv_rank.max(), ..Default::default() }
    }

    pub(crate) fn may_adapt(&self, layer: &Layer) -> bool {
        layer.shape.len() > 1 && self.targets(layer.role, self.largest())
    }

    pub fn adapters(&self, spec: &dyn ModelSpec) -> Vec<LayerAdapter> {
        let format = if self.structure.is_plain_lora() { spec.lora_format() } else { LoraFormat::Kohya };
        let of_component = |(component, source): (Component, RateSource)| {
            let modules = spec.lora_modules(component);
            named_layers(spec, component).filter_map(move |(layer, names)| {
                let matches = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(&names));
                let overrides = self.overrides.iter().filter(|(patterns, _)| matches(patterns));
                let settings = overrides.fold(self.defaults, |earlier, (_, later)| later.or(earlier));
                let rate = Rate { source, factor: settings.rate.unwrap_or(1.0), plus_ratio: 1.0 };
                let is_chosen = self.targets(layer.role, settings)
                    && (self.include.is_empty() || matches(&self.include))
                    && !matches(&self.exclude)
                    && rate.factor > 0.0;
                let module = modules[&layer.path][0].clone();
                is_chosen.then(|| self.adapter(component, layer, module, format, settings, rate))
            })
        };
        self.text.with_denoiser(spec).flat_map(of_component).collect()
    }

    /// A pattern that is meant to choose adapted layers, and matches none of them.
    pub fn idle_pattern(&self, spec: &dyn ModelSpec) -> Option<&Pattern> {
        let adapted = HashSet::<_>::from_iter(
            self.adapters(spec).into_iter().map(|own| (own.component, own.layer.path)),
        );
        let mut names = Vec::new();
        for (component, _) in self.text.with_denoiser(spec) {
            let layers = named_layers(spec, component)
                .filter(|(layer, _)| adapted.contains(&(component, layer.path.clone())));
            names.extend(layers.flat_map(|(_, names)| names));
        }
        let overrides = self.overrides.iter().filter(|(_, settings)| settings.rate != Some(0.0));
        self.include
            .iter()
            .chain(overrides.flat_map(|(patterns, _)| patterns))
            .find(|pattern| !pattern.matches(&names))
    }

    /// A pattern that matches no layer of the model, and so is most likely mistyped.
    pub fn unmatched_pattern(&self, spec: &dyn ModelSpec) -> Option<&Pattern> {
        let components = [&[spec.denoiser()], spec.text_encoders()].concat();
        let names = Vec::from_iter(
            components
                .into_iter()
                .flat_map(|component| named_layers(spec, component))
                .flat_map(|(_, names)| names),
        );
        let overridden = self.overrides.iter().flat_map(|(patterns, _)| patterns);
        self.include.iter().chain(&self.exclude).chain(overridden).find(|pattern| !pattern.matches(&names))
    }
}
