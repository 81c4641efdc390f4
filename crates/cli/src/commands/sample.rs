//! `coord sample`: a job of no steps, which starts from what another has trained.

use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use coord_agent::DeviceOptions;
use coord_job::settings::{Method, OutputFormat, SamplePrompt};
use coord_job::{JobFile, SampleNumbering};
use coord_model::stored::Index;
use coord_model::{ModelLocation, ModelRequest};

use super::run::run_here;
use super::submit::run_on_cluster;
use crate::arguments::Sample;
use crate::failure::{Failure, Outcome};
use crate::results::default_out;
use crate::{earlier_results, prepare};

pub async fn sample(arguments: Sample) -> Outcome {
    let jobs = prepare::read(&arguments.job)?;
    let [job] = jobs.try_into().map_err(|_| {
        Failure::bad_input(anyhow!("a sweep has several results; remove [sweep] from a copy of the file, and name one model with --from"))
    })?;
    let out = arguments.out.unwrap_or_else(|| default_out(job.name.as_str()).join("drawn"));
    let scanned = prepare::scan(vec![
        generation_job(job, arguments.from, arguments.prompts, &out).map_err(Failure::bad_input)?,
    ])?;
    let devices = DeviceOptions::from(arguments.devices);
    if arguments.access.has_token() && devices.requests.is_empty() {
        run_on_cluster(scanned, &out, arguments.access, false).await
    } else {
        run_here(scanned, &out, devices, true).await
    }
}

fn generation_job(
    mut job: JobFile,
    from: Option<PathBuf>,
    prompts: Vec<SamplePrompt>,
    out: &Path,
) -> anyhow::Result<JobFile> {
    let settings = &mut job.settings;
    let (name, folder) = (job.name.as_str(), default_out(job.name.as_str()));
    let final_model = folder.join(format!("{name}{}", settings.model_extension()));
    let last_step = || {
        let models =
            earlier_results::files_of(name, &folder).into_iter().filter(|path| !path.ends_with(".png"));
        Some(folder.join(models.max()?.split('/').next()?)).filter(|_| !final_model.exists())
    };
    let path = from.or_else(last_step).unwrap_or(final_model.clone());
    ensure!(
        path.exists(),
        "{} does not exist; train the job first, or name its result with --from",
        path.display()
    );
    if !prompts.is_empty() {
        settings.samples.prompts = prompts;
    }
    ensure!(!settings.samples.prompts.is_empty(), "the job has no sample prompts; give one with --prompt");
    (settings.samples.at_start, settings.output.format) = (false, OutputFormat::File);
    // The kind and the ranks come from the file, whatever job.toml says by now.
    settings.lora = settings.lora.for_sampling();
    settings.cluster.workers = Default::default();
    let step = saved_step(&path).unwrap_or(0);
    job.sample_numbering = Some(SampleNumbering { step, first: next_number(job.name.as_str(), step, out) });
    job.model = if settings.method == Method::Full {
        let base = ModelLocation { name_or_path: path.display().to_string(), path };
        let is_flow_file =
            Index::read(&base.path).is_ok_and(|index| coord_model::families::is_flow_transformer(&index));
        if is_flow_file {
            job.model.with_transformer(base)
        } else {
            ModelRequest { base, ..Default::default() }
        }
    } else {
        ModelRequest { start: Some(path), assistant: None, ..job.model }
    };
    Ok(JobFile { data: Vec::new(), prior: None, validation: None, ..job })
}

/// The step that a model was saved at: from its metadata, its name, or the report beside it.
fn saved_step(model: &Path) -> Option<u32> {
    let (folder, name) = (model.parent()?, model.file_name()?.to_str()?);
    let in_metadata = || Index::read(model).ok()?.metadata.get("ss_steps")?.parse().ok();
    let in_name = || name.rsplit_once("-step")?.1.split('.').next()?.parse().ok();
    let in_report = || {
        let report = earlier_results::read_report(folder)?;
        let is_final_model = report["name"] == name.trim_end_matches(".pt");
        report["steps"].as_u64().filter(|_| is_final_model)?.try_into().ok()
    };
    in_metadata().or_else(in_name).or_else(in_report)
}

/// The number after the highest of that step's images in `out`.
fn next_number(name: &str, step: u32, out: &Path) -> u32 {
    let prefix = format!("samples/{name}-step{step:08}-");
    let number =
        |path: String| path.strip_prefix(&prefix)?.strip_suffix(".png")?.parse::<u32>().ok()?.checked_add(1);
    earlier_results::files_of(name, out).into_iter().filter_map(number).max().unwrap_or(0)
}
