//! Lays a draft's files out in a folder, has `coord_job::draft` check it there, and plans it for the fleet.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use coord_blobs::{Blob, BlobFolder, Digest};
use coord_job::ModelRef;
use coord_job::dataset::Overlay;
use coord_job::draft::{self, BASE_KEY, Problem, Review, Workspace};
use coord_model::{Download, HubAccess, ModelError, ModelRequest, Source};
use serde_json::{Value, json};
use tonic::Status;

use super::models::StoredModel;
use super::{Content, Draft, blocking, uploads};
use crate::scheduler::{self, Demand};
use crate::store::DraftFile;

/// After the hub has failed, every edit would wait for it again.
const RETRY_HUB_AFTER: Duration = Duration::from_secs(20);
const MAX_LOCATED: usize = 8;

type Located = Result<Arc<Source>, String>;

/// A draft's files under their own names, as hard links to their blobs.
pub(super) struct Folder {
    blobs: BlobFolder,
    path: PathBuf,
    overlay: Overlay,
    /// The models that were looked for lately, each with the time at which a failure may be retried.
    located: Vec<(ModelRequest, Located, Option<Instant>)>,
}

fn file_in(folder: &Path, name: &str) -> PathBuf {
    folder.join(coord_platform::System::THIS.encode_path(name))
}

impl Folder {
    /// It lies within the blob folder, since a hard link cannot leave its file system.
    pub fn new(blobs: &BlobFolder, draft: &Digest) -> Self {
        let path = blobs.root().join(format!("drafts/{:.16}/images", draft.to_string()));
        Self { blobs: blobs.clone(), path, overlay: Overlay::default(), located: Vec::new() }
    }

    /// The blobs that have no link yet.
    fn unlinked(&self, files: &BTreeMap<String, DraftFile>) -> Vec<Blob> {
        let unlinked = |(name, file): (&String, &DraftFile)| {
            Blob::try_from(&file.blob)
                .ok()
                .filter(|blob| self.overlay.blobs.get(&file_in(&self.path, name)) != Some(blob))
        };
        files.iter().filter_map(unlinked).collect()
    }

    /// Returns the problems of the files that could not be linked.
    fn link(&mut self, files: &BTreeMap<String, DraftFile>) -> io::Result<Vec<Problem>> {
        let wanted = files.iter().filter_map(|(name, file)| {
            Some((file_in(&self.path, name), (name, Blob::try_from(&file.blob).ok()?)))
        });
        let (wanted, linked) = (HashMap::<_, _>::from_iter(wanted), &mut self.overlay.blobs);
        for (path, _) in linked.extract_if(|path, blob| wanted.get(path).is_none_or(|(_, own)| own != blob)) {
            fs::remove_file(path)?;
        }
        // This removes empty folders, and what an earlier process has left.
        if linked.is_empty() && self.path.exists() {
            fs::remove_dir_all(&self.path)?;
        }
        fs::create_dir_all(&self.path)?;
        let mut problems = Vec::new();
        for (path, (name, blob)) in wanted {
            if linked.contains_key(&path) {
                continue;
            }
            match path
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::hard_link(self.blobs.path(&blob), &path))
            {
                Ok(()) => drop(linked.insert(path, blob)),
                Err(error) => {
                    let text = format!(
                        "{name} cannot be used ({error}); remove it, and add it again under another name"
                    );
                    problems.push(Problem { key: None, file: Some(name.clone()), text });
                }
            }
        }
        let captions =
            files.iter().filter_map(|(name, file)| Some((file_in(&self.path, name), file.caption.clone()?)));
        self.overlay.captions = captions.collect();
        Ok(problems)
    }

    fn review(
        &mut self,
        mut content: Content,
        stored: Option<&ModelRef>,
        access: HubAccess,
    ) -> io::Result<Review> {
        let unusable = self.link(&content.files)?;
        content.settings.keys.extend(stored.map(|model| (BASE_KEY.into(), json!(model.name).to_string())));
        let Self { blobs, path, overlay, located } = self;
        located.retain(|(.., retry_at)| retry_at.is_none_or(|at| Instant::now() < at));
        let locate = &mut |request: &ModelRequest| {
            let mut request = ModelRequest { access, ..request.clone() };
            if let Some(model) = stored.filter(|model| model.name == request.base.name_or_path) {
                (request.stored, request.revision) = (Some(model.files_in(blobs)), model.revision.clone());
            }
            if let Some((_, outcome, _)) = located.iter().find(|(earlier, ..)| *earlier == request) {
                return outcome.clone();
            }
            let outcome = coord_model::locate(&request, Download::HeadersOnly, &mut |_, _, _| ());
            let (is_remote, retry_at) = match &outcome {
                // An uploaded file can be replaced under its name.
                Ok(source) => (!source.files.0.values().any(|file| file.starts_with(&*path)), None),
                Err(error) => (
                    matches!(error, ModelError::Download(_) | ModelError::NotOnHub { .. }),
                    Some(Instant::now() + RETRY_HUB_AFTER),
                ),
            };
            let outcome = outcome.map(Arc::new).map_err(|error| explain(&error, access));
            located.splice(..0, is_remote.then(|| (request, outcome.clone(), retry_at)));
            located.truncate(MAX_LOCATED);
            outcome
        };
        let known = stored
            .iter()
            .flat_map(|model| model.files.values())
            .map(|blob| (blobs.path(blob), *blob))
            .collect();
        let digest_cache = &blobs.root().join("drafts/digests");
        let mut review = draft::review(
            &content.settings,
            Workspace { folder: path, overlay, locate, known, digest_cache },
        );
        review.problems.extend(unusable);
        // Agents download a model from the hub themselves if they know where it is.
        for (own, stored) in
            review.bundles.iter_mut().filter_map(|bundle| Some((&mut bundle.manifest.model, stored?)))
        {
            own.hub.extend(
                stored
                    .hub
                    .clone()
                    .into_iter()
                    .filter(|(name, _)| own.files.get(name) == stored.files.get(name)),
            );
        }
        Ok(review)
    }
}

