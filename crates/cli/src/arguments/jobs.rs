//! The flags of the commands that prepare, run and remove jobs.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use coord_agent::parse_memory;
use coord_job::captioning::EndpointUrl;
use coord_job::settings::SamplePrompt;
use coord_proto::v1::JobState;

use super::renting::Renting;
use super::shared::{Access, Changes, Devices, Listing};
use super::values::{age, job_state, strength};

pub const DEFAULT_BASE: &str = "stable-diffusion-v1-5/stable-diffusion-v1-5";

#[derive(Args)]
#[command(after_help = "The server's API key, if it needs one, is read from COORD_CAPTION_KEY.")]
pub struct Caption {
    /// The folder of images
    pub folder: PathBuf,
    /// An OpenAI-compatible server with a vision model, such as http://localhost:8080; the images are sent to it
    #[arg(long)]
    pub url: Option<EndpointUrl>,
    /// The model's name on that server
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Write tags between commas, instead of sentences
    #[arg(long)]
    pub tags: bool,
    /// Start every caption with this
    #[arg(long, value_name = "WORD")]
    pub trigger: Option<String>,
    /// What to ask the model, instead of coord's own instruction
    #[arg(long, value_name = "TEXT")]
    pub instruction: Option<String>,
    /// Also replace the captions that exist, and keep each as NAME.txt.bak
    #[arg(long)]
    pub overwrite: bool,
}

#[derive(Args)]
pub struct Init {
    /// The folder of images
    #[arg(default_value = ".")]
    pub folder: PathBuf,
    /// A hub id, a diffusers folder, or a .safetensors or .ckpt file
    #[arg(long, value_name = "MODEL", default_value = DEFAULT_BASE)]
    pub base: String,
    /// The caption of images without a caption file [default: a photo of sks FOLDER]
    #[arg(long, value_name = "TEXT")]
    pub prompt: Option<String>,
    /// The file to write, which must not exist
    #[arg(long, value_name = "FILE", default_value = "job.toml")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Import {
    /// Files, of which later ones override earlier ones; a trained .safetensors file; a command line; or - to paste one
    #[arg(value_name = "KOHYA", required = true, allow_hyphen_values = true)]
    pub words: Vec<String>,
    /// Use this model instead of the one in the settings
    #[arg(long, value_name = "MODEL")]
    pub base: Option<String>,
    /// The file to write, which must not exist; - prints it
    #[arg(long, value_name = "FILE", default_value = "job.toml")]
    pub out: PathBuf,
}

#[derive(Args)]
pub struct Run {
    #[arg(value_name = "JOB.toml")]
    pub job: PathBuf,
    /// The results folder [default: out/NAME]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Start from step 0, discarding the checkpoints; earlier results are kept
    #[arg(long)]
    pub fresh: bool,
    #[command(flatten)]
    pub changes: Changes,
    #[command(flatten)]
    pub devices: Devices,
}

#[derive(Args)]
pub struct Submit {
    #[arg(value_name = "JOB.toml")]
    pub job: PathBuf,
    #[command(flatten)]
    pub changes: Changes,
    #[command(flatten)]
    pub delivery: Delivery,
    #[command(flatten)]
    pub renting: Renting,
}

#[derive(Args)]
pub struct Rerun {
    /// The job's id or name
    pub job: String,
    #[command(flatten)]
    pub changes: Changes,
    #[command(flatten)]
    pub delivery: Delivery,
    #[command(flatten)]
    pub renting: Renting,
}

#[derive(Args)]
pub struct Delivery {
    /// The results folder [default: out/NAME]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print the job's id and return
    #[arg(long)]
    pub detach: bool,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
#[command(
    after_help = "With a token and no --device or --card it plans for the cluster; otherwise for this machine.",
    mut_arg("rent", |flag| {
        flag.help("List the machines that could be rented for the job, and rent none").conflicts_with_all(["requests", "card"])
    })
)]
pub struct Plan {
    #[arg(value_name = "JOB.toml")]
    pub job: PathBuf,
    /// Write a contact sheet of the crops and their captions [default: out/NAME/preview.html]
    #[arg(long, value_name = "FILE.html")]
    pub preview: Option<Option<PathBuf>>,
    /// Say whether it would fit on a GPU with this much free memory, such as 8GiB, beside --ram of free host memory
    #[arg(long, value_name = "SIZE", value_parser = parse_memory, conflicts_with_all = ["requests", "memory"])]
    pub card: Option<u64>,
    #[command(flatten)]
    pub changes: Changes,
    #[command(flatten)]
    pub listing: Listing,
    #[command(flatten)]
    pub devices: Devices,
    #[command(flatten)]
    pub renting: Renting,
}

#[derive(Args)]
#[command(
    after_help = "With a token and no --device it generates on the cluster; otherwise on this machine."
)]
pub struct Sample {
    #[arg(value_name = "JOB.toml")]
    pub job: PathBuf,
    /// The models to compare, such as out/NAME/*.safetensors [default: the last one in out/NAME, or each of a sweep]
    #[arg(value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// The same as FILE
    #[arg(long, value_name = "FILE")]
    pub from: Vec<PathBuf>,
    /// The strengths of a LoRA to compare, such as 0.6,0.8,1
    #[arg(long, value_name = "N", value_delimiter = ',', allow_hyphen_values = true, value_parser = strength)]
    pub strength: Vec<f64>,
    /// What to generate, perhaps with kohya's options: "a dog --n blurry --d 7" [default: the job's samples]
    #[arg(long = "prompt", value_name = "TEXT", value_parser = |text: &str| SamplePrompt::try_from(text.to_owned()))]
    pub prompts: Vec<SamplePrompt>,
    /// Where the images go [default: out/NAME/drawn]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub changes: Changes,
    #[command(flatten)]
    pub devices: Devices,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only jobs in one of these states
    #[arg(long, value_delimiter = ',', value_parser = job_state())]
    pub state: Vec<JobState>,
    /// Only jobs whose name has this text
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub name: Option<String>,
    /// Only the jobs of this user
    #[arg(long, value_name = "NAME")]
    pub owner: Option<String>,
    /// Only the jobs of this sweep
    #[arg(long, value_name = "NAME")]
    pub sweep: Option<String>,
    /// Only jobs that were submitted at least this long ago, such as 30d
    #[arg(long, value_name = "TIME", value_parser = age)]
    pub older_than: Option<Duration>,
    /// Only jobs that were submitted within this time, such as 12h
    #[arg(long, value_name = "TIME", value_parser = age)]
    pub newer_than: Option<Duration>,
}

#[derive(Args)]
#[command(
    override_usage = "coord rm [OPTIONS] <JOB>...\n       coord rm [OPTIONS] --sweep <NAME>\n       coord rm [OPTIONS] --older-than <TIME>",
    after_help = "Filters select among your own jobs, or everyone's for an admin. They leave out paused jobs unless --state names them."
)]
pub struct Remove {
    /// Each job's id or name
    #[arg(value_name = "JOB", required_unless_present = "Filter", conflicts_with = "Filter")]
    pub jobs: Vec<String>,
    /// Only list the jobs that would be removed
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask before removing what filters have selected
    #[arg(long, short)]
    pub yes: bool,
    #[command(flatten)]
    pub filter: Filter,
    #[command(flatten)]
    pub access: Access,
}
