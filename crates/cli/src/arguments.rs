//! The commands and flags. Their doc comments are the help texts.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use coord_agent::{DeviceOptions, DeviceRequest, ResourceLimits, parse_duty, parse_memory};
use coord_job::Override;
use coord_job::captioning::EndpointUrl;
use coord_job::settings::{SamplePrompt, parse_strength};
use coord_proto::v1::JobState;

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

#[derive(Args)]
pub struct Target {
    /// The job's id or name
    pub job: String,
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

#[derive(Args)]
pub struct Changes {
    /// Change one key of the job, such as train.steps=1200; an empty value removes the key
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Override>,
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
pub struct Serve {
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7460", value_parser = socket_address)]
    pub listen: SocketAddr,
    /// The HOST:PORT that tokens carry [default: this machine's addresses]
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = host_and_port)]
    pub advertise: Vec<String>,
    /// Where jobs, blobs and tokens are kept [default: ~/.local/share/coord/coordinator]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Keep blobs in s3://BUCKET/PREFIX, with the AWS_* variables, or in a shared folder
    #[arg(long, value_name = "URL")]
    pub blobs: Option<String>,
    /// The size limit for stored models, images, results and checkpoints
    #[arg(long, value_name = "SIZE", default_value = "200GiB", value_parser = parse_memory)]
    pub max_store: u64,
    /// Also serve the dashboard and the metrics here, without TLS: for this machine, or a proxy
    #[arg(long, value_name = "ADDR", value_parser = socket_address)]
    pub http: Option<SocketAddr>,
    /// Answer gRPC health probes here, without TLS or a token
    #[arg(long, value_name = "ADDR", value_parser = socket_address)]
    pub health: Option<SocketAddr>,
    /// In a pod: also keep the tokens in the Secrets PREFIX-admin and PREFIX-agent
    #[arg(long, value_name = "PREFIX")]
    pub kubernetes_secrets: Option<String>,
    #[command(flatten)]
    pub captions: CaptionServer,
    #[command(flatten)]
    pub etcd: Etcd,
}

#[derive(Args)]
#[command(next_help_heading = "Captions in the browser")]
pub struct CaptionServer {
    /// An OpenAI-compatible server with a vision model; its key, if any, is in COORD_CAPTION_KEY
    #[arg(long, value_name = "URL")]
    pub caption_url: Option<EndpointUrl>,
    /// The model's name on that server
    #[arg(long, value_name = "NAME", requires = "caption_url")]
    pub caption_model: Option<String>,
}

#[derive(Args)]
pub struct Ui {
    /// Where the page is served, without TLS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7461", value_parser = socket_address)]
    pub http: SocketAddr,
    /// Where other machines' agents connect
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7460", value_parser = socket_address)]
    pub listen: SocketAddr,
    /// The HOST:PORT that their tokens carry [default: this machine's addresses]
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = host_and_port)]
    pub advertise: Vec<String>,
    /// Where jobs, models and results are kept [default: ~/.local/share/coord/ui]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The size limit for those
    #[arg(long, value_name = "SIZE", default_value = "200GiB", value_parser = parse_memory)]
    pub max_store: u64,
    /// Only print the link that signs in
    #[arg(long)]
    pub no_browser: bool,
    #[command(flatten)]
    pub captions: CaptionServer,
    #[command(flatten)]
    pub devices: Devices,
}

#[derive(Args)]
pub struct Migrate {
    /// The coordinator's data folder [default: ~/.local/share/coord/coordinator]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where the blobs go: s3://BUCKET/PREFIX, with the AWS_* variables, or a shared folder
    #[arg(long, value_name = "URL", requires = "urls")]
    pub blobs: String,
    #[command(flatten)]
    pub etcd: Etcd,
}

#[derive(Args)]
#[command(next_help_heading = "Several coordinators")]
pub struct Etcd {
    /// Keep the records in this etcd, and stand by while another coordinator leads
    #[arg(long = "etcd", value_name = "URL", value_delimiter = ',', requires = "blobs", value_parser = etcd_url)]
    pub urls: Vec<String>,
    /// The prefix of every key; clusters that share an etcd each need their own
    #[arg(long, value_name = "PREFIX", default_value = "/coord", requires = "urls")]
    pub etcd_prefix: String,
    /// The CA of etcd's certificates, in PEM [default: the system's]
    #[arg(long, value_name = "FILE", requires = "urls")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate for etcd, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["urls", "etcd_key"])]
    pub etcd_cert: Option<PathBuf>,
    /// That certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// A user of etcd, whose password is in COORD_ETCD_PASSWORD
    #[arg(long, value_name = "NAME", requires = "urls")]
    pub etcd_user: Option<String>,
}

