//! The files that a job produces: their names, and the steps at which they are due.

use std::collections::BTreeMap;

use coord_blobs::Blob;
use coord_model::Component;
use coord_model::files::TOKENIZER_FOLDERS;
use coord_model::files::{SINGLE_FILE, START, is_config_file};

use crate::Manifest;
use crate::settings::{Count, JobName, MAX_STEPS, Method, OutputFormat, Settings};

/// The file of a diffusers folder that is delivered last, so that its presence marks the folder as complete.
pub const FOLDER_INDEX: &str = "model_index.json";

impl Settings {
    /// The model file's extension, with its dot. It is empty for a diffusers folder.
    pub fn model_extension(&self) -> &'static str {
        match (self.output.format, self.method) {
            (OutputFormat::Diffusers, _) => "",
            (_, Method::Hypernetwork) => ".pt",
            _ => ".safetensors",
        }
    }
}

/// One result of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    Model,
    /// The image for a sample prompt, counted from 0.
    Sample(u32),
}

impl Output {
    /// The rank that makes this output between two steps.
    pub fn rank(self, members: usize) -> usize {
        match self {
            Self::Model => 0,
            Self::Sample(prompt) => prompt as usize % members.max(1),
        }
    }
}

/// The steps at which an intermediate model or sample is due.
#[derive(Clone, Copy, Debug)]
pub struct OutputSchedule {
    steps: Option<u32>,
    /// The `every_epochs` setting, converted to slots.
    slots: Option<u64>,
    batch: u64,
}

impl OutputSchedule {
    /// Whether an output is due after `step`. An epoch ends with the step that has its last slot.
    pub fn is_due(self, step: u32) -> bool {
        let periods = |step: u32| (u64::from(step) * self.batch).checked_div(self.slots?);
        self.steps.is_some_and(|every| step.is_multiple_of(every))
            || periods(step) > periods(step.saturating_sub(1))
    }

    /// How often an output is due up to `step`. A step that ends both kinds of period counts twice.
    pub fn count_until(self, step: u32) -> u64 {
        let epochs = self.slots.and_then(|slots| (u64::from(step) * self.batch).checked_div(slots));
        (u64::from(self.steps.map_or(0, |every| step / every)) + epochs.unwrap_or(0)).min(step.into())
    }
}

impl Manifest {
    pub fn model_schedule(&self) -> OutputSchedule {
        self.schedule([self.settings.output.every, self.settings.output.every_epochs])
    }

    pub fn sample_schedule(&self) -> OutputSchedule {
        self.schedule([self.settings.samples.every, self.settings.samples.every_epochs])
    }

    fn schedule(&self, [steps, epochs]: [Option<Count<1, MAX_STEPS>>; 2]) -> OutputSchedule {
        let slots = epochs.map(|epochs| self.epoch_slots().saturating_mul(epochs.get().into()));
        OutputSchedule { steps: steps.map(Count::get), slots, batch: self.settings.train.batch.get().into() }
    }

    /// The name of the model of `step`, without an extension.
    pub fn model_stem(&self, step: u32) -> String {
        if step == self.steps() { self.name.to_string() } else { format!("{}-step{step:08}", self.name) }
    }

    /// Where the model of `step` goes in the results folder.
    pub fn model_path(&self, step: u32) -> String {
        let within = if self.settings.output.format == OutputFormat::Diffusers {
            format!("/{FOLDER_INDEX}")
        } else {
            String::new()
        };
        format!("{}{}{within}", self.model_stem(step), self.settings.model_extension())
    }

