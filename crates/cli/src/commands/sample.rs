//! `coord sample`: for each trained model, a job of no steps that starts from it.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use coord_agent::DeviceOptions;
use coord_job::grid::{ColumnGroup, Row};
use coord_job::settings::{JobName, Method, OutputFormat, SamplePrompt, Size, parse_strength};
use coord_job::{JobFile, SampleNumbering, sample_path};
use coord_model::stored::Index;
use coord_model::{ModelLocation, ModelRequest};

use super::run::run_here;
use super::submit::run_on_cluster;
use crate::arguments::Sample;
use crate::failure::{Failure, Outcome};
use crate::results::{default_out, default_out_for_file};
use crate::settings_file::SETTINGS_FILE;
use crate::{earlier_results, grid_file, prepare};

/// One trained model, with the job that samples it.
struct Column {
    job: JobFile,
    heading: String,
    /// Where that job's results go.
    folder: PathBuf,
}

pub async fn sample(arguments: Sample) -> Outcome {
    let mut jobs = prepare::read(&arguments.job, &arguments.changes.set)?;
    let results = match &jobs[..] {
        [_] if arguments.job.ends_with(SETTINGS_FILE) => arguments.job.with_file_name(""),
        [only] => default_out(only.name.as_str()),
        sweep => default_out_for_file(&arguments.job, sweep),
    };
    let (out, strengths) = (arguments.out.unwrap_or_else(|| results.join("drawn")), &arguments.strength);
    let prompts = choose_prompts(&mut jobs, arguments.prompts, strengths).map_err(Failure::bad_input)?;
    let files = [arguments.from, arguments.files].concat();
    let columns = columns(&jobs, files, &results, &out).map_err(Failure::bad_input)?;
    let scanned = prepare::scan(columns.iter().map(|column| column.job.clone()).collect())?;
    let devices = DeviceOptions::from(arguments.devices);
    if arguments.access.has_token() && devices.requests.is_empty() {
        run_on_cluster(scanned, &out, arguments.access, false, None).await?;
    } else {
        run_here(scanned, &out, devices, true).await?;
    }

    let mut labels = Vec::from_iter(strengths.iter().map(|strength| format!("strength {strength}")));
    labels.resize(labels.len().max(1), String::new());
    let row = |(at, label): (usize, String)| {
        let cells = columns.iter().flat_map(|Column { job, folder, .. }| {
            let SampleNumbering { step, first } = job.sample_numbering.unwrap_or_default();
            let numbers = (at * labels.len()..(at + 1) * labels.len())
                .map(move |number| first.saturating_add(number as u32));
            numbers.map(move |number| folder.join(sample_path(job.name.as_str(), step, number)))
        });
        Row { label, cells: cells.collect() }
    };
    let rows = Vec::from_iter(prompts.into_iter().enumerate().map(row));
    let groups =
        columns.iter().map(|column| ColumnGroup { heading: column.heading.clone(), columns: labels.clone() });
    if rows.len() * columns.len() * labels.len() > 1 {
        grid_file::write(&out, &Vec::from_iter(groups), &rows)?;
    }
    Ok(())
}

/// Gives every job each prompt at each strength, from the same noise. Returns the prompts without their options.
fn choose_prompts(
    jobs: &mut [JobFile],
    given: Vec<SamplePrompt>,
    strengths: &[f64],
) -> anyhow::Result<Vec<String>> {
    let first = jobs.first().map(|job| job.settings.clone()).unwrap_or_default();
    let prompts = if given.is_empty() { first.samples.prompts.clone() } else { given };
    ensure!(!prompts.is_empty(), "the job has no sample prompts; give one with --prompt");
    ensure!(
        strengths.is_empty() || first.method == Method::Lora,
        "only a LoRA has a strength; leave --strength out"
    );
    let at_strengths = |(prompt, number): (&SamplePrompt, u64)| {
        Vec::from_iter(
            strengths
                .iter()
                .map(|&strength| prompt.with_strength(strength, first.train.seed.wrapping_add(number))),
        )
    };
    for settings in jobs.iter_mut().map(|job| &mut job.settings) {
        settings.train.seed = first.train.seed;
        settings.samples.prompts = if strengths.is_empty() {
            prompts.clone()
        } else {
            prompts.iter().zip(0..).flat_map(at_strengths).collect()
        };
    }
    Ok(prompts
        .iter()
        .map(|prompt| first.samples.generation(prompt, Size { width: 0, height: 0 }).prompt)
        .collect())
}