#[derive(Args)]
pub struct Agent {
    /// What the cluster calls this machine [default: its host name]
    #[arg(long)]
    pub name: Option<String>,
    /// Where models and images are cached [default: ~/.local/share/coord/agent]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The size limit of that cache
    #[arg(long, value_name = "SIZE", default_value = "50GiB", value_parser = parse_memory)]
    pub max_cache: u64,
    /// What one of its devices costs for an hour, in any currency that the cluster shares
    #[arg(long, value_name = "PER_DEVICE_HOUR", value_parser = price)]
    pub price: Option<f64>,
    /// The name of a network that you trust. Agents at one site share files, and use NCCL or RCCL, which is
    /// not encrypted
    #[arg(long, value_name = "S")]
    pub site: Option<String>,
    /// Exit after this long without a job, such as 10m
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub exit_when_idle: Option<Duration>,
    /// First install the libtorch that this machine's cards need, as `coord setup` does
    #[arg(long)]
    pub setup: bool,
    /// Answer gRPC health probes here, without TLS or a token
    #[arg(long, value_name = "ADDR", value_parser = socket_address)]
    pub health: Option<SocketAddr>,
    #[command(flatten)]
    pub devices: Devices,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Args)]
pub struct Submit {
    #[arg(value_name = "JOB.toml")]
    pub job: PathBuf,
    #[command(flatten)]
    pub changes: Changes,
    #[command(flatten)]
    pub delivery: Delivery,
}

#[derive(Args)]
pub struct Rerun {
    /// The job's id or name
    pub job: String,
    #[command(flatten)]
    pub changes: Changes,
    #[command(flatten)]
    pub delivery: Delivery,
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
    after_help = "With a token and no --device or --card it plans for the cluster; otherwise for this machine."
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

pub const DEFAULT_BASE: &str = "stable-diffusion-v1-5/stable-diffusion-v1-5";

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
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub devices: Devices,
}

#[derive(Args)]
pub struct Setup {
    /// Install this build instead of those that suit the cards found
    #[arg(long, value_parser = PossibleValuesParser::new(coord_libtorch::BUILDS.map(|build| build.name)))]
    pub build: Vec<String>,
    /// A mirror of PyTorch's wheels: a package index's URL
    #[arg(long, value_name = "URL", env = "COORD_WHEEL_INDEX")]
    pub index: Option<String>,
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

const ADDRESS_FORM: &str = "write it as HOST:PORT, such as 192.168.1.20:7460";

fn socket_address(text: &str) -> Result<SocketAddr, &'static str> {
    std::net::ToSocketAddrs::to_socket_addrs(text).ok().and_then(|mut found| found.next()).ok_or(ADDRESS_FORM)
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    let address = text.trim_start_matches("https://").trim_end_matches('/');
    let (host, port) = address.rsplit_once(':').ok_or(ADDRESS_FORM)?;
    let is_valid = !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok();
    is_valid.then(|| address.to_owned()).ok_or(ADDRESS_FORM)
}

fn etcd_url(text: &str) -> Result<String, &'static str> {
    let is_valid = host_and_port(text.trim_start_matches("http://")).is_ok();
    is_valid.then(|| text.to_owned()).ok_or("write it as https://HOST:PORT or http://HOST:PORT")
}

fn price(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|price| (0.0..1e9).contains(price)).ok_or("give a plain number, such as 0.35")
}

fn strength(text: &str) -> Result<f64, &'static str> {
    parse_strength(text).ok_or("give numbers from -10 to 10, such as 0.6,0.8,1")
}

fn age(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text).map_err(|_| "give a number with a unit, such as 12h, 30d or 2months")
}

fn job_state() -> impl TypedValueParser<Value = JobState> {
    let named =
        |name: String| JobState::ALL.into_iter().find(|state| state.name() == name).unwrap_or_default();
    PossibleValuesParser::new(JobState::ALL.map(JobState::name)).map(named)
}
