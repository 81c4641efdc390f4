//! Has an agent get a job's files from those on its site that have them already.

use coord_blobs::Blob;
use coord_proto::worker::{Lender, Loan, to_agent};

use super::Fleet;
use crate::access::new_secret;
use crate::lock;

const LENDERS: usize = 2;

impl Fleet {
    /// Each is told to let one new secret read `blobs`, and nothing else.
    pub fn lenders(&self, borrower: &str, model: &[Blob], blobs: &[Blob]) -> Vec<Lender> {
        let state = lock(&self.state);
        let Some(own) = state.sessions.get(borrower).filter(|own| !own.hello.site.is_empty()) else {
            return Vec::new();
        };
        let neighbours =
            state.sessions.values().filter(|other| other.id != own.id && other.hello.site == own.hello.site);
        let mut holders: Vec<_> =
            neighbours.filter(|other| model.iter().any(|blob| other.cached.contains(&blob.sha256))).collect();
        holders.sort_by_key(|other| (other.endpoints.host != own.endpoints.host, other.workers.len()));
        let lend = |holder: &super::Session| {
            let (shelf, secret) = (holder.hello.shelf.as_ref()?, new_secret());
            holder.send(to_agent::Body::Loan(Loan {
                secret: secret.clone(),
                blobs: blobs.iter().copied().map(Into::into).collect(),
            }));
            let addresses = holder.endpoints.addresses_from(&own.endpoints, shelf.port as u16);
            Some(Lender {
                name: holder.hello.name.clone(),
                addresses,
                authority: shelf.authority.clone(),
                secret,
            })
        };
        holders.into_iter().filter_map(lend).take(LENDERS).collect()
    }
}
