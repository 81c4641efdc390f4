//! Turns a connection between two members into the stream of one link.
//!
//! Both ends prove their tickets with TLS. If they then find that the connection never leaves their host, they go on
//! without encryption, which would double the time of an all-reduce there.

use std::io;
use std::net::SocketAddr;

use coord_step::{MemberId, Stamp};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;

use crate::Stream;
use crate::ticket::Tls;

/// Identifies a stream: its term, its epoch, the member that controls it, and the other member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkId(pub [u64; 4]);

impl LinkId {
    pub fn new(stamp: Stamp, from: MemberId, to: MemberId) -> Self {
        Self([stamp.term.0, stamp.epoch.0, from.0.into(), to.0.into()])
    }

    /// The member at the other end, if `me` is at one of them.
    pub fn peer_of(self, me: MemberId) -> Option<MemberId> {
        let [from, to] = [self.0[2], self.0[3]].map(|member| member.try_into().ok().map(MemberId));
        if from? == me { to } else { from.filter(|_| to == Some(me)) }
    }

    pub fn name(self) -> String {
        self.0.map(|part| part.to_string()).join("-")
    }
}

/// The dialling and the accepting port of a connection whose ends have the same address. Each end sees the same two ports
/// only if no proxy or tunnel lies between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LocalPorts([u16; 2]);

impl LocalPorts {
    pub const NONE: Self = Self([0; 2]);

    fn between(dialling: SocketAddr, accepting: SocketAddr) -> Self {
        if dialling.ip() == accepting.ip() { Self([dialling.port(), accepting.port()]) } else { Self::NONE }
    }

    pub fn of_dialled(socket: &TcpStream) -> io::Result<Self> {
        Ok(Self::between(socket.local_addr()?, socket.peer_addr()?))
    }

    pub fn of_accepted(socket: &TcpStream) -> io::Result<Self> {
        Ok(Self::between(socket.peer_addr()?, socket.local_addr()?))
    }
}

pub(crate) async fn open_link(
    mut stream: TlsStream<Stream>,
    link: LinkId,
    ports: LocalPorts,
) -> io::Result<Stream> {
    stream
        .write_all(&[link.0.map(u64::to_le_bytes).concat(), ports.0.map(u16::to_le_bytes).concat()].concat())
        .await?;
    stream.flush().await?;
    // In TLS 1.3 a client learns that it was refused only when it reads.
    if stream.read_u8().await? == 0 || ports == LocalPorts::NONE {
        return Ok(Box::new(stream));
    }
    // The other end waits for this byte, so that TLS has not read ahead into what follows.
    let (mut plain, _) = stream.into_inner();
    plain.write_u8(0).await?;
    Ok(plain)
}

pub(crate) async fn accept_link(
    me: MemberId,
    tls: &Tls,
    stream: Stream,
    ports: LocalPorts,
) -> io::Result<(LinkId, Stream)> {
    let (mut stream, certificate) = tls.accept(stream).await?;
    let mut link = LinkId([0; 4]);
    for part in &mut link.0 {
        *part = stream.read_u64_le().await?;
    }
    let theirs = LocalPorts([stream.read_u16_le().await?, stream.read_u16_le().await?]);
    certificate.check(link.peer_of(me).ok_or(io::ErrorKind::PermissionDenied)?)?;
    let is_local = ports != LocalPorts::NONE && ports == theirs;
    stream.write_u8(is_local.into()).await?;
    stream.flush().await?;
    if !is_local {
        return Ok((link, Box::new(stream)));
    }
    let (mut plain, _) = stream.into_inner();
    plain.read_u8().await?;
    Ok((link, plain))
}

#[cfg(test)]
mod tests {
    use tokio::io::duplex;

    use super::*;
    use crate::TicketIssuer;

    const TEXT: &[u8] = b"a gradient";

    /// Opens a link through a tap, sends a text over it, and returns whether the tap could read that.
    async fn is_readable(dialling: LocalPorts, accepting: LocalPorts) -> bool {
        let (issuer, members) = (TicketIssuer::new().unwrap(), [MemberId(0), MemberId(1)]);
        let [ours, theirs] = members.map(|member| Tls::new(&issuer.issue(member).unwrap()).unwrap());
        let ((near, near_tap), (far, far_tap)) = (duplex(1 << 16), duplex(1 << 16));
        let ((from_near, mut to_near), (mut from_far, mut to_far)) =
            (tokio::io::split(near_tap), tokio::io::split(far_tap));
        let mut seen = Vec::new();
        let mut tapped = tokio_util::io::InspectReader::new(from_near, |bytes| seen.extend_from_slice(bytes));
        let send = async {
            let stream = ours.connect(Box::new(near), members[1]).await?;
            let mut stream =
                open_link(stream, LinkId::new(Stamp::default(), members[0], members[1]), dialling).await?;
            stream.write_all(TEXT).await?;
            stream.flush().await.map(|()| stream)
        };
        let receive = async {
            let ((_, mut stream), mut text) =
                (accept_link(members[1], &theirs, Box::new(far), accepting).await?, [0; TEXT.len()]);
            stream.read_exact(&mut text).await.map(|_| assert_eq!(text, TEXT))
        };
        tokio::select! {
            ended = async { tokio::try_join!(send, receive) } => drop(ended.unwrap()),
            _ = async { tokio::join!(tokio::io::copy(&mut tapped, &mut to_far), tokio::io::copy(&mut from_far, &mut to_near)) } => {
                panic!("the link was closed")
            }
        }
        seen.windows(TEXT.len()).any(|bytes| bytes == TEXT)
    }

    #[tokio::test]
    async fn only_a_connection_that_both_ends_see_as_local_is_not_encrypted() {
        let ports = |ends: [&str; 2]| LocalPorts::between(ends[0].parse().unwrap(), ends[1].parse().unwrap());
        let (direct, remote) =
            (ports(["127.0.0.1:5000", "127.0.0.1:80"]), ports(["10.0.0.1:5000", "10.0.0.2:80"]));
        assert!(is_readable(direct, direct).await);
        assert!(!is_readable(remote, remote).await);
        assert!(!is_readable(direct, remote).await);
        assert!(
            !is_readable(direct, ports(["127.0.0.1:6000", "127.0.0.1:80"])).await,
            "a tunnel has its own port"
        );
    }
}
