//! The flags for renting machines.

use std::time::Duration;

use clap::{Args, Subcommand};
use coord_job::Override;
use coord_proto::v1::RentRequest;
use coord_rent::Provider;

use super::shared::{Access, Listing};
use super::values::{image_name, max_cost, megabits, positive_time, price, provider};

#[derive(Args)]
#[command(next_help_heading = "Renting")]
pub struct RentOptions {
    /// Rent GPUs for jobs, for at most this many US dollars an hour in all. It needs VAST_API_KEY or RUNPOD_API_KEY
    #[arg(long, value_name = "PER_HOUR", value_parser = price)]
    pub rent_limit: Option<f64>,
    /// The agent's image for rented machines: agent-cuda of this version, in a public registry
    #[arg(long, value_name = "IMAGE", requires = "rent_limit", value_parser = image_name)]
    pub rent_image: Option<String>,
    /// The names of the user tokens that may spend [default: only admins may]
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "rent_limit")]
    pub rent_users: Vec<String>,
    /// How long a machine takes to start that image. One that takes four times as long is replaced
    #[arg(long, value_name = "TIME", default_value = "5m", requires = "rent_limit", value_parser = positive_time)]
    pub rent_start: Duration,
    /// This machine's upload rate to the internet, in Mbit/s, for the predictions
    #[arg(long, value_name = "MBITS", default_value = "20", requires = "rent_limit", value_parser = megabits)]
    pub rent_uplink: f64,
}

#[derive(Args)]
#[command(next_help_heading = "Renting")]
pub struct Renting {
    /// Rent the cheapest machine that meets the deadline, within the job's max_cost. Its host can see the images
    #[arg(long)]
    pub rent: bool,
    /// The time in which the job should finish, such as 2h
    #[arg(long, value_name = "TIME", requires = "rent", value_parser = positive_time)]
    deadline: Option<Duration>,
    /// Rent no spot machine. Those are cheaper, but stop when someone bids more
    #[arg(long, requires = "rent")]
    no_spot: bool,
    /// The most that the job may cost; the same as --set cluster.max_cost=N
    #[arg(long, value_name = "N", value_parser = max_cost)]
    pub max_cost: Option<Override>,
}

impl Renting {
    pub fn request(&self) -> Option<RentRequest> {
        let deadline_seconds = self.deadline.map(|time| time.as_secs_f64());
        self.rent.then_some(RentRequest { deadline_seconds, no_spot: self.no_spot })
    }
}

/// The flags that a coordinator gives to the agent of a machine that it rents.
#[derive(Args)]
#[command(next_help_heading = "On a rented machine")]
pub struct Rented {
    /// DELETE this machine at vast or runpod when the coordinator that has rented it no longer wants it, or is lost
    #[arg(long, value_name = "PROVIDER", value_parser = provider)]
    pub rented: Option<Provider>,
    /// How long that coordinator may be silent
    #[arg(long, value_name = "TIME", default_value = "10m", requires = "rented", value_parser = positive_time)]
    pub delete_after: Duration,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Rentals {
    #[command(subcommand)]
    pub command: Option<RentalsCommand>,
    /// Also list those that have ended
    #[arg(long)]
    pub all: bool,
    #[command(flatten)]
    pub listing: Listing,
}

#[derive(Subcommand)]
pub enum RentalsCommand {
    /// Delete rented machines. Their jobs rent no others until they are resumed
    End {
        /// Each rental's name
        #[arg(value_name = "RENTAL", required_unless_present = "all", conflicts_with = "all")]
        names: Vec<String>,
        /// All of your own, or everyone's for an admin
        #[arg(long)]
        all: bool,
        /// Do not wait for the jobs to save their progress
        #[arg(long)]
        now: bool,
        #[command(flatten)]
        access: Access,
    },
}
