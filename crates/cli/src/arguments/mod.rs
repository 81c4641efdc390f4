//! The commands and flags. Their doc comments are the help texts.

mod jobs;
mod machines;
mod renting;
mod shared;
mod values;

use std::path::PathBuf;

use clap::{Parser, Subcommand};
pub use jobs::*;
pub use machines::*;
pub use renting::*;
pub use shared::*;
use values::price;

/// Trains LoRAs and fine-tunes of Stable Diffusion, FLUX and other image models on whatever GPUs you can reach.
#[derive(Parser)]
#[command(
    name = "coord",
    version,
    after_help = "Exit status: 0 done, 1 the job or the connection failed, 2 bad input."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train on this machine, with no server; resumes a job whose training is unchanged
    Run(Run),
    /// Train from a web page: start a coordinator and an agent on this machine, and open the browser
    Ui(Ui),
    /// Run the coordinator of a cluster
    Serve(Serve),
    /// Move a stopped coordinator's cluster into etcd, with its jobs and tokens
    Migrate(Migrate),
    /// Offer this machine's devices to a cluster
    Agent(Agent),
    /// Send a job to a cluster, follow it, and fetch its results; Ctrl-C detaches
    Submit(Submit),
    /// Submit a job on a cluster again, from the stored model and images, perhaps with other settings
    Rerun(Rerun),
    /// Show a job's images, and its memory, shares, time and cost, without running it
    Plan(Plan),
    /// Generate images with what a job has trained, and compare checkpoints and strengths in a grid
    Sample(Sample),
    /// Write a caption beside each image of a folder, with a vision model
    Caption(Caption),
    /// Write a job.toml for a folder of images
    Init(Init),
    /// Write a job.toml from the settings of kohya's trainers (TOML, GUI JSON or command line) or of ai-toolkit (YAML)
    Import(Import),
    /// Print job.toml's JSON Schema, for editors
    Schema,
    /// List the jobs
    Jobs {
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        listing: Listing,
    },
    /// List the connected agents and their devices
    Agents(Listing),
    /// Show one job
    Status {
        /// The job's id or name
        job: String,
        #[command(flatten)]
        listing: Listing,
    },
    /// Print a job's log
    Logs {
        /// The job's id or name
        job: String,
        /// Keep printing until the job ends
        #[arg(long, short)]
        follow: bool,
        #[command(flatten)]
        listing: Listing,
    },
    /// Download what a job has made so far
    Fetch {
        /// The job's id or name
        job: String,
        /// JOB is a sweep's name: fetch all its jobs, rank them and write their grid
        #[arg(long)]
        sweep: bool,
        /// The results folder [default: out/NAME]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
        #[command(flatten)]
        access: Access,
    },
    /// Stop a job; what it has made can still be fetched
    Cancel(Target),
    /// Save a job's state and its model so far, and free its devices until it is resumed
    Pause(Target),
    /// Continue a job that is paused or has ended, from its last checkpoint
    Resume {
        #[command(flatten)]
        target: Target,
        /// Train until this total number of steps
        #[arg(long, value_name = "N")]
        steps: Option<u32>,
        /// A new limit for the job's whole cost; also for a job that is queued or running
        #[arg(long, value_name = "N", value_parser = price)]
        max_cost: Option<f64>,
    },
    /// Delete jobs that are paused or have ended, with their files and checkpoints
    Rm(Remove),
    /// Make an agent leave its jobs between two steps, and take no others
    Drain {
        /// The agent's name
        agent: String,
        /// Let the agent take work again, on its quarantined devices too
        #[arg(long)]
        undo: bool,
        #[command(flatten)]
        access: Access,
    },
    /// List the rented machines and what they cost, or end them
    Rentals(Rentals),
    /// Remember a token, so that other commands need none; without one it asks for it
    Login(Access),
    /// Forget that token
    Logout,
    /// Create, list and revoke tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Print the script that completes coord's commands in a shell
    Completions { shell: clap_complete::Shell },
    /// Test this machine's devices, and say what to do about any that fail
    Doctor(Doctor),
    /// Install the libtorch that this machine's cards need
    Setup(Setup),
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token
    Create {
        /// The token's owner. Jobs belong to this name
        name: String,
        /// A user submits jobs and changes their own; an agent only works on jobs
        #[arg(long, default_value = "user", value_parser = ["user", "agent", "admin"])]
        role: String,
        #[command(flatten)]
        access: Access,
    },
    /// List the valid tokens, without their secrets
    List(Listing),
    /// Revoke a token, and close the connections that use it
    Revoke {
        /// The token's id or name
        token: String,
        #[command(flatten)]
        access: Access,
    },
}
