//! Generates a draft's captions through the endpoint that the coordinator was started with.

use std::collections::HashSet;
use std::sync::Arc;

use coord_job::captioning::{Endpoint, Instructions};
use coord_job::draft::Review;
use serde::Deserialize;
use tonic::Status;

use super::{Draft, TaskSlot, blocking};
use crate::access::Caller;
use crate::store::{Batch, DraftFile};

const SLOT: TaskSlot = |activity| &mut activity.captioning;

#[derive(Deserialize)]
pub struct CaptionRequest {
    #[serde(flatten)]
    instructions: Instructions,
    #[serde(default)]
    overwrite: bool,
}

impl Draft {
    pub fn generate_captions(
        self: &Arc<Self>,
        request: CaptionRequest,
        caller: &Caller,
    ) -> Result<(), Status> {
        let endpoint = self.drafts.options.caption_endpoint.clone().ok_or_else(|| {
            Status::failed_precondition("this coordinator has no vision model; start it with --caption-url")
        })?;
        self.spawn(SLOT, &caller.revoked, self.clone().caption_all(endpoint, request));
        Ok(())
    }

    async fn caption_all(self: Arc<Self>, endpoint: Endpoint, request: CaptionRequest) -> Result<(), Status> {
        let before = self.content.lock().await.files.clone();
        let Review { mut images, problems, .. } = self.review().await?;
        // An image with a problem has a caption file that cannot be read yet.
        let unread = HashSet::<_>::from_iter(problems.into_iter().filter_map(|problem| problem.file));
        images.retain(|image| request.overwrite || image.caption.is_none() && !unread.contains(&image.path));
        self.report(SLOT, |task| task.total = images.len() as u64);
        for path in images.into_iter().map(|image| image.path) {
            // The user may have removed the image since.
            let Ok(bytes) = self.read_image(&path).await else { continue };
            let (draft, endpoint, instructions) =
                (self.clone(), endpoint.clone(), request.instructions.clone());
            let announce = move |wait: std::time::Duration| {
                draft.report(SLOT, |task| {
                    task.text = format!("the server is busy; waiting {} s", wait.as_secs())
                })
            };
            match blocking(move || endpoint.caption(&bytes, &instructions, announce)).await? {
                Ok(caption) => {
                    let mut content = self.content.lock().await;
                    // A caption that the user has written meanwhile stays.
                    if let Some(file) =
                        content.files.get(&path).filter(|&file| Some(file) == before.get(&path))
                    {
                        let change = (path, Some(DraftFile { caption: Some(caption), ..file.clone() }));
                        self.save(&mut content, vec![change], Batch::default()).await?;
                    }
                }
                Err(error) if error.concerns_one_image() => {
                    self.report(SLOT, |task| drop(task.failures.insert(path, error.to_string())))
                }
                Err(error) => return Err(Status::unavailable(error.to_string())),
            }
            self.report(SLOT, |task| (task.done, task.text) = (task.done + 1, String::new()));
        }
        Ok(())
    }
}
