//! Completes a flow-matching model with the parts that a job names apart from its base: text encoders, a VAE and
//! tokenizers. Each may be a single file, a folder or a hub repository of its own, or a whole pipeline.

use std::path::{Path, PathBuf};

use coord_download::Progress;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{ModelLocation, ModelRequest, Source, find};
use crate::families::flow::kind::T5_TOKENIZER_REPOSITORY;
use crate::families::flow::schedule::SchedulerConfig;
use crate::families::flow::{Kind, text, transformer, vae};
use crate::files::{
    ADDED_TOKENS, MERGES, PIPELINE, SCHEDULER, SINGLE_FILE, SelectedFiles, TOKENIZER, VOCABULARY, Variant,
    is_config_file, select_weights,
};
use crate::hub::{Fetched, Hub};
use crate::stored::{Index, TensorError};
use crate::{Component, ModelError, ModelFiles};

type Configs = Result<Vec<(Component, Value)>, TensorError>;

/// One key under `[model]` that names weights.
struct Part {
    key: &'static str,
    needed: &'static str,
    components: &'static [Component],
    /// The config of each of the components that some weight files hold.
    infer: fn(&[&Index], Kind) -> Configs,
}

pub(super) struct Assembly<'a> {
    pub source: &'a mut Source,
    pub hub: &'a Hub,
    pub header_folder: Option<&'a Path>,
    pub progress: Progress<'a>,
}

impl Assembly<'_> {
    pub fn complete(&mut self, request: &ModelRequest) -> Result<(), ModelError> {
        let kind = transformer::kind_in(&self.source.files)?;
        let text = Part {
            key: "text_encoder",
            needed: kind.parts().text_encoder,
            components: match kind {
                Kind::Flux1 => &[Component::TextEncoder, Component::TextEncoder2],
                _ => &[Component::TextEncoder],
            },
            infer: text::infer,
        };
        let vae = Part {
            key: "vae",
            needed: kind.parts().vae,
            components: &[Component::Vae],
            infer: |files, _| {
                vae::infer(files).into_iter().map(|config| Ok((Component::Vae, config?))).collect()
            },
        };
        self.add_part(kind, &text, &request.text_encoders)?;
        self.add_part(kind, &vae, request.vae.as_slice())?;
        self.add_tokenizers(kind, &request.tokenizers)?;
        if let Some(is_distilled) = request.distilled {
            let mut config: Map<String, Value> =
                if self.has(PIPELINE) { self.source.files.json(PIPELINE)? } else { Map::new() };
            config.insert("is_distilled".into(), is_distilled.into());
            self.source.write(PIPELINE, format!("{:#}\n", Value::from(config)))?;
        }
        // A single file's scheduler was inferred from its name.
        if !self.has(SCHEDULER) || request.distilled.is_some() && self.has(SINGLE_FILE) {
            let config = SchedulerConfig::published(kind, request.distilled.unwrap_or(false));
            self.source.write(SCHEDULER, format!("{config:#}\n"))?;
        }
        Ok(())
    }

    fn has(&self, name: &str) -> bool {
        self.source.files.0.contains_key(name)
    }

    fn has_component(&self, component: Component) -> bool {
        self.has(component.config()) && !component.weight_files(&self.source.files.0).is_empty()
    }

    /// Takes one of `found`'s files into the model, under another name.
    fn take(&mut self, found: &Fetched, name: &str, as_name: String) {
        self.source
            .published
            .extend(found.published.get(name).map(|listed| (as_name.clone(), listed.clone())));
        self.source.files.0.extend(found.files.0.get(name).map(|path| (as_name, path.clone())));
    }

    fn remove_folder(&mut self, folder: &str) {
        let is_kept = |name: &String| name.split('/').next() != Some(folder);
        self.source.files.0.retain(|name, _| is_kept(name));
        self.source.published.retain(|name, _| is_kept(name));
    }

    fn add_part(&mut self, kind: Kind, part: &Part, locations: &[ModelLocation]) -> Result<(), ModelError> {
        let (model, key, needed) = (kind.name(), part.key, part.needed);
        for location in locations {
            let first = part.components[0];
            let choose = |listed: &[String], prefer| select_part(listed, part.components, prefer);
            let not_the_part = |problem| ModelError::NotThePart {
                name: location.name_or_path.clone(),
                key,
                problem,
                model,
                needed,
            };
            let found = match find(
                self.hub,
                location,
                None,
                first.weights(),
                choose,
                self.header_folder,
                self.progress,
            ) {
                Err(ModelError::NoSuchPath(_)) => return Err(not_the_part("does not exist")),
                found => found?,
            };
            self.source.warnings.extend(found.warning.clone());
            if part.components.iter().any(|component| found.files.0.contains_key(component.config())) {
                // Only a pipeline's files include configs, and they have their standard names.
                for component in
                    part.components.iter().filter(|component| found.files.0.contains_key(component.weights()))
                {
                    self.remove_folder(component.folder());
                }
                let is_new = |name: &&String| !name.contains("tokenizer") || !self.has(name);
                for name in Vec::from_iter(found.files.0.keys().filter(is_new)) {
                    self.take(&found, name, name.clone());
                }
                continue;
            }
            let configs = infer(part, kind, &location.name_or_path, found.files.0.values())?;
            if configs.is_empty() {
                return Err(not_the_part("is another kind of model"));
            }
            for (component, config) in configs {
                self.remove_folder(component.folder());
                for name in found.files.0.keys() {
                    self.take(&found, name, name.replace(first.weights(), component.weights()));
                }
                self.source.write(component.config(), format!("{config:#}\n"))?;
            }
        }
        // Some single files hold the whole pipeline.
        let single_file = self.source.files.0.get(SINGLE_FILE).cloned();
        for (component, config) in infer(part, kind, &self.source.name, single_file.iter())? {
            if !self.has(component.config()) {
                self.source.write(component.config(), format!("{config:#}\n"))?;
            }
        }
        match part.components.iter().filter(|&&component| self.has_component(component)).count() {
            0 => Err(ModelError::MissingPart { model, key, needed }),
            found if found < part.components.len() => Err(ModelError::WrongPart { model, key, needed }),
            _ => Ok(()),
        }
    }

    fn add_tokenizers(&mut self, kind: Kind, locations: &[ModelLocation]) -> Result<(), ModelError> {
        let t5_file = kind.t5_tokenizer_folder().map(|folder| format!("{folder}/tokenizer.json"));
        locations.iter().try_for_each(|location| self.add_tokenizer(location, t5_file.as_deref()))?;
        let qwen = kind.qwen_tokenizer_repository().filter(|_| !self.has(TOKENIZER) && !self.has(VOCABULARY));
        let t5 = t5_file.as_ref().filter(|file| !self.has(file)).map(|_| T5_TOKENIZER_REPOSITORY);
        for repository in qwen.into_iter().chain(t5) {
            let location = ModelLocation { name_or_path: repository.into(), path: PathBuf::new() };
            self.add_tokenizer(&location, t5_file.as_deref())
                .map_err(|cause| ModelError::NoTokenizer { repository, cause: Box::new(cause) })?;
        }
        Ok(())
    }

    /// `t5_file` is the name of the T5 tokenizer's file, for a family that has one.
    fn add_tokenizer(&mut self, location: &ModelLocation, t5_file: Option<&str>) -> Result<(), ModelError> {
        let found = find(
            self.hub,
            location,
            None,
            TOKENIZER,
            |listed, _| select_tokenizer(listed),
            None,
            self.progress,
        )?;
        self.source.warnings.extend(found.warning.clone());
        match t5_file {
            Some(file) if found.files.0.len() == 1 && is_unigram(&found.files) => {
                self.take(&found, TOKENIZER, file.into())
            }
            _ => {
                self.remove_folder("tokenizer");
                found.files.0.keys().for_each(|name| self.take(&found, name, name.clone()));
            }
        }
        Ok(())
    }
}

