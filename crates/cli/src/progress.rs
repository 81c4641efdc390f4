//! Progress bars. Where standard error is no terminal they are hidden, and lines take their place.

use std::time::{Duration, Instant};

use coord_blobs::{Blob, Tally};
use coord_proto::printable;
use coord_proto::v1::{Job, JobState};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::terminal::{duration, print_status, speed};

const LINE_EVERY: Duration = Duration::from_secs(10);
const BYTES: &str = "{msg} {wide_bar:.cyan} {bytes}/{total_bytes} {bytes_per_sec}";
const STEPS: &str = "{prefix:.bold} {bar:30.green} {pos}/{len} {wide_msg}";
/// For `coord sample`, whose job has no steps.
const NO_STEPS: &str = "{prefix:.bold} {wide_msg}";

fn bar(template: &str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style.progress_chars("━╸─")).with_finish(ProgressFinish::AndClear)
}

/// A callback that shows one bar at a time, for consecutive downloads.
pub fn downloads() -> impl FnMut(&str, u64, Option<u64>) {
    let mut current: Option<(String, ProgressBar)> = None;
    move |name, done, total| {
        current.take_if(|(shown, _)| shown != name);
        let (_, bar) = current.get_or_insert_with(|| {
            let message = format!("downloading {}", printable(name));
            let bar = bar(BYTES, total.unwrap_or(0)).with_message(message.clone());
            if bar.is_hidden() {
                print_status(message);
            }
            (name.to_owned(), bar)
        });
        bar.set_position(done);
    }
}

pub fn transfers(title: &'static str, blobs: Vec<Blob>) -> impl Fn(&Blob, u64) + Sync {
    let tally = Tally::new(blobs);
    let bar = bar(BYTES, tally.total_bytes).with_message(title);
    move |blob, bytes| bar.set_position(tally.advance(blob, bytes))
}

pub fn counts(title: &'static str) -> impl Fn(usize, usize) + Sync {
    let bar = bar("{msg} {wide_bar:.cyan} {pos}/{len}", 0).with_message(title);
    move |done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    }
}

/// A bar with a line above it for each item that is done.
pub struct ItemBar(ProgressBar);

impl ItemBar {
    pub fn new(total: usize) -> Self {
        Self(bar("{wide_bar:.cyan} {pos}/{len}, {eta} left", total as u64))
    }

    pub fn print(&self, line: String) {
        self.0.suspend(|| print_status(line));
    }

    pub fn advance(&self, result: &str) {
        self.0.inc(1);
        self.print(format!("{}/{} {}", self.0.position(), self.0.length().unwrap_or(0), printable(result)));
    }
}

/// What a job is doing, in a few words.
pub fn summary(job: &Job) -> String {
    match job
        .loss
        .filter(|_| job.state() == JobState::Running && job.reason.is_empty() && job.seconds_per_step > 0.0)
    {
        Some(loss) => {
            let left = duration(f64::from(job.steps.saturating_sub(job.step)) * job.seconds_per_step);
            format!("loss {loss:.4}, {}, {left} left", speed(job.seconds_per_step))
        }
        None if job.reason.is_empty() => job.state().name().into(),
        None => printable(&job.reason),
    }
}

pub struct JobBar {
    bar: ProgressBar,
    last_line: Option<(Instant, JobState, String)>,
}

impl JobBar {
    pub fn new(job: &Job) -> Self {
        let template = if job.steps == 0 { NO_STEPS } else { STEPS };
        Self { bar: bar(template, job.steps.into()).with_prefix(printable(&job.name)), last_line: None }
    }

    /// A function that prints a line above the bar.
    pub fn printer(&self) -> impl Fn(String) + use<> {
        let bar = self.bar.clone();
        move |line| bar.suspend(|| print_status(line))
    }

    pub fn show(&mut self, job: &Job) {
        let summary = summary(job);
        let should_print = self.last_line.as_ref().is_none_or(|(at, state, last_summary)| {
            *last_summary != summary
                && (*state != job.state() || *state == JobState::Queued || at.elapsed() > LINE_EVERY)
        });
        if self.bar.is_hidden() && should_print && !job.state().has_ended() {
            let step =
                if job.steps == 0 { String::new() } else { format!("step {}/{}, ", job.step, job.steps) };
            print_status(format_args!("{}: {step}{summary}", printable(&job.name)));
            self.last_line = Some((Instant::now(), job.state(), summary.clone()));
        }
        self.bar.set_position(job.step.into());
        self.bar.set_message(summary);
    }
}
