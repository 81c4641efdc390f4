//! Opens a stream between two members. Both dial, and they use the relay only if neither gets through.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use coord_proto::Token;
use coord_proto::worker::Ticket;
use coord_step::{MemberId, Stamp, Transfer};
use futures::future::select_ok;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::handshake::{LinkId, LocalPorts, accept_link, open_link};
use crate::listener::{HANDSHAKE_TIMEOUT, PeerListener, configure_socket};
use crate::ticket::Tls;
use crate::{CollectiveError, Stream, TransferReceiver, TransferSender, relay};

/// The delay before falling back to the relay when firewalls at both ends drop packets.
const DIAL_TIMEOUT: Duration = Duration::from_secs(3);

/// Opens one member's streams to the others, and accepts theirs in the background for as long as it exists.
#[derive(Clone)]
pub struct Mesh {
    pub(crate) me: MemberId,
    tls: Tls,
    relay: Option<Token>,
    peers: HashMap<MemberId, Vec<SocketAddr>>,
    listener: Arc<PeerListener>,
}

pub(crate) struct Link {
    pub stream: Stream,
    pub is_relayed: bool,
}

impl Mesh {
    /// `relay` is a token for the coordinator, with the ticket's `relay_secret` as its secret.
    pub async fn listen(
        me: MemberId,
        ticket: &Ticket,
        loopback_only: bool,
        relay: Option<Token>,
    ) -> Result<Self, CollectiveError> {
        let tls = Tls::new(ticket)?;
        Ok(Self {
            me,
            listener: PeerListener::open(me, tls.clone(), loopback_only).await?.into(),
            tls,
            relay,
            peers: HashMap::new(),
        })
    }

    pub fn port(&self) -> u16 {
        self.listener.port
    }

    /// Records the addresses at which a member may be listening.
    pub fn introduce(&mut self, member: MemberId, addresses: Vec<SocketAddr>) {
        self.peers.insert(member, addresses);
    }

    /// Opens the donor's end of a transfer. The future owns its data, so it can run while steps continue.
    pub fn feed_to(
        &self,
        transfer: Transfer,
    ) -> impl Future<Output = Result<TransferSender, CollectiveError>> + use<> {
        let mesh = self.clone();
        async move { Ok(TransferSender(mesh.link(transfer.link, mesh.me, transfer.peer).await?.stream)) }
    }

    pub async fn feed_from(&self, transfer: Transfer) -> Result<TransferReceiver, CollectiveError> {
        Ok(TransferReceiver(self.link(transfer.link, transfer.peer, self.me).await?.stream))
    }

    /// Opens the stream between `from` and `to`, one of which is this member. There is no timeout, since the
    /// peer may still be computing; the leader ends the epoch if the peer is lost.
    pub(crate) async fn link(
        &self,
        stamp: Stamp,
        from: MemberId,
        to: MemberId,
    ) -> Result<Link, CollectiveError> {
        let (id, is_controlling) = (LinkId::new(stamp, from, to), from == self.me);
        let peer = if is_controlling { to } else { from };
        let dialled = async {
            match self.dial(peer, id).await {
                Some(stream) => Ok(Link { stream, is_relayed: false }),
                None => self.connect_via_relay(peer, id, is_controlling).await,
            }
        };
        let accepted = async { Link { stream: self.listener.take_stream(id).await, is_relayed: false } };
        if is_controlling {
            let mut link = tokio::select! { link = dialled => link?, link = accepted => link };
            link.stream.write_u8(0).await?;
            link.stream.flush().await?;
            return Ok(link);
        }
        // Both dials may succeed. The controlling end sends one byte on the stream that it chose, and closes
        // the other or leaves it idle.
        let chosen = async |mut link: Link| match link.stream.read_u8().await {
            Ok(_) => link,
            Err(_) => std::future::pending().await,
        };
        let dialled = async { Ok(chosen(dialled.await?).await) };
        tokio::select! { link = dialled => link, link = async { chosen(accepted.await).await } => Ok(link) }
    }

