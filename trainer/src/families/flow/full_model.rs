//! Exports a fully fine-tuned transformer: as the single file that ComfyUI loads, or in a diffusers folder with the
//! base model's other parts.

use std::collections::BTreeMap;

use anyhow::Result;
use coord_model::families::CONFIGS_METADATA_KEY;
use coord_model::families::flow::names::Layout;
use coord_model::files::{PIPELINE, SCHEDULER, is_config_file};
use coord_model::stored::Index;
use coord_model::{Component, Model, ModelSpec};
use tch::{Kind, Tensor};

use super::architecture;
use crate::parameters::Parameters;
use crate::tensor_file::{Content, Entry, FileMetadata};
use crate::weight_files::{dims, read_stored, read_weight, saved_kind};

/// A component's tensors in one layout. A stored tensor may be made of several layers, or of a part of one.
fn entries<'a>(
    model: &'a Model,
    parameters: &'a Parameters,
    component: Component,
    layout: Layout,
    kind: Kind,
) -> Result<Vec<Entry<'a>>> {
    let mut stored = BTreeMap::<_, (Vec<i64>, BTreeMap<u32, (String, i64, i64)>)>::new();
    for named in architecture(model)?.named_layers(component) {
        for (name, shape) in named.layer.tensors() {
            let mut first_row = 0;
            for rows in named.stored(layout) {
                let shape = dims(&[&[rows.total], &shape[1..]].concat());
                let shape = if rows.is_flat { vec![shape.iter().product()] } else { shape };
                let (_, parts) = stored.entry(rows.tensor(&name)).or_insert((shape, BTreeMap::new()));
                parts.insert(rows.first, (name.clone(), first_row, rows.count.into()));
                first_row += i64::from(rows.count);
            }
        }
    }
    let part = move |(name, first_row, count): &(String, i64, i64)| {
        let trained = parameters.leaf(component, name.clone()).map(|(_, leaf)| Ok(leaf.detach()));
        Ok(trained
            .unwrap_or_else(|| read_weight(model.weights(component), name))?
            .narrow(0, *first_row, *count))
    };
    let entry = |(name, (shape, parts)): (_, (_, BTreeMap<_, _>))| {
        let make = move || match &parts.values().map(part).collect::<Result<Vec<Tensor>>>()?[..] {
            [whole] => Ok(whole.shallow_clone()),
            several => Ok(Tensor::cat(several, 0)),
        };
        Entry { name, shape, kind, make: Box::new(make) }
    };
    Ok(stored.into_iter().map(entry).collect())
}

fn texts(model: &Model, is_wanted: impl Fn(&str) -> bool) -> Result<BTreeMap<String, String>> {
    let names = model.files.0.keys().filter(|name| is_wanted(name));
    names.map(|name| Ok((name.clone(), model.files.text(name)?))).collect()
}

pub(super) fn single_file<'a>(
    model: &'a Model,
    parameters: &'a Parameters,
    kind: Kind,
    mut metadata: FileMetadata,
) -> Result<Content<'a>> {
    let mut components = architecture(model)?.components();
    components.retain(|component| matches!(component, Component::Transformer | Component::TextConditioner));
    let is_own = |name: &str| {
        [SCHEDULER, PIPELINE].contains(&name) || components.iter().any(|own| own.config() == name)
    };
    metadata.insert(CONFIGS_METADATA_KEY.into(), serde_json::to_string(&texts(model, is_own)?)?);
    let mut all = Vec::new();
    for &component in &components {
        all.extend(entries(model, parameters, component, Layout::Native, kind)?);
    }
    Ok(Content::tensors(all, metadata))
}

/// All that a frozen component's files hold, including the layers that coord does not run.
fn copied_entries(model: &Model, component: Component) -> Result<Vec<Entry<'static>>> {
    let mut entries = Vec::new();
    for (_, path) in component.weight_files(&model.files.0) {
        for (name, info) in Index::read(path)?.tensors {
            // The only other tensors are counters, such as a batch norm's, which nothing reads.
            if let Ok(kind) = saved_kind(&info) {
                entries.push(Entry {
                    name,
                    shape: dims(&info.shape),
                    kind,
                    make: Box::new(move || read_stored(&info)),
                });
            }
        }
    }
    Ok(entries)
}

pub(super) fn folder<'a>(
    model: &'a Model,
    parameters: &'a Parameters,
    kind: Kind,
) -> Result<Vec<(String, Content<'a>)>> {
    let mut files = Vec::new();
    for component in model.spec.components() {
        let tensors = match component {
            Component::Transformer => entries(model, parameters, component, Layout::Diffusers, kind)?,
            _ => copied_entries(model, component)?,
        };
        files.push((
            component.weights().into(),
            Content::tensors(tensors, [("format".into(), "pt".into())].into()),
        ));
    }
    let mut texts = texts(model, is_config_file)?;
    let index = texts.remove(PIPELINE).unwrap_or("{}\n".into());
    let texts = texts.into_iter().chain([(PIPELINE.into(), index)]);
    files.extend(texts.map(|(name, text)| (name, Content::Bytes(text.into()))));
    Ok(files)
}
