//! The groups of flags that several commands take.

use std::path::PathBuf;

use clap::Args;
use coord_agent::{DeviceOptions, DeviceRequest, ResourceLimits, parse_duty, parse_memory};
use coord_job::Override;

use super::values::host_and_port;

#[derive(Args)]
pub struct Target {
    /// The job's id or name
    pub job: String,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
pub struct Changes {
    /// Change one key of the job, such as train.steps=1200; an empty value removes the key
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Override>,
}

#[derive(Args)]
pub struct Listing {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
#[command(next_help_heading = "Coordinator")]
pub struct Access {
    /// A file that holds a token [default: the token in COORD_TOKEN, or that of `coord login`]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// HOST:PORT, instead of the address in the token
    #[arg(long, value_name = "ADDR", value_parser = host_and_port)]
    pub server: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Devices")]
pub struct Devices {
    /// cpu, nvidia:N or amd:N, perhaps with its own ",memory=6GiB,duty=50%"
    /// [default: every discrete GPU that works]
    #[arg(long = "device", value_name = "DEVICE")]
    pub requests: Vec<DeviceRequest>,
    /// Use no more than this of each device's memory, such as 6GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    memory: Option<u64>,
    /// Plan for the GPUs' trainers to use no more host memory than this, such as 24GiB
    #[arg(long, value_name = "SIZE", value_parser = parse_memory)]
    ram: Option<u64>,
    /// CPU threads for each trainer [default: the cores, split among the `cpu` devices]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Work only this fraction of the time, such as 50%
    #[arg(long, value_name = "PERCENT", value_parser = parse_duty)]
    duty: Option<f64>,
}

impl From<Devices> for DeviceOptions {
    fn from(Devices { requests, memory, ram, threads, duty }: Devices) -> Self {
        Self { requests, limits: ResourceLimits { memory, ram, duty, threads } }
    }
}
