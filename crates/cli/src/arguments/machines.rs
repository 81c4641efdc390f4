//! The flags of the commands that set up a machine or run its servers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::PossibleValuesParser;
use coord_agent::parse_memory;
use coord_coordinator::Pool;
use coord_job::captioning::EndpointUrl;

use super::renting::{RentOptions, Rented};
use super::shared::{Access, Devices};
use super::values::{etcd_url, host_and_port, price, socket_address};

fn data_dir_help(text: &str, role: &str) -> String {
    format!("{text} [default: {}{role}]", coord_platform::DATA_DIR_PREFIX)
}

#[derive(Args)]
pub struct Serve {
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7460", value_parser = socket_address)]
    pub listen: SocketAddr,
    /// The HOST:PORT that tokens carry [default: this machine's addresses]
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = host_and_port)]
    pub advertise: Vec<String>,
    #[arg(long, value_name = "DIR", help = data_dir_help("Where jobs, blobs and tokens are kept", "coordinator"))]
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
    /// For an autoscaler: export how many devices are wanted of the agents that are named NAME-...
    #[arg(long = "pool", value_name = "VENDOR=NAME")]
    pub pools: Vec<Pool>,
    #[command(flatten)]
    pub captions: CaptionServer,
    #[command(flatten)]
    pub renting: RentOptions,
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
    #[arg(long, value_name = "DIR", help = data_dir_help("Where jobs, models and results are kept", "ui"))]
    pub data_dir: Option<PathBuf>,
    /// The size limit for those
    #[arg(long, value_name = "SIZE", default_value = "200GiB", value_parser = parse_memory)]
    pub max_store: u64,
    /// Only print the link that signs in
    #[arg(long)]
    pub no_browser: bool,
    /// First install the libtorch that this machine's cards need, as `coord setup` does
    #[arg(long)]
    pub setup: bool,
    #[command(flatten)]
    pub captions: CaptionServer,
    #[command(flatten)]
    pub renting: RentOptions,
    #[command(flatten)]
    pub devices: Devices,
}

#[derive(Args)]
pub struct Migrate {
    #[arg(long, value_name = "DIR", help = data_dir_help("The coordinator's data folder", "coordinator"))]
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
    #[arg(long, value_name = "DIR", help = data_dir_help("Where models and images are cached", "agent"))]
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
    #[command(flatten)]
    pub rented: Rented,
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
    #[arg(long, value_parser = PossibleValuesParser::new(coord_libtorch::Build::all(coord_platform::System::THIS).map(|build| build.name)))]
    pub build: Vec<String>,
    /// A mirror of PyTorch's wheels: a package index's URL
    #[arg(long, value_name = "URL", env = "COORD_WHEEL_INDEX")]
    pub index: Option<String>,
}
