//! Lets an agent fetch a job's blobs from the agents at its site that have them cached.

use coord_blobs::Blob;
use coord_proto::worker::{BlobGrant, PeerSource, to_agent};

use super::Fleet;
use crate::access::new_secret;
use crate::lock;

const MAX_PEER_SOURCES: usize = 2;

impl Fleet {
    /// Chooses the sources for `agent`. Each is sent a new secret that may read `blobs` and nothing else.
    pub fn peers(&self, agent: &str, model: &[Blob], blobs: &[Blob]) -> Vec<PeerSource> {
        let state = lock(&self.state);
        let Some(own) = state.sessions.get(agent).filter(|own| !own.hello.site.is_empty()) else {
            return Vec::new();
        };
        let neighbours =
            state.sessions.values().filter(|other| other.id != own.id && other.hello.site == own.hello.site);
        let mut sources: Vec<_> =
            neighbours.filter(|other| model.iter().any(|blob| other.cached.contains(&blob.sha256))).collect();
        sources.sort_by_key(|other| (other.endpoints.host != own.endpoints.host, other.workers.len()));
        let grant = |source: &super::Session| {
            let (peer_server, secret) = (source.hello.peer_server.as_ref()?, new_secret());
            source.send(to_agent::Body::BlobGrant(BlobGrant {
                secret: secret.clone(),
                blobs: blobs.iter().copied().map(Into::into).collect(),
            }));
            let addresses = source.endpoints.addresses_from(&own.endpoints, peer_server.port as u16);
            Some(PeerSource {
                name: source.hello.name.clone(),
                addresses,
                authority: peer_server.authority.clone(),
                secret,
            })
        };
        sources.into_iter().filter_map(grant).take(MAX_PEER_SOURCES).collect()
    }
}
