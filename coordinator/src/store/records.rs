//! The keys, and the records that the wire protocol does not define. They are protobufs, so fields
//! can be added within a format.

use std::collections::HashMap;

use coord_collective::TicketIssuer;
use coord_proto::v1;
use prost::Message;

/// A flat space of keys, as etcd has. Each kind of record has its prefix.
pub mod key {
    use coord_blobs::Digest;

    pub const FORMAT: &str = "format";
    pub const IDENTITY: &str = "identity";
    pub const BLOBS_URL: &str = "blobs";
    /// Present while `coord migrate` copies a cluster in.
    pub const MIGRATING: &str = "migrating";
    pub const JOBS: &str = "jobs/";
    pub const FILES: &str = "files/";
    pub const LOSS: &str = "loss/";
    pub const LATENTS: &str = "latents/";
    pub const TOKENS: &str = "tokens/";
    pub const AGENTS: &str = "agents/";
    /// The records are [`coord_rent::Rental`]s.
    pub const RENTALS: &str = "rentals/";
    pub const DRAFT_FILES: &str = "draft-files/";

    /// A file's path follows this.
    pub fn draft_files(draft: &Digest) -> String {
        format!("{DRAFT_FILES}{draft}/")
    }

    /// The record is the JSON of [`coord_job::draft::DraftSettings`].
    pub fn draft_settings(draft: &Digest) -> String {
        format!("draft-settings/{draft}")
    }

    pub fn agent(name: &str) -> String {
        format!("{AGENTS}{name}")
    }

    pub fn rental(name: &str) -> String {
        format!("{RENTALS}{name}")
    }

    pub fn job(id: &str) -> String {
        format!("{JOBS}{id}")
    }

    pub fn token(secret_hash: &Digest) -> String {
        format!("{TOKENS}{secret_hash}")
    }

    pub fn files(job: &str) -> String {
        format!("{FILES}{job}/")
    }

    pub fn loss(job: &str) -> String {
        format!("{LOSS}{job}/")
    }

    pub fn log(job: &str) -> String {
        format!("logs/{job}/")
    }

    /// The key of an entry in a job's files, losses or log. Zero padding makes the keys sort by number.
    pub fn nth(list: &str, number: usize) -> String {
        format!("{list}{number:012}")
    }

    pub fn latent(cache_key: &Digest) -> String {
        format!("{LATENTS}{cache_key}")
    }
}

/// The steps in one record of losses. A job's whole history could exceed what etcd takes.
pub const LOSS_PAGE: usize = 1024;

#[derive(Clone, PartialEq, Message)]
pub struct JobRecord {
    /// The status, without its files, which have records of their own.
    #[prost(message, required, tag = "1")]
    pub job: v1::Job,
    /// The job's position in the order of submission.
    #[prost(uint64, tag = "2")]
    pub sequence: u64,
    /// The term of the job's latest leader.
    #[prost(uint64, tag = "3")]
    pub term: u64,
    /// Oldest first.
    #[prost(message, repeated, tag = "4")]
    pub checkpoints: Vec<CheckpointRecord>,
    #[prost(message, required, tag = "5")]
    pub run: RunRecord,
    /// The W3C traceparent of the job's submission.
    #[prost(string, tag = "6")]
    pub trace: String,
    /// The step of the checkpoint from which the job went on with other `[samples]`. Earlier samples are not
    /// due under the new settings, and later ones are outdated.
    #[prost(uint32, optional, tag = "7")]
    pub samples_changed_at: Option<u32>,
    /// The same for the settings of the exported models.
    #[prost(uint32, optional, tag = "8")]
    pub models_changed_at: Option<u32>,
    /// See [`v1::SubmitRequest::inputs`].
    #[prost(string, tag = "9")]
    pub inputs: String,
    /// When a job that may rent was submitted or last resumed, in Unix seconds.
    #[prost(double, tag = "10")]
    pub renting_since: f64,
    /// A copy of that job's `max_cost`, so that it holds even while the manifest cannot be read.
    #[prost(double, tag = "11")]
    pub rent_budget: f64,
}

impl JobRecord {
    /// The result files and the checkpoints.
    pub fn outputs(&self) -> impl Iterator<Item = &v1::Blob> {
        let files = self.job.files.iter().map(|file| &file.blob);
        files.chain(self.checkpoints.iter().map(|checkpoint| &checkpoint.state)).flatten()
    }

    pub fn status(&self) -> v1::Job {
        let sizes: HashMap<_, _> = self.outputs().map(|blob| (&blob.sha256, blob.size)).collect();
        v1::Job { stored_bytes: sizes.into_values().fold(0, u64::saturating_add), ..self.job.clone() }
    }
}

/// A file that a user has uploaded for a new job.
#[derive(Clone, PartialEq, Message)]
pub struct DraftFile {
    #[prost(message, required, tag = "1")]
    pub blob: v1::Blob,
    /// An image's caption, if it was edited or generated after the upload.
    #[prost(string, optional, tag = "2")]
    pub caption: Option<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct CheckpointRecord {
    #[prost(uint32, tag = "1")]
    pub step: u32,
    #[prost(message, optional, tag = "2")]
    pub state: Option<v1::Blob>,
    /// Each worker's sample count at that step.
    #[prost(uint64, repeated, tag = "3")]
    pub samples: Vec<u64>,
}

/// What another coordinator needs to take over a job's trainers.
#[derive(Clone, PartialEq, Message)]
pub struct RunRecord {
    /// Absent for a job that can never have a second worker. Tag 1 is reserved for stored records.
    #[prost(message, optional, tag = "8")]
    pub issuer: Option<TicketIssuer>,
    /// The members that have loaded the job.
    #[prost(message, repeated, tag = "2")]
    pub members: Vec<MemberRecord>,
    /// For each member that the run has ever had, its position among the job's workers.
    #[prost(uint32, repeated, tag = "3")]
    pub rows: Vec<u32>,
    /// A [`BlobList`] of every image's latents, and then of the cached text embeddings.
    #[prost(message, optional, tag = "4")]
    pub latents: Option<v1::Blob>,
    #[prost(int32, tag = "5")]
    pub priority: i32,
    /// `origin` and `interval` are the arguments of [`coord_job::Cadence::new`].
    #[prost(uint32, tag = "6")]
    pub origin: u32,
    #[prost(uint32, tag = "7")]
    pub interval: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberRecord {
    #[prost(uint32, tag = "1")]
    pub member: u32,
    #[prost(uint64, tag = "2")]
    pub worker: u64,
    /// The port on which the trainer listens for its peers.
    #[prost(uint32, tag = "3")]
    pub port: u32,
    /// This field and the next two are the member's predicted [`coord_step::Pace`].
    #[prost(double, tag = "4")]
    pub seconds_per_slot: f64,
    #[prost(double, tag = "5")]
    pub seconds_per_pass: f64,
    #[prost(uint32, tag = "6")]
    pub slots_per_pass: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct BlobList {
    #[prost(message, repeated, tag = "1")]
    pub blobs: Vec<v1::Blob>,
}
