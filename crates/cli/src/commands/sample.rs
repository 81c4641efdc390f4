//! `coord sample`: a job of no steps, which starts from what another has trained.

use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use coord_agent::DeviceOptions;
use coord_job::JobFile;
use coord_job::settings::{Method, OutputFormat, SamplePrompt};
use coord_model::{ModelLocation, ModelRequest};

use super::run::run_here;
use super::submit::run_on_cluster;
use crate::arguments::Sample;
use crate::failure::{Failure, Outcome};
use crate::prepare;
use crate::results::default_out;

pub async fn sample(arguments: Sample) -> Outcome {
    let jobs = prepare::read(&arguments.job)?;
    let [job] = jobs.try_into().map_err(|_| {
        Failure::bad_input(anyhow!("a sweep has several results; name a job.toml without [sweep]"))
    })?;
    let out = arguments.out.unwrap_or_else(|| default_out(job.name.as_str()).join("drawn"));
    let scanned = prepare::scan(vec![
        generation_job(job, arguments.from, arguments.prompts).map_err(Failure::bad_input)?,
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
) -> anyhow::Result<JobFile> {
    let settings = &mut job.settings;
    let path = from.unwrap_or_else(|| {
        default_out(job.name.as_str()).join(format!("{}{}", job.name, settings.model_extension()))
    });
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
    settings.cluster.workers = Default::default();
    job.model = if settings.method == Method::Full {
        let base = ModelLocation { name_or_path: path.display().to_string(), path };
        ModelRequest {
            base,
            revision: None,
            vae: None,
            start: None,
            prediction: None,
            zero_terminal_snr: None,
        }
    } else {
        ModelRequest { start: Some(path), ..job.model }
    };
    Ok(JobFile { data: Vec::new(), prior: None, validation: None, ..job })
}
