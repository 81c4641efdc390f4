//! The job that each user is putting together in a browser. Its files, captions and settings are in the store, so they
//! outlast a reload and a restart.

mod captions;
mod models;
mod review;
mod start;
mod uploads;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

pub use captions::CaptionRequest;
use coord_blobs::Digest;
use coord_job::captioning::Endpoint;
use coord_job::draft::{DraftSettings, Preset};
use coord_model::HubAccess;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::Status;
pub use uploads::{CHUNK_BYTES, Chunk};

use crate::cluster::Cluster;
use crate::lock;
use crate::status::internal;
use crate::store::{Batch, DraftFile, key};

/// The limits on a caption and on all settings, as for the files that a job.toml names.
const MAX_CAPTION_BYTES: usize = 1 << 16;
const MAX_SETTINGS_BYTES: usize = 256 << 10;
/// A large photo takes hundreds of megabytes while it is decoded.
const THUMBNAILS_AT_ONCE: usize = 2;

#[derive(Clone, Default)]
pub struct DraftOptions {
    /// Where captions are generated. Only whoever starts the coordinator can name it.
    pub caption_endpoint: Option<Endpoint>,
    /// Whether models are downloaded with this machine's `HF_TOKEN`.
    pub uses_hub_token: bool,
}

pub struct Drafts {
    cluster: Arc<Cluster>,
    pub options: DraftOptions,
    open: tokio::sync::Mutex<HashMap<Digest, Arc<Draft>>>,
    models: models::ModelCache,
    thumbnails: Semaphore,
}

/// One user's draft.
pub struct Draft {
    drafts: Arc<Drafts>,
    /// The hash of the user's name.
    id: Digest,
    /// Held while a change is stored, so that the store gets the changes in their order.
    content: tokio::sync::Mutex<Content>,
    folder: Arc<tokio::sync::Mutex<review::Folder>>,
    receiving: tokio::sync::Mutex<()>,
    activity: Mutex<Activity>,
}

#[derive(Clone)]
struct Content {
    /// By their paths, joined by `/`.
    files: BTreeMap<String, DraftFile>,
    settings: DraftSettings,
}

/// The work that goes on between requests.
#[derive(Clone, Default, Serialize)]
pub struct Activity {
    captioning: Option<Task>,
    starting: Option<Task>,
}

#[derive(Clone, Default, Serialize)]
struct Task {
    is_running: bool,
    text: String,
    done: u64,
    total: u64,
    error: Option<String>,
    /// Why single images have failed, by their paths.
    failures: BTreeMap<String, String>,
    /// The ids of the jobs that it has submitted.
    jobs: Vec<String>,
    #[serde(skip)]
    stop: CancellationToken,
}

/// Selects one of the activity's tasks.
type TaskSlot = fn(&mut Activity) -> &mut Option<Task>;

/// A user's edits. `None` removes a key, or gives an image the caption that it was uploaded with.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Edits {
    preset: Option<Preset>,
    keys: BTreeMap<String, Option<String>>,
    captions: BTreeMap<String, Option<String>>,
    remove: Vec<String>,
    remove_all: bool,
    reset_settings: bool,
}

impl DraftOptions {
    fn hub_access(&self) -> HubAccess {
        if self.uses_hub_token { HubAccess::OwnToken } else { HubAccess::Anonymous }
    }
}

impl Drafts {
    pub fn new(cluster: Arc<Cluster>, options: DraftOptions) -> Self {
        Self {
            cluster,
            options,
            open: Default::default(),
            models: Default::default(),
            thumbnails: Semaphore::new(THUMBNAILS_AT_ONCE),
        }
    }

    pub async fn of(self: &Arc<Self>, user: &str) -> Result<Arc<Draft>, Status> {
        let (id, store, mut open) = (Digest::of(user), &self.cluster.store, self.open.lock().await);
        if let Some(draft) = open.get(&id) {
            return Ok(draft.clone());
        }
        let prefix = key::draft_files(&id);
        let files = store.scan::<DraftFile>(&prefix, &prefix).await.map_err(internal)?;
        let settings = store.get::<String>(key::draft_settings(&id)).await.map_err(internal)?;
        let content = Content {
            files: files.into_iter().map(|(key, file)| (key[prefix.len()..].to_owned(), file)).collect(),
            settings: settings.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
        };
        let folder = Arc::new(review::Folder::new(self.cluster.blobs.folder(), &id).into());
        let (drafts, content) = (self.clone(), content.into());
        let draft = Draft {
            drafts,
            id,
            content,
            folder,
            receiving: Default::default(),
            activity: Default::default(),
        };
        Ok(open.entry(id).or_insert(draft.into()).clone())
    }
}