    /// For a file of the final model, what follows the job's name in its path.
    pub fn within_final_model<'a>(&self, path: &'a str) -> Option<&'a str> {
        let rest = path.strip_prefix(&self.name.to_string())?;
        (path == self.model_path(self.steps()) || rest.starts_with('/') && !rest.ends_with(".png"))
            .then_some(rest)
    }

    /// The outputs that are due after `step`, the model first.
    pub fn outputs_at(&self, step: u32) -> Vec<Output> {
        let (samples, is_last) = (&self.settings.samples, step == self.steps());
        let has_model = step > 0 && (is_last || self.model_schedule().is_due(step));
        let has_samples =
            is_last || if step == 0 { samples.at_start } else { self.sample_schedule().is_due(step) };
        let prompts = 0..if has_samples { samples.prompts.len() as u32 } else { 0 };
        has_model.then_some(Output::Model).into_iter().chain(prompts.map(Output::Sample)).collect()
    }

    pub fn output_path(&self, step: u32, output: Output) -> String {
        match output {
            Output::Model => self.model_path(step),
            Output::Sample(prompt) => self.sample_path(step, prompt),
        }
    }

    /// The model's files with the weights that were saved at `step`, if `results` has them.
    pub fn model_saved_at(
        &self,
        step: u32,
        results: &BTreeMap<String, Blob>,
    ) -> Option<BTreeMap<String, Blob>> {
        let (saved, mut files) = (*results.get(&self.model_path(step))?, self.model.files.clone());
        if self.settings.method != Method::Full {
            files.insert(START.into(), saved);
            return Some(files);
        }
        // A flow-matching model's file holds only its transformer, so the other parts still come from the base's files.
        if files.contains_key(Component::Transformer.config())
            && self.settings.output.format == OutputFormat::File
        {
            files.retain(|name, _| is_config_file(name) || !name.starts_with("transformer/"));
            files.insert(Component::Transformer.weights().into(), saved);
            return Some(files);
        }
        files.retain(|name, _| is_config_file(name));
        if self.settings.output.format == OutputFormat::File {
            files.insert(SINGLE_FILE.into(), saved);
        }
        let folder = self.model_stem(step) + "/";
        let within =
            results.iter().filter_map(|(path, blob)| Some((path.strip_prefix(&folder)?.to_owned(), *blob)));
        files.extend(within.filter(|(name, _)| name.ends_with(".safetensors")));
        Some(files)
    }

    /// Where the image for a sample prompt, counted from 0, goes in the results folder.
    pub fn sample_path(&self, step: u32, prompt: u32) -> String {
        let offset = self.sample_numbering.unwrap_or_default();
        sample_path(self.name.as_str(), step.saturating_add(offset.step), prompt.saturating_add(offset.first))
    }
}

pub fn sample_path(job_name: &str, step: u32, number: u32) -> String {
    format!("samples/{job_name}-step{step:08}-{number:02}.png")
}

/// Whether a path from another machine is one that a job makes, and so safe to write under the results folder.
pub fn is_result_path(path: &str) -> bool {
    let parts: Vec<_> = path.split('/').collect();
    let extensions: &[_] = match parts[..] {
        [_] => &[".safetensors", ".pt"],
        [_, FOLDER_INDEX] => &[".json"],
        ["samples", _] => &[".png"],
        [_, folder, _] if folder == "scheduler" || TOKENIZER_FOLDERS.contains(&folder) => {
            &[".json", ".txt", ".jinja"]
        }
        [_, folder, _] if Component::ALL.iter().any(|component| component.folder() == folder) => {
            &[".safetensors", ".json"]
        }
        _ => &[],
    };
    extensions.iter().any(|extension| path.ends_with(extension))
        && parts.iter().all(|part| (1..=255).contains(&part.len()) && JobName::is_safe(part))
}

/// Whether a job of this name makes a file at `path`, under any settings.
pub fn is_result_of(name: &str, path: &str) -> bool {
    let outermost = path.strip_prefix("samples/").unwrap_or(path).split('/').next().unwrap_or_default();
    let Some(rest) = outermost.strip_prefix(name).filter(|_| is_result_path(path)) else { return false };
    let stem =
        [".safetensors", ".pt", ".png"].iter().find_map(|ending| rest.strip_suffix(ending)).unwrap_or(rest);
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    match stem.strip_prefix("-step") {
        Some(numbers) if path.ends_with(".png") => numbers.split('-').all(is_number),
        Some(step) => step.len() == 8 && is_number(step),
        None => stem.is_empty() && !path.ends_with(".png"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_ends_with_the_step_that_has_its_last_slot() {
        let schedule = OutputSchedule { steps: Some(7), slots: Some(10), batch: 4 };
        assert_eq!(Vec::from_iter((1..=10).filter(|&step| schedule.is_due(step))), [3, 5, 7, 8, 10]);
    }

    #[test]
    fn a_jobs_files_are_told_from_those_of_similar_names() {
        let own = [
            "dog.pt",
            "dog-step00000200.safetensors",
            "samples/dog-step00000000-01.png",
            "dog/unet/config.json",
        ];
        let others = [
            "dog2.safetensors",
            "dog-v2.safetensors",
            "dog-step2.safetensors",
            "samples/dog.png",
            "dog/00.png",
        ];
        assert_eq!(own.map(|path| is_result_of("dog", path)), [true; 4]);
        assert_eq!(others.map(|path| is_result_of("dog", path)), [false; 5]);
    }

    #[test]
    fn results_stay_in_their_folder() {
        assert!(
            is_result_path("sks dog-step00000200.safetensors")
                && is_result_path("samples/a-step00000000-00.png")
        );
        for path in [
            "../a.safetensors",
            "/a.safetensors",
            "samples/../a.png",
            "C:a.safetensors",
            ".bashrc",
            "job.toml",
            "/unet/config.json",
            "../unet/config.json",
        ] {
            assert!(!is_result_path(path), "{path}");
        }
    }
}
