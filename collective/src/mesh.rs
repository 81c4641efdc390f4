//! How the members of an epoch find their neighbours in the ring.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use coord_proto::Token;
use coord_proto::worker::Ticket;
use coord_step::{Feed, MemberId, Stamp};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::ticket::Tls;
use crate::{CollectiveError, FeedReceiver, FeedSender, Ring, Stream, relay};

/// A firewall that drops packets costs this once for each address.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const GREETING_TIMEOUT: Duration = Duration::from_secs(20);
/// A neighbour that dials directly does so at once, so the relay is usually never contacted.
const RELAY_DELAY: Duration = Duration::from_millis(200);
const DEAD_LINK: Duration = Duration::from_secs(9);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Direct(SocketAddr),
    Relay,
}

/// Names the stream from one member to the next in one epoch: term, epoch, sender, receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct LinkId([u64; 4]);

impl LinkId {
    fn new(stamp: Stamp, from: MemberId, to: MemberId) -> Self {
        Self([stamp.term.0, stamp.epoch.0, from.0.into(), to.0.into()])
    }

    fn is_before(self, other: Self) -> bool {
        self.0[..2] < other.0[..2]
    }

    fn name(self) -> String {
        self.0.map(|part| part.to_string()).join("-")
    }
}

/// One member's links to the others. It answers them in the background from the moment it exists.
pub struct Mesh {
    me: MemberId,
    tls: Tls,
    port: u16,
    relay: Option<Token>,
    peers: HashMap<MemberId, Vec<SocketAddr>>,
    door: Door,
    _listening: AbortOnDropHandle<()>,
}

impl Mesh {
    /// `relay` is a token whose secret is the ticket's.
    pub async fn listen(
        me: MemberId,
        ticket: &Ticket,
        loopback_only: bool,
        relay: Option<Token>,
    ) -> Result<Self, CollectiveError> {
        let tls = Tls::new(ticket)?;
        let listener = if loopback_only {
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?
        } else {
            match TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)).await {
                Ok(both_families) => both_families,
                Err(_) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
            }
        };
        let port = listener.local_addr()?.port();
        let (sender, arrivals) = mpsc::unbounded_channel();
        let _listening = AbortOnDropHandle::new(tokio::spawn(answer(listener, tls.clone(), sender)));
        let door = Door { arrivals, early: HashMap::new() };
        Ok(Self { me, tls, port, relay, peers: HashMap::new(), door, _listening })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Where a member may be listening.
    pub fn introduce(&mut self, member: MemberId, addresses: Vec<SocketAddr>) {
        self.peers.insert(member, addresses);
    }

    /// Forms the ring of the stamp's epoch, and says how this member reaches the next. It waits
    /// for its neighbours however long they compute: the leader ends an epoch that lost one.
    pub async fn ring(
        &mut self,
        stamp: Stamp,
        members: &[MemberId],
    ) -> Result<(Ring, Route), CollectiveError> {
        let size = members.len();
        let rank = members.iter().position(|&member| member == self.me).filter(|_| size > 1);
        let rank = rank.ok_or(CollectiveError::Protocol("this member has no place in the ring"))?;
        let (next, previous) = (members[(rank + 1) % size], members[(rank + size - 1) % size]);
        let (outward, inward) = (LinkId::new(stamp, self.me, next), LinkId::new(stamp, previous, self.me));

        let Self { tls, relay, peers, door, .. } = self;
        let dialled = dial(tls, relay.as_ref(), peers.entry(next).or_default(), outward);
        let ((to_next, route), from_previous) =
            tokio::try_join!(dialled, door.accept(tls, relay.as_ref(), inward))?;
        Ok((Ring::new(rank, size, to_next, from_previous), route))
    }

    /// Dials a follower. The future can run in the background while rings are formed.
    pub fn feed_to(&self, feed: Feed) -> impl Future<Output = Result<FeedSender, CollectiveError>> + use<> {
        let (tls, relay, link) =
            (self.tls.clone(), self.relay.clone(), LinkId::new(feed.link, self.me, feed.peer));
        let mut addresses = self.peers.get(&feed.peer).cloned().unwrap_or_default();
        async move { Ok(FeedSender(dial(&tls, relay.as_ref(), &mut addresses, link).await?.0)) }
    }

    pub async fn feed_from(&mut self, feed: Feed) -> Result<FeedReceiver, CollectiveError> {
        let link = LinkId::new(feed.link, feed.peer, self.me);
        self.door.accept(&self.tls, self.relay.as_ref(), link).await.map(FeedReceiver)
    }
}

/// The streams that peers have opened to this member.
struct Door {
    arrivals: mpsc::UnboundedReceiver<(LinkId, Stream)>,
    early: HashMap<LinkId, Stream>,
}

impl Door {
    async fn accept(
        &mut self,
        tls: &Tls,
        relay: Option<&Token>,
        wanted: LinkId,
    ) -> Result<Stream, CollectiveError> {
        self.early.retain(|link, _| !link.is_before(wanted));
        let direct = async {
            loop {
                if let Some(stream) = self.early.remove(&wanted) {
                    return Ok(stream);
                }
                let (link, stream) =
                    self.arrivals.recv().await.ok_or(io::Error::from(io::ErrorKind::BrokenPipe))?;
                self.early.insert(link, stream);
            }
        };
        let relayed = async {
            let Some(token) = relay else { return std::future::pending().await };
            tokio::time::sleep(RELAY_DELAY).await;
            match welcome(tls, relay::pipe(token, wanted.name()).await?).await? {
                (link, stream) if link == wanted => Ok(stream),
                _ => Err(CollectiveError::Protocol("the relay joined the wrong members")),
            }
        };
        tokio::select! { stream = direct => stream, stream = relayed => stream }
    }
}