fn infer<'a>(
    part: &Part,
    kind: Kind,
    name: &str,
    paths: impl Iterator<Item = &'a PathBuf>,
) -> Result<Vec<(Component, Value)>, ModelError> {
    let unusable = |problem: String| ModelError::file(&format!("file {name}"), problem);
    let indices: Vec<_> = paths
        .map(|path| Index::read(path))
        .collect::<Result<_, _>>()
        .map_err(|problem| unusable(problem.to_string()))?;
    (part.infer)(&Vec::from_iter(&indices), kind).map_err(|problem| unusable(problem.to_string()))
}

/// From a pipeline, the components with their configs and tokenizers. From any other folder, its weights.
fn select_part(
    listed: &[String],
    components: &[Component],
    prefer: Variant,
) -> Result<SelectedFiles, ModelError> {
    let present = Vec::from_iter(
        components.iter().filter(|component| listed.iter().any(|name| name == component.config())),
    );
    if present.is_empty() {
        return select_weights(listed, "", components[0], prefer);
    }
    let is_wanted = |name: &&String| {
        present.iter().any(|component| component.config() == *name)
            || components[0].is_text_encoder() && name.contains("tokenizer") && is_config_file(name)
    };
    let mut selected =
        SelectedFiles::from_iter(listed.iter().filter(is_wanted).map(|name| (name.clone(), name.clone())));
    for &component in present {
        selected.extend(select_weights(listed, &format!("{}/", component.folder()), component, prefer)?);
    }
    Ok(selected)
}

/// A pipeline's tokenizers, or else the files of one tokenizer.
fn select_tokenizer(listed: &[String]) -> Result<SelectedFiles, ModelError> {
    let in_pipeline = listed.iter().filter(|name| name.contains("tokenizer") && is_config_file(name));
    let at_top = |names: &[&str]| {
        let listed_as = |name: &&str| {
            Some((
                name.to_string(),
                listed.iter().find(|file| Some(file.as_str()) == name.strip_prefix("tokenizer/"))?.clone(),
            ))
        };
        names.iter().map(listed_as).collect::<Option<SelectedFiles>>()
    };
    Some(SelectedFiles::from_iter(in_pipeline.map(|name| (name.clone(), name.clone()))))
        .filter(|selected| !selected.is_empty())
        .or_else(|| at_top(&[TOKENIZER]))
        .or_else(|| at_top(&[VOCABULARY, MERGES, ADDED_TOKENS]))
        .ok_or(ModelError::file("tokenizer", "it has no tokenizer.json"))
}

/// T5's tokenizer is a unigram model, and Qwen's and CLIP's are byte-pair encodings.
fn is_unigram(files: &ModelFiles) -> bool {
    #[derive(Deserialize)]
    struct TokenizerJson {
        model: Model,
    }
    #[derive(Deserialize)]
    struct Model {
        merges: Option<serde::de::IgnoredAny>,
    }
    files.json::<TokenizerJson>(TOKENIZER).is_ok_and(|tokenizer| tokenizer.model.merges.is_none())
}
