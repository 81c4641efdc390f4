//! Matches a job's adapter settings and patterns against a model's layers.

use std::collections::HashSet;

use crate::Component;
use crate::adapter::{LayerAdapter, Lora, LoraFormat, Pattern};
use crate::layer::{Layer, join};
use crate::parameters::{Rate, RateSource};
use crate::spec::ModelSpec;

/// Each layer with the names that patterns are matched against: with and without its component's.
fn named_layers(spec: &dyn ModelSpec, component: Component) -> impl Iterator<Item = (Layer, Vec<String>)> {
    let mut others = spec.other_layer_names(component);
    spec.layers(component).into_iter().map(move |layer| {
        let paths = [layer.path.clone()].into_iter().chain(others.remove(&layer.path).unwrap_or_default());
        (layer, paths.flat_map(|path| [join(component.folder(), &path), path]).collect())
    })
}

impl Lora {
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