impl Draft {
    fn cluster(&self) -> &Arc<Cluster> {
        &self.drafts.cluster
    }

    pub async fn edit(&self, edits: Edits) -> Result<(), Status> {
        let mut content = self.content.lock().await;
        let mut settings =
            if edits.reset_settings { DraftSettings::default() } else { content.settings.clone() };
        settings.preset = edits.preset.unwrap_or(settings.preset);
        for (key, text) in edits.keys {
            settings.keys.remove(&key);
            settings.keys.extend(text.map(|text| (key, text)));
        }
        let json = serde_json::to_string(&settings).map_err(|error| internal(error.into()))?;
        if json.len() > MAX_SETTINGS_BYTES {
            return Err(Status::invalid_argument("the settings are over 256 KiB; shorten the longest"));
        } else if edits.captions.values().flatten().any(|caption| caption.len() > MAX_CAPTION_BYTES) {
            return Err(Status::invalid_argument("a caption is over 64 KiB; shorten it"));
        }
        let captioned = edits.captions.into_iter().filter_map(|(path, caption)| {
            let file = DraftFile { caption, ..content.files.get(&path)?.clone() };
            Some((path, Some(file)))
        });
        let removed = if edits.remove_all {
            content.files.keys().cloned().collect()
        } else {
            uploads::with_own_files(edits.remove, &content.files)
        };
        let changes = captioned.chain(removed.into_iter().map(|path| (path, None))).collect();
        self.save(&mut content, changes, Batch::default().put(key::draft_settings(&self.id), &json)).await?;
        content.settings = settings;
        Ok(())
    }

    /// Stores the files, or removes those that are `None`, together with `batch`.
    async fn save(
        &self,
        content: &mut Content,
        changes: Vec<(String, Option<DraftFile>)>,
        batch: Batch,
    ) -> Result<(), Status> {
        let prefix = key::draft_files(&self.id);
        let batch = changes.iter().fold(batch, |batch, (path, file)| match file {
            Some(file) => batch.put(format!("{prefix}{path}"), file),
            None => batch.delete(format!("{prefix}{path}")),
        });
        self.cluster().store.write(batch).await.map_err(internal)?;
        for (path, file) in changes {
            content.files.remove(&path);
            content.files.extend(file.map(|file| (path, file)));
        }
        Ok(())
    }

    pub fn activity(&self) -> Activity {
        lock(&self.activity).clone()
    }

    /// Stops the tasks that are running, and forgets those that have ended.
    pub fn stop(&self) {
        let Activity { captioning, starting } = &mut *lock(&self.activity);
        for slot in [captioning, starting] {
            slot.take_if(|task| !task.is_running);
            slot.iter().for_each(|task| task.stop.cancel());
        }
    }

    /// Runs `work` in the background until it ends, is stopped, or `revoked` is cancelled. A second request, as from a
    /// double click, joins the first.
    fn spawn(
        self: &Arc<Self>,
        slot: TaskSlot,
        revoked: &CancellationToken,
        work: impl Future<Output = Result<(), Status>> + Send + 'static,
    ) {
        let (draft, stop, mut activity) = (self.clone(), revoked.child_token(), lock(&self.activity));
        if slot(&mut activity).as_ref().is_some_and(|task| task.is_running) {
            return;
        }
        *slot(&mut activity) = Some(Task { is_running: true, stop: stop.clone(), ..Default::default() });
        tokio::spawn(async move {
            let error = stop.run_until_cancelled(work).await.and_then(Result::err);
            draft.report(slot, |task| {
                (task.is_running, task.error) = (false, error.map(|status| status.message().into()))
            });
        });
    }

    fn report(&self, slot: TaskSlot, change: impl FnOnce(&mut Task)) {
        slot(&mut lock(&self.activity)).as_mut().map(change);
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|error| internal(error.into()))
}
