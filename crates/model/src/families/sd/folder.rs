//! The files of a Stable Diffusion pipeline in a diffusers folder.

use crate::files::{MERGES, SCHEDULER, SelectedFiles, TOKENIZER, VOCABULARY, Variant, select_weights};
use crate::{Component, ModelError};

pub(super) fn select_files(listed: &[String], prefer: Variant) -> Result<SelectedFiles, ModelError> {
    let has = |file: &str| listed.iter().any(|listed| listed == file);
    let mut components = vec![Component::Unet, Component::Vae, Component::TextEncoder];
    components.extend(Some(Component::TextEncoder2).filter(|second| has(second.config())));
    let tokenizer: &[_] =
        if has(TOKENIZER) && !has(VOCABULARY) { &[TOKENIZER] } else { &[VOCABULARY, MERGES] };
    let configs = components.iter().map(|component| component.config());
    let mut selected = SelectedFiles::new();
    for name in configs.chain([SCHEDULER]).chain(tokenizer.iter().copied()) {
        if !has(name) {
            return Err(ModelError::Missing(name.into()));
        }
        selected.push((name.into(), name.into()));
    }
    for component in components {
        selected.extend(select_weights(listed, &format!("{}/", component.folder()), component, prefer)?);
    }
    Ok(selected)
}