/// The command line's remedies name job.toml's folder and this machine's variables.
fn explain(error: &ModelError, access: HubAccess) -> String {
    match error {
        ModelError::NoSuchPath(_) => "there is no such model; choose one that the cluster has, or write a hub id such as stabilityai/stable-diffusion-xl-base-1.0".into(),
        ModelError::Gated { id, .. } | ModelError::NotOnHub { id, .. } if access == HubAccess::Anonymous => {
            format!("the hub has no public model `{id}`. Check the spelling; a gated model is here once a job with it has come from `coord submit`")
        }
        other => other.to_string(),
    }
}

impl Draft {
    pub(super) async fn review(&self) -> Result<Review, Status> {
        let (cluster, mut folder) = (self.cluster(), self.folder.clone().lock_owned().await);
        let content = self.content.lock().await.clone();
        let base = content.settings.keys.get(BASE_KEY).map(|base| base.trim());
        let mut named = self.drafts.stored_models().await;
        // A name that is no hub id and no upload needs its hash only if two models have it.
        let is_bare =
            |name: &str| !name.contains('/') && !uploads::uploaded_models(&content.files).contains(&name);
        named.retain(|StoredModel { id, model, .. }| {
            base == Some(id) || base == Some(&model.name) && is_bare(&model.name)
        });
        let stored = named.pop().filter(|_| named.is_empty()).map(|stored| stored.model);
        for blob in
            stored.iter().flat_map(|model| model.files.values()).chain(&folder.unlinked(&content.files))
        {
            // The review names a file that is missing.
            let _ = cluster.blobs.fetch(blob).await;
        }
        let access = self.drafts.options.hub_access();
        Ok(blocking(move || folder.review(content, stored.as_deref(), access)).await??)
    }

    /// All that the page shows of the draft.
    pub async fn view(&self) -> Result<Value, Status> {
        let settings = self.content.lock().await.settings.clone();
        let (review, devices) = (self.review().await?, self.cluster().fleet.devices());
        let describe = move || {
            let mut view = json!(review);
            if let Some(first) = review.bundles.first().filter(|_| review.problems.is_empty()) {
                view["plan"] = crate::json::plan(&scheduler::preview(
                    &Demand::new(&first.manifest, first.spec.clone()),
                    &devices,
                ));
                view["job"] = json!({"family": first.spec.name(), "steps": first.manifest.steps(), "count": review.bundles.len()});
                view["values"] = coord_job::flatten(&first.manifest.job_toml(&first.inputs)).into();
            }
            view
        };
        let mut view = blocking(describe).await?;
        view["settings"] = json!(settings);
        view["models"] = json!(self.drafts.stored_models().await);
        let files = &self.content.lock().await.files;
        (view["files"], view["uploaded_models"]) =
            (files.len().into(), uploads::uploaded_models(files).into());
        view["caption_server"] =
            json!(self.drafts.options.caption_endpoint.as_ref().map(|endpoint| endpoint.server()));
        Ok(view)
    }
}
