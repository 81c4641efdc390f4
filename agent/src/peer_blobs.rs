//! Serves cached blobs to agents at the same site. The coordinator authorises each blob.

use std::collections::{HashSet, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use coord_blobs::{Blob, BlobFolder, Digest, Pieces, read_out};
use coord_collective::Authority;
use coord_proto::v1::blobs_server::{Blobs, BlobsServer};
use coord_proto::v1::{GetRequest, PutRequest, PutResponse, StatRequest, StatResponse};
use coord_proto::worker::{self, BlobGrant};
use coord_proto::{COORDINATOR_NAME, Fingerprint, WINDOW_BYTES};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status, Streaming};

const KEPT_GRANTS: usize = 64;
/// How long a request waits for its grant, since a peer may call before the coordinator's grant has arrived.
const GRANT_TIMEOUT: Duration = Duration::from_secs(2);

/// The hash of each secret, with the blobs that it may read. The newest comes first.
type Grants = VecDeque<(Digest, HashSet<Blob>)>;

pub(crate) struct PeerBlobServer {
    pub description: worker::PeerServer,
    grants: watch::Sender<Grants>,
    _serving: AbortOnDropHandle<Result<(), tonic::transport::Error>>,
}

impl PeerBlobServer {
    pub fn open(folder: BlobFolder) -> Result<Self, Box<dyn std::error::Error>> {
        let authority = Authority::new("coord agent")?;
        let (certificate, key) = authority.certify(COORDINATOR_NAME)?;
        let identity = Identity::from_pem(certificate.pem() + &authority.0.pem(), key.serialize_pem());
        let incoming = TcpIncoming::bind((Ipv4Addr::UNSPECIFIED, 0).into())?.with_nodelay(Some(true));
        let description = worker::PeerServer {
            port: incoming.local_addr()?.port().into(),
            authority: Fingerprint::of(authority.0.der()).0.to_vec().into(),
        };
        let (grants, receiver) = watch::channel(Grants::new());
        let server = Server::builder()
            .tls_config(ServerTlsConfig::new().identity(identity).timeout(Duration::from_secs(20)))?;
        let router = server
            .initial_stream_window_size(WINDOW_BYTES)
            .add_service(BlobsServer::new(PeerBlobService { folder, grants: receiver }));
        Ok(Self {
            description,
            grants,
            _serving: AbortOnDropHandle::new(tokio::spawn(router.serve_with_incoming(incoming))),
        })
    }

    pub fn add_grant(&self, BlobGrant { secret, blobs }: BlobGrant) {
        self.grants.send_modify(|grants| {
            grants.push_front((
                Digest::of(secret),
                blobs.iter().filter_map(|blob| blob.try_into().ok()).collect(),
            ));
            grants.truncate(KEPT_GRANTS);
        });
    }
}

struct PeerBlobService {
    folder: BlobFolder,
    grants: watch::Receiver<Grants>,
}

fn refusal() -> Status {
    Status::permission_denied("this agent serves only the blobs that the coordinator has authorised")
}

#[tonic::async_trait]
impl Blobs for PeerBlobService {
    type GetStream = Pieces;

    async fn get(&self, request: Request<GetRequest>) -> Result<Response<Pieces>, Status> {
        let (secret, blob) = (
            Digest::of(coord_proto::bearer(request.metadata())),
            Blob::from_wire(request.get_ref().blob.as_ref())?,
        );
        let mut grants = self.grants.clone();
        let is_granted = grants.wait_for(|grants| {
            grants.iter().any(|(holder, blobs)| *holder == secret && blobs.contains(&blob))
        });
        tokio::time::timeout(GRANT_TIMEOUT, is_granted)
            .await
            .ok()
            .and_then(|granted| granted.ok().map(drop))
            .ok_or_else(refusal)?;
        Ok(Response::new(read_out(self.folder.clone(), blob, request.get_ref().offset).await?))
    }

    async fn stat(&self, _: Request<StatRequest>) -> Result<Response<StatResponse>, Status> {
        Err(refusal())
    }

    async fn put(&self, _: Request<Streaming<PutRequest>>) -> Result<Response<PutResponse>, Status> {
        Err(refusal())
    }
}

#[cfg(test)]
mod tests {
    use coord_blobs::Remote;
    use coord_proto::{Token, connect};

    use super::*;

    #[tokio::test]
    async fn a_secret_reads_only_the_blobs_granted_to_it() {
        let root = tempfile::tempdir().unwrap();
        let [ours, theirs] = ["ours", "theirs"].map(|name| BlobFolder::open(root.path().join(name)).unwrap());
        let [granted, private] = [&b"granted"[..], b"private"].map(|bytes| ours.put(bytes).unwrap());
        let peer_server = PeerBlobServer::open(ours).unwrap();
        peer_server.add_grant(BlobGrant { secret: "right".into(), blobs: vec![granted.into()] });
        for (secret, expected) in [("wrong", [false; 2]), ("right", [true, false])] {
            let authority = Fingerprint(peer_server.description.authority[..].try_into().unwrap());
            let token = Token {
                addresses: vec![format!("127.0.0.1:{}", peer_server.description.port)],
                authority,
                secret: secret.into(),
            };
            Remote(connect(&token).await.unwrap())
                .try_download(&theirs, &[granted, private], &|_, _| ())
                .await;
            assert_eq!([granted, private].map(|blob| theirs.contains(&blob)), expected);
        }
    }
}
