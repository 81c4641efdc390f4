//! `coord`, the command line: it parses arguments, calls the other crates and prints. It links no libtorch,
//! so it runs on any laptop.
//!
//! May import: agent, blobs, coordinator, job, libtorch, model, platform, proto, rent, telemetry.

mod arguments;
mod client;
mod commands;
mod earlier_results;
mod failure;
mod follow;
mod grid_file;
mod prepare;
mod progress;
mod ranking;
mod rented_machine;
mod results;
mod retry;
mod settings_file;
mod tensorboard;
mod terminal;
mod upload;

use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::{CommandFactory, Parser};
use commands::{
    caption, control, daemons, import, init, inspect, login, machine, plan, remove, rentals, run, sample,
    submit, token, ui,
};
use failure::Outcome;

const DAEMON_LOG: &str = "warn,coord=info";

/// Windows gives a program's main thread 1 MiB, which is too little for the largest commands' futures.
const STACK_BYTES: usize = 8 << 20;

fn main() -> ExitCode {
    let is_double_clicked = std::env::args_os().len() == 1 && coord_platform::was_double_clicked();
    let thread =
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(move || execute(is_double_clicked));
    let status = thread.ok().and_then(|thread| thread.join().ok()).unwrap_or(ExitCode::FAILURE);
    if is_double_clicked && status != ExitCode::SUCCESS {
        terminal::print_status("Press Enter to close this window.");
        let _ = std::io::stdin().read_line(&mut String::new());
    }
    status
}

fn execute(is_double_clicked: bool) -> ExitCode {
    let arguments = if is_double_clicked {
        Arguments::parse_from(["coord", "ui", "--setup"])
    } else {
        Arguments::parse_from(coord_platform::arguments())
    };
    let _traces = match arguments.command {
        Command::Serve(_) | Command::Migrate(_) => coord_telemetry::start("coord-coordinator", DAEMON_LOG),
        Command::Agent(_) => coord_telemetry::start("coord-agent", DAEMON_LOG),
        Command::Ui(_) => coord_telemetry::start("coord", "warn"),
        // The coordinator and the agent within `coord run` report everything else through the job's log.
        _ => coord_telemetry::start("coord", "error,coord_agent::devices=warn"),
    };
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(arguments.command));
        // Drops every task, which kills any trainer, without waiting for a download in progress.
        runtime.shutdown_timeout(std::time::Duration::from_secs(1));
        outcome
    });
    outcome.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}

async fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Run(arguments) => run::run(arguments).await,
        Command::Ui(arguments) => ui::ui(arguments).await,
        Command::Serve(arguments) => daemons::serve(arguments).await,
        Command::Migrate(arguments) => daemons::migrate(arguments).await,
        Command::Agent(arguments) => daemons::agent(arguments).await,
        Command::Submit(arguments) => submit::submit(arguments).await,
        Command::Rerun(arguments) => submit::rerun(arguments).await,
        Command::Plan(arguments) => plan::plan(arguments).await,
        Command::Sample(arguments) => sample::sample(arguments).await,
        Command::Caption(arguments) => tokio::task::spawn_blocking(|| caption::caption(arguments)).await?,
        Command::Init(arguments) => init::init(arguments),
        Command::Import(arguments) => import::import(arguments),
        Command::Schema => {
            terminal::print_json(&coord_job::schema());
            Ok(())
        }
        Command::Jobs { filter, listing } => inspect::jobs(filter, listing).await,
        Command::Agents(listing) => inspect::agents(listing).await,
        Command::Status { job, listing } => inspect::status(job, listing).await,
        Command::Logs { job, follow, listing } => inspect::logs(job, follow, listing).await,
        Command::Fetch { job, sweep: true, out, access } => submit::fetch_sweep(job, out, access).await,
        Command::Fetch { job, out, access, .. } => submit::fetch(job, out, access).await,
        Command::Cancel(target) => control::cancel(target).await,
        Command::Pause(target) => control::pause(target).await,
        Command::Resume { target, steps, max_cost } => control::resume(target, steps, max_cost).await,
        Command::Rm(arguments) => remove::remove(arguments).await,
        Command::Drain { agent, undo, access } => control::drain(agent, undo, access).await,
        Command::Rentals(arguments) => rentals::rentals(arguments).await,
        Command::Login(access) => login::login(access).await,
        Command::Logout => login::logout(),
        Command::Token(command) => token::token(command).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "coord", &mut script);
            Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
        }
        Command::Doctor(arguments) => machine::doctor(arguments).await,
        Command::Setup(arguments) => machine::setup(arguments).await,
    }
}