/// Addresses that fail are forgotten, so later epochs go straight to the relay.
async fn dial(
    tls: &Tls,
    relay: Option<&Token>,
    addresses: &mut Vec<SocketAddr>,
    link: LinkId,
) -> Result<(Stream, Route), CollectiveError> {
    while let Some(&address) = addresses.first() {
        let attempt = async {
            let socket = timeout(DIAL_TIMEOUT, TcpStream::connect(address)).await??;
            timeout(GREETING_TIMEOUT, tls.connect(tuned(socket)?)).await?
        };
        match attempt.await {
            // The peer may take this stream for the link from here on, so a failure must end the epoch.
            Ok(stream) => return Ok((greet(stream, link).await?, Route::Direct(address))),
            Err(_) => addresses.remove(0),
        };
    }
    let token = relay.ok_or_else(|| CollectiveError::Relay("there is none".into()))?;
    let stream = tls.connect(relay::pipe(token, link.name()).await?).await?;
    Ok((greet(stream, link).await?, Route::Relay))
}

async fn answer(listener: TcpListener, tls: Tls, arrivals: mpsc::UnboundedSender<(LinkId, Stream)>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of file descriptors, most likely; that passes as strangers time out.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (tls, arrivals) = (tls.clone(), arrivals.clone());
        tokio::spawn(async move {
            let arrival = timeout(GREETING_TIMEOUT, welcome(&tls, tuned(socket).ok()?)).await.ok()?.ok()?;
            arrivals.send(arrival).ok()
        });
    }
}

async fn greet(mut stream: Stream, link: LinkId) -> io::Result<Stream> {
    stream.write_all(&link.0.map(u64::to_le_bytes).concat()).await?;
    stream.flush().await?;
    // In TLS 1.3 a client learns that it was refused only when it reads.
    stream.read_u8().await?;
    Ok(stream)
}

async fn welcome(tls: &Tls, stream: Stream) -> io::Result<(LinkId, Stream)> {
    let mut stream = tls.accept(stream).await?;
    let mut link = LinkId([0; 4]);
    for part in &mut link.0 {
        *part = stream.read_u64_le().await?;
    }
    stream.write_u8(0).await?;
    stream.flush().await?;
    Ok((link, stream))
}

fn tuned(socket: TcpStream) -> io::Result<Stream> {
    socket.set_nodelay(true)?;
    let options = SockRef::from(&socket);
    options.set_tcp_keepalive(&TcpKeepalive::new().with_time(DEAD_LINK / 3).with_interval(DEAD_LINK / 6))?;
    #[cfg(target_os = "linux")]
    options.set_tcp_user_timeout(Some(DEAD_LINK))?;
    Ok(Box::new(socket))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::issue_ticket;

    const MEMBERS: [MemberId; 3] = [MemberId(0), MemberId(1), MemberId(2)];

    async fn mesh(me: MemberId, ticket: &Ticket) -> Mesh {
        Mesh::listen(me, ticket, true, None).await.unwrap()
    }

    fn address(mesh: &Mesh) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, mesh.port()).into()
    }

    async fn total(mesh: &mut Mesh, epoch: u64, members: &[MemberId]) -> f32 {
        let stamp = Stamp { epoch: coord_step::Epoch(epoch), ..Default::default() };
        let (mut ring, _) = mesh.ring(stamp, members).await.unwrap();
        let mut total = [0.0];
        ring.all_reduce(1, &[10f32.powi(mesh.me.0 as i32)], &mut total).await.unwrap();
        total[0]
    }

    #[tokio::test]
    async fn a_ring_forms_again_without_a_lost_member() {
        let ticket = issue_ticket(String::new()).unwrap();
        let mut meshes = futures::future::join_all(MEMBERS.map(|me| mesh(me, &ticket))).await;
        let addresses: Vec<_> = meshes.iter().map(address).collect();
        for mesh in &mut meshes {
            MEMBERS
                .iter()
                .zip(&addresses)
                .for_each(|(&member, &address)| mesh.introduce(member, vec![address]));
        }
        let totals = futures::future::join_all(meshes.iter_mut().map(|mesh| total(mesh, 1, &MEMBERS))).await;
        assert_eq!(totals, [111.0; 3]);

        meshes.remove(1);
        let survivors = [MEMBERS[0], MEMBERS[2]];
        let totals =
            futures::future::join_all(meshes.iter_mut().map(|mesh| total(mesh, 2, &survivors))).await;
        assert_eq!(totals, [101.0; 2]);
    }

    #[tokio::test]
    async fn only_the_same_ticket_is_let_in() {
        let (ours, theirs) = (issue_ticket(String::new()).unwrap(), issue_ticket(String::new()).unwrap());
        let member = mesh(MEMBERS[0], &ours).await;
        let is_admitted = async |ticket: &Ticket| {
            let tls = Tls::new(ticket).unwrap();
            dial(&tls, None, &mut vec![address(&member)], LinkId([0; 4])).await.is_ok()
        };
        // This one trusts the member, so only the member's own check can refuse it.
        let intruder = Ticket { authority: ours.authority.clone(), ..theirs.clone() };
        assert!(is_admitted(&ours).await);
        assert!(!is_admitted(&theirs).await);
        assert!(!is_admitted(&intruder).await);
    }
}
