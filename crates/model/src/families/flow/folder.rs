//! The files of a flow-matching model: those of a diffusers folder, and the configs that a single file lacks.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::json;

use super::schedule::SchedulerConfig;
use super::{Kind, text, transformer};
use crate::families::{CONFIGS_METADATA_KEY, InferredConfigs};
use crate::files::{PIPELINE, SCHEDULER, SelectedFiles, Variant, is_config_file, select_weights};
use crate::stored::Index;
use crate::{Component, ModelError};

/// Selects the parts that the folder has. A job may name others apart from it.
pub(super) fn select_files(listed: &[String], prefer: Variant) -> Result<SelectedFiles, ModelError> {
    let configs = listed.iter().filter(|name| is_config_file(name));
    let mut selected = SelectedFiles::from_iter(configs.map(|name| (name.clone(), name.clone())));
    for component in
        Component::ALL.into_iter().filter(|component| listed.iter().any(|name| name == component.config()))
    {
        let found = select_weights(listed, &format!("{}/", component.folder()), component, prefer);
        selected.extend(if component == Component::Transformer { found? } else { found.unwrap_or_default() });
    }
    Ok(selected)
}

/// The configs of the transformer in a single file, and of its scheduler.
pub(super) fn single_file_configs(
    index: &Index,
    path: &Path,
    _: bool,
) -> Result<InferredConfigs, ModelError> {
    let embedded = index.metadata.get(CONFIGS_METADATA_KEY);
    if let Some(mut texts) =
        embedded.and_then(|json| serde_json::from_str::<BTreeMap<String, String>>(json).ok())
    {
        texts.retain(|name, _| is_config_file(name));
        return Ok(InferredConfigs { texts, warning: None });
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let incomplete = |problem| ModelError::file(&format!("file {name}"), problem);
    let (kind, shapes) = transformer::recognise(index).ok_or(ModelError::Missing("transformer".into()))?;
    let config = transformer::infer(kind, &shapes).map_err(incomplete)?;
    let is_distilled =
        if kind == Kind::Flux1 { config["guidance_embeds"] == false } else { kind.is_distilled_name(&name) };
    let mut configs = vec![
        (Component::Transformer.config(), config),
        (SCHEDULER, SchedulerConfig::published(kind, is_distilled)),
        (PIPELINE, json!({"is_distilled": is_distilled})),
    ];
    if kind == Kind::Anima {
        configs.push((
            Component::TextConditioner.config(),
            text::conditioner::infer(&shapes).map_err(incomplete)?,
        ));
    }
    let texts = configs.into_iter().map(|(name, config)| (name.into(), format!("{config:#}\n"))).collect();
    Ok(InferredConfigs { texts, warning: None })
}
