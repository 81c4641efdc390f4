//! Submits a draft, after the coordinator has downloaded its model.

use std::fs::File;
use std::sync::Arc;

use coord_blobs::Keeper;
use coord_job::bundle::Bundle;
use coord_job::draft::Review;
use coord_proto::v1::{RentPlan, RentRequest};
use tonic::Status;

use super::{Draft, TaskSlot, blocking};
use crate::access::Caller;
use crate::jobs::Origin;
use crate::scheduler::Demand;
use crate::status::internal;
use crate::{hub_models, lifecycle, renting};

const SLOT: TaskSlot = |activity| &mut activity.starting;

impl Draft {
    /// The draft stays as it is, so that the next job can differ from it in a few keys.
    pub fn start(self: &Arc<Self>, caller: Caller, rent: Option<RentRequest>) {
        self.spawn(SLOT, &caller.revoked.clone(), self.clone().submit(caller, rent));
    }

    async fn review_without_problems(&self) -> Result<Review, Status> {
        let review = self.review().await?;
        match review.problems.first() {
            Some(problem) => Err(Status::invalid_argument(&problem.text)),
            None => Ok(review),
        }
    }

    /// The machines that could be rented for the draft's first job.
    pub async fn offers(&self, rent: RentRequest, caller: &Caller) -> Result<RentPlan, Status> {
        let review = self.review_without_problems().await?;
        let Bundle { manifest, spec, .. } =
            review.bundles.first().ok_or_else(|| Status::invalid_argument("the draft has no job"))?;
        renting::preview(self.cluster(), manifest, &Demand::new(manifest, spec.clone()), rent, caller).await
    }

    async fn submit(self: Arc<Self>, caller: Caller, rent: Option<RentRequest>) -> Result<(), Status> {
        let review = self.review_without_problems().await?;
        for bundle in &review.bundles {
            self.store_files(bundle).await?;
        }
        // Stopping must not leave a job half submitted.
        let submit = async move {
            for Bundle { manifest, inputs, sweep, .. } in &review.bundles {
                let job = lifecycle::submit_manifest(
                    self.cluster(),
                    manifest,
                    &caller,
                    Origin::new(inputs.clone(), sweep.clone(), rent),
                )
                .await?;
                self.report(SLOT, |task| task.jobs.push(job.id));
            }
            Ok(())
        };
        tokio::spawn(submit).await.map_err(|error| internal(error.into()))?
    }

    async fn store_files(&self, bundle: &Bundle) -> Result<(), Status> {
        let cluster = self.cluster();
        for (blob, path) in bundle.files.iter().filter(|(blob, _)| !cluster.blobs.contains(blob)) {
            cluster.reserve(blob.size).await?;
            let (folder, size, path) = (cluster.blobs.folder().clone(), blob.size, path.clone());
            let copy =
                move || folder.put_with(size, |out| std::io::copy(&mut File::open(path)?, out).map(drop));
            cluster.blobs.persist(&blocking(copy).await??).await?;
        }
        let (updates, mut receiver) = tokio::sync::mpsc::channel(1);
        let fetch = hub_models::fetch(
            cluster.clone(),
            bundle.manifest.model.clone(),
            self.drafts.options.hub_access(),
            updates,
        );
        // A download that is under way when the user stops is finished for the next attempt.
        let fetching = tokio::spawn(fetch);
        while let Some(Ok(update)) = receiver.recv().await {
            let text = format!("downloading {}", update.file);
            self.report(SLOT, |task| {
                (task.text, task.done, task.total) = (text, update.done_bytes, update.total_bytes)
            });
        }
        fetching.await.map_err(|error| internal(error.into()))?
    }
}
