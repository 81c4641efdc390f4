//! Accepts connections from peers, and keeps each stream until this member claims it.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use coord_step::MemberId;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::Stream;
use crate::handshake::{LinkId, LocalPorts, accept_link};
use crate::ticket::Tls;

pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const DEAD_LINK_TIMEOUT: Duration = Duration::from_secs(9);
/// Both ends dial, so some streams are never claimed. Beyond this number from one peer, those of the oldest
/// epochs are closed.
const MAX_UNCLAIMED_STREAMS: usize = 16;

type AcceptedStreams = watch::Sender<std::sync::Mutex<BTreeMap<LinkId, Stream>>>;

pub(crate) struct PeerListener {
    pub port: u16,
    accepted: Arc<AcceptedStreams>,
    _accept_task: AbortOnDropHandle<()>,
}

impl PeerListener {
    pub async fn open(me: MemberId, tls: Tls, loopback_only: bool) -> io::Result<Self> {
        let listener = if loopback_only {
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?
        } else {
            match TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).await {
                Ok(both_families) => both_families,
                Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
            }
        };
        let (port, accepted) = (listener.local_addr()?.port(), Arc::<AcceptedStreams>::default());
        Ok(Self {
            port,
            _accept_task: AbortOnDropHandle::new(tokio::spawn(accept_loop(
                listener,
                me,
                tls,
                accepted.clone(),
            ))),
            accepted,
        })
    }

    pub async fn take_stream(&self, link: LinkId) -> Stream {
        let mut changes = self.accepted.subscribe();
        loop {
            let found = changes.borrow_and_update().lock().ok().and_then(|mut streams| streams.remove(&link));
            if let Some(stream) = found {
                return stream;
            }
            let _ = changes.changed().await;
        }
    }
}

async fn accept_loop(listener: TcpListener, me: MemberId, tls: Tls, accepted: Arc<AcceptedStreams>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // The process is probably out of file descriptors, which are freed as other handshakes time out.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, accepted) = (tls.clone(), accepted.clone());
        tokio::spawn(async move {
            let handshake = async {
                let ports = LocalPorts::of_accepted(&socket)?;
                accept_link(me, &tls, configure_socket(socket)?, ports).await
            };
            let Ok(Ok((link, stream))) = timeout(HANDSHAKE_TIMEOUT, handshake).await else { return };
            accepted.send_modify(|streams| {
                if let Ok(streams) = streams.get_mut() {
                    streams.insert(link, stream);
                    let mut from_peer = streams.keys().filter(|other| other.peer_of(me) == link.peer_of(me));
                    if let Some(&oldest) = from_peer.nth_back(MAX_UNCLAIMED_STREAMS) {
                        streams.remove(&oldest);
                    }
                }
            });
        });
    }
}

pub(crate) fn configure_socket(socket: TcpStream) -> io::Result<Stream> {
    socket.set_nodelay(true)?;
    let options = SockRef::from(&socket);
    options.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(DEAD_LINK_TIMEOUT / 3).with_interval(DEAD_LINK_TIMEOUT / 6),
    )?;
    coord_platform::limit_unanswered(&socket, DEAD_LINK_TIMEOUT)?;
    Ok(Box::new(socket))
}
