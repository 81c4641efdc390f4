//! The version of the records' format, and the migration from each earlier one.

use anyhow::{Result, bail};
use coord_proto::v1::LossHistory;

use super::{Batch, JobRecord, LOSS_PAGE, Store, key};

pub(super) const FORMAT: u32 = 2;

pub(super) async fn migrate(store: &Store, name: &str) -> Result<()> {
    let batch = match store.get::<u32>(key::FORMAT).await? {
        Some(FORMAT) => return Ok(()),
        Some(newer @ FORMAT..) => {
            bail!("{name} has format {newer}, and this coord reads {FORMAT}; upgrade coord")
        }
        Some(_) => split_lists(store).await?,
        None => Batch::default(),
    };
    store.write(batch.put(key::FORMAT, &FORMAT)).await
}

/// Format 1 had a job's files in its record, and its losses in one more. It was only ever in a
/// file, where a batch is atomic.
async fn split_lists(store: &Store) -> Result<Batch> {
    let mut batch = Batch::default();
    for (job_key, mut record) in store.scan::<JobRecord>(key::JOBS, key::JOBS).await? {
        let id = &record.job.id;
        let (files, pages, whole) = (key::files(id), key::loss(id), format!("{}{id}", key::LOSS));
        let history: LossHistory = store.get(&whole).await?.unwrap_or_default();
        for (number, page) in history.loss.chunks(LOSS_PAGE).enumerate() {
            batch =
                batch.put(key::nth(&pages, number), &LossHistory { loss: page.into(), ..Default::default() });
        }
        for (number, file) in record.job.files.drain(..).enumerate() {
            batch = batch.put(key::nth(&files, number), &file);
        }
        batch = batch.delete(whole).put(job_key, &record);
    }
    Ok(batch)
}