    async fn dial(&self, peer: MemberId, id: LinkId) -> Option<Stream> {
        let addresses = self.peers.get(&peer).filter(|addresses| !addresses.is_empty())?;
        let attempt = |&address| {
            Box::pin(async move {
                let socket = timeout(DIAL_TIMEOUT, TcpStream::connect::<SocketAddr>(address)).await??;
                let ports = LocalPorts::of_dialled(&socket)?;
                timeout(HANDSHAKE_TIMEOUT, self.tls.connect(configure_socket(socket)?, peer))
                    .await?
                    .map(|stream| (stream, ports))
            })
        };
        // Only the first stream to finish its handshake gets the id, since a peer keeps one stream for each
        // link.
        let ((stream, ports), _) = select_ok(addresses.iter().map(attempt)).await.ok()?;
        timeout(HANDSHAKE_TIMEOUT, open_link(stream, id, ports)).await.ok()?.ok()
    }

    async fn connect_via_relay(
        &self,
        peer: MemberId,
        id: LinkId,
        is_controlling: bool,
    ) -> Result<Link, CollectiveError> {
        let Some(token) = &self.relay else { return std::future::pending().await };
        let pipe = relay::pipe(token, id.name()).await?;
        let (received_id, stream) = if is_controlling {
            (id, open_link(self.tls.connect(pipe, peer).await?, id, LocalPorts::NONE).await?)
        } else {
            accept_link(self.me, &self.tls, pipe, LocalPorts::NONE).await?
        };
        (received_id == id)
            .then_some(Link { stream, is_relayed: true })
            .ok_or(CollectiveError::Protocol("the relay joined the wrong members"))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::TicketIssuer;

    fn tickets() -> [Ticket; 3] {
        let issuer = TicketIssuer::new().unwrap();
        [0, 1, 2].map(|member| issuer.issue(MemberId(member)).unwrap())
    }

    async fn pair(tickets: [&Ticket; 2]) -> [Mesh; 2] {
        let mesh =
            async |me: u32| Mesh::listen(MemberId(me), tickets[me as usize], true, None).await.unwrap();
        [mesh(0).await, mesh(1).await]
    }

    fn introduce(to: &mut Mesh, other: &Mesh) {
        to.introduce(
            other.me,
            vec![(Ipv4Addr::LOCALHOST, 0).into(), (Ipv4Addr::LOCALHOST, other.port()).into()],
        );
    }

    #[tokio::test]
    async fn two_members_get_one_stream_whichever_of_them_can_be_reached() {
        let tickets = tickets();
        for (forth, back) in [(true, false), (false, true), (true, true)] {
            let [mut a, mut b] = pair([&tickets[0], &tickets[1]]).await;
            forth.then(|| introduce(&mut a, &b));
            back.then(|| introduce(&mut b, &a));
            let [ours, theirs] = [&a, &b].map(|mesh| mesh.link(Stamp::default(), a.me, b.me));
            let (mut ours, mut theirs) = tokio::try_join!(ours, theirs).unwrap();
            theirs.stream.write_u8(7).await.unwrap();
            theirs.stream.flush().await.unwrap();
            assert_eq!(ours.stream.read_u8().await.unwrap(), 7);
        }
    }

    #[tokio::test]
    async fn only_a_members_own_ticket_opens_its_links() {
        let ([listener, caller, former], [_, stranger, _]) = (tickets(), tickets());
        let connects = async |tickets: [&Ticket; 2]| {
            let [listener, mut caller] = pair(tickets).await;
            introduce(&mut caller, &listener);
            caller.dial(listener.me, LinkId::new(Stamp::default(), listener.me, caller.me)).await.is_some()
        };
        // The intruder trusts the listener, so only the listener's own check can refuse it.
        let intruder = Ticket { authority: listener.authority.clone(), ..stranger.clone() };
        assert!(connects([&listener, &caller]).await);
        for wrong in [&stranger, &intruder, &former] {
            assert!(!connects([&listener, wrong]).await);
            assert!(!connects([wrong, &caller]).await);
        }
    }
}