/// `jobs` has several for a sweep, whose `results` folder has one of its own for each.
fn columns(
    jobs: &[JobFile],
    mut files: Vec<PathBuf>,
    results: &Path,
    out: &Path,
) -> anyhow::Result<Vec<Column>> {
    let stem_of = |file: &Path| {
        file.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .trim_end_matches(".safetensors")
            .trim_end_matches(".pt")
            .to_owned()
    };
    if files.is_empty() {
        let folder_of =
            |job: &JobFile| if jobs.len() > 1 { results.join(job.name.as_str()) } else { results.into() };
        files = jobs.iter().map(|job| last_model(job, &folder_of(job))).collect();
    }
    let mut columns: Vec<Column> = Vec::new();
    for file in &files {
        let is_strength = !file.exists() && file.to_str().and_then(parse_strength).is_some();
        ensure!(!is_strength, "put commas between strengths, as in --strength 0.6,0.8,1");
        ensure!(
            file.exists(),
            "{} does not exist; train the job first, or name its result with --from",
            file.display()
        );
        let stem = stem_of(file);
        let own = jobs
            .iter()
            .filter(|job| stem.starts_with(job.name.as_str()))
            .max_by_key(|job| job.name.as_str().len());
        let Some(mut job) = own.or(jobs.first()).cloned() else { break };
        let (mut folder, step) = (out.to_owned(), saved_step(file).unwrap_or(0));
        if files.len() > 1 {
            // The prompts have the trained job's name as an embedding's word.
            if job.settings.method == Method::Embedding {
                job.settings.embedding.token.get_or_insert(job.name.clone());
            }
            let names = [stem.clone()]
                .into_iter()
                .chain((columns.len() + 1..).map(|number| format!("model-{number}")));
            let is_unused = |name: &JobName| {
                columns.iter().all(|other| !other.job.name.as_str().eq_ignore_ascii_case(name.as_str()))
            };
            job.name = names.flat_map(JobName::try_from).find(is_unused).unwrap_or(job.name);
            folder.push(job.name.as_str());
        }
        job.sample_numbering =
            Some(SampleNumbering { step, first: next_number(job.name.as_str(), step, &folder) });
        let has_twin = files.iter().filter(|other| stem_of(other) == stem).count() > 1;
        let mut heading = if has_twin { file.display().to_string() } else { stem };
        if step > 0 && !heading.contains("-step") {
            heading += &format!("\nstep {step}");
        }
        columns.push(Column { job: generation_job(job, file.clone()), heading, folder });
    }
    Ok(columns)
}

fn last_model(job: &JobFile, folder: &Path) -> PathBuf {
    let final_model = folder.join(format!("{}{}", job.name, job.settings.model_extension()));
    let models = earlier_results::files_of(job.name.as_str(), folder)
        .into_iter()
        .filter(|path| !path.ends_with(".png"));
    let last_step = models.max().and_then(|path| Some(folder.join(path.split('/').next()?)));
    last_step.filter(|_| !final_model.exists()).unwrap_or(final_model)
}

fn generation_job(mut job: JobFile, path: PathBuf) -> JobFile {
    let settings = &mut job.settings;
    (settings.samples.at_start, settings.output.format) = (false, OutputFormat::File);
    // The kind and the ranks come from the file, whatever job.toml says by now.
    settings.lora = settings.lora.for_sampling();
    settings.cluster.workers = Default::default();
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
    JobFile {
        data: Vec::new(),
        prior: None,
        validation: None,
        sweep: None,
        inputs: Default::default(),
        ..job
    }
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
