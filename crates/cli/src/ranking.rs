//! The end of a sweep: its jobs in the order of their losses, as a table and as a grid of their last samples.

use std::path::{Path, PathBuf};

use coord_coordinator::json::best_model;
use coord_job::grid::{ColumnGroup, Row};
use coord_proto::Connection;
use coord_proto::v1::{Job, JobState};

use crate::failure::Outcome;
use crate::grid_file;
use crate::results::{get_settings, model_at};
use crate::terminal::{print_status, print_table};

/// Each job comes with its results folder.
pub async fn show(connection: &Connection, mut jobs: Vec<(Job, PathBuf)>, out: &Path) -> Outcome {
    let has_succeeded = |job: &Job| job.state() == JobState::Succeeded;
    let has_held_out =
        jobs.iter().filter(|(job, _)| has_succeeded(job)).all(|(job, _)| best_model(job).is_some());
    let score = |job: &Job| {
        let loss = if has_held_out { best_model(job).map(|(_, loss)| loss) } else { job.loss };
        loss.filter(|_| has_succeeded(job)).unwrap_or(f64::INFINITY)
    };
    jobs.sort_by(|(a, _), (b, _)| score(a).total_cmp(&score(b)));
    let figure = |loss: Option<f64>| loss.map_or("-".into(), |loss| format!("{loss:.5}"));
    let row = |(rank, (job, folder)): (u32, &(Job, PathBuf))| {
        let best = best_model(job);
        let model = best.map(|(file, _)| &file.path[..]).or(model_at(job, job.steps));
        [
            if has_succeeded(job) { rank.to_string() } else { job.state().name().into() },
            label(job).into(),
            figure(best.map(|(_, loss)| loss)),
            figure(job.loss),
            if job.cost > 0.0 { format!("{:.2}", job.cost) } else { "-".into() },
            model.map(|model| folder.join(model).display().to_string()).unwrap_or_default(),
        ]
    };
    print_table(
        ["RANK", "JOB", "HELD-OUT LOSS", "TRAINING LOSS", "COST", "MODEL"],
        (1..).zip(&jobs).map(row),
    );
    if !has_held_out {
        print_status(
            "ranked by training loss, which also falls when a model overfits; [validation] ranks by held-out images",
        );
    }

    jobs.retain(|(job, _)| has_succeeded(job));
    let mut rows: Vec<Row> = Vec::new();
    for (column, (job, folder)) in jobs.iter().enumerate() {
        for (number, prompt) in get_settings(connection, job).await?.prompts.into_iter().enumerate() {
            // A sweep can vary the prompts too, and a job can have one prompt with several seeds.
            let is_free = |row: &Row| row.label == prompt && row.cells[column].as_os_str().is_empty();
            let at = rows.iter().position(is_free).unwrap_or(rows.len());
            rows.resize_with(rows.len().max(at + 1), || Row {
                label: prompt.clone(),
                cells: vec![PathBuf::new(); jobs.len()],
            });
            rows[at].cells[column] = folder.join(coord_job::sample_path(&job.name, job.steps, number as u32));
        }
    }
    let group = |(rank, (job, _)): (u32, &(Job, _))| ColumnGroup {
        heading: format!("{rank}. {}", label(job)),
        columns: vec![format!("loss {:.5}", score(job))],
    };
    grid_file::write(out, &Vec::from_iter((1..).zip(&jobs).map(group)), &rows)
}

/// The part of a job's name that has its swept values.
fn label(job: &Job) -> &str {
    job.name.strip_prefix(&format!("{}-", job.sweep)).unwrap_or(&job.name)
}
