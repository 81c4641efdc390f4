//! A pipelined, in-place all-reduce over streams.
//!
//! A member adds its children's parts of each chunk to its own, and sends the result to its parent. The roots
//! run a ring all-reduce (Patarasuk and Yuan, 2009, "Bandwidth optimal all-reduce algorithms for clusters of
//! workstations"): chunk k starts at rank k mod n and goes around once, collecting each root's part. The root
//! that adds the last part has the result, which goes around again and down every tree unchanged, so every
//! member ends with the same bytes. All chunks are in flight at once.

use std::io;

use futures::future::try_join_all;
use prost::bytes::Buf;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{RwLock, watch};

use crate::{CollectiveError, Stream, codec};

/// 256 KiB: small enough to stay in cache from decryption through addition to encryption.
pub(crate) const CHUNK_VALUES: usize = 1 << 16;
/// A small buffer gets smaller chunks, or its links would take turns instead of working in parallel.
const MIN_CHUNKS: usize = 32;
const _: () = assert!(cfg!(target_endian = "little"), "values go on the wire as they lie in memory");

type Outcome = Result<(), CollectiveError>;

/// A member's streams to its neighbours. They are unusable after an error, or after an all-reduce is dropped
/// half-way.
pub(crate) struct Links {
    pub children: Vec<Stream>,
    pub upstream: Upstream,
    pub chunk_values: usize,
    /// Under compression, this member's rounding errors, which are added to its next parts.
    pub residual: Option<Vec<f32>>,
    /// This member's loss before an all-reduce, and the sum of all members' after it. It travels with the first chunk.
    pub loss: f64,
}

pub(crate) enum Upstream {
    None,
    Parent(Stream),
    Ring { position: RingPosition, to_next: Stream, from_previous: Stream },
}

#[derive(Clone, Copy)]
pub(crate) struct RingPosition {
    pub rank: usize,
    pub size: usize,
}

impl RingPosition {
    fn hops(self) -> usize {
        2 * (self.size - 1)
    }

    /// The hop, counted from 0, on which a chunk first arrives at this rank.
    fn first_arrival(self, chunk: usize) -> usize {
        (self.rank + 2 * self.size - 1 - chunk % self.size) % self.size
    }
}

struct Chunk<'a> {
    values: &'a mut [f32],
    residual: Option<&'a mut [f32]>,
    /// Under compression, the encoded values.
    packed: Vec<u8>,
    loss: f64,
}

impl Chunk<'_> {
    fn wire(&self) -> &[u8] {
        if self.residual.is_some() { &self.packed } else { bytemuck::cast_slice(self.values) }
    }

    /// Under compression, encodes the chunk once this member has added all its parts. Each member does so
    /// once for each chunk, so one residual is enough.
    fn compress(&mut self) {
        if let Some(residual) = &mut self.residual {
            codec::encode(self.values, residual, &mut self.packed);
            codec::decode(&self.packed, self.values, |value, sent| *value = sent);
        }
    }

    async fn overwrite_from(&mut self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        self.loss = from.read_f64_le().await?;
        if self.residual.is_none() {
            return from.read_exact(bytemuck::cast_slice_mut(self.values)).await.map(drop);
        }
        self.packed.resize(codec::encoded_len(self.values.len()), 0);
        from.read_exact(&mut self.packed).await?;
        codec::decode(&self.packed, self.values, |value, sent| *value = sent);
        Ok(())
    }
}

/// The state of one all-reduce, shared by the futures that serve its streams.
struct Reduction<'a> {
    /// The round, buffer length, chunk length and compression, on which both ends of a stream must agree.
    header: Vec<u8>,
    chunks: Vec<RwLock<Chunk<'a>>>,
    lengths: Vec<usize>,
    is_compressed: bool,
    /// How many chunks each child has delivered.
    delivered: watch::Sender<Vec<usize>>,
    /// The finished chunks to send to each child. These queues and the ring's are unbounded so that receiving
    /// never waits for sending, which could deadlock.
    child_queues: Vec<UnboundedSender<usize>>,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.children.is_empty() && matches!(self.upstream, Upstream::None)
    }

    /// Replaces `values` with their sum over all members, who must all give the same `round` and length.
    pub async fn all_reduce(&mut self, round: u64, values: &mut [f32]) -> Outcome {
        if self.is_empty() {
            return Ok(());
        }
        let Self { children, upstream, chunk_values, residual, loss } = self;
        let is_compressed = residual.is_some();
        let chunk_values = &(*chunk_values).min((values.len() / MIN_CHUNKS).next_multiple_of(1024).max(1024));
        let header = [round, values.len() as u64, *chunk_values as u64, is_compressed.into()]
            .map(u64::to_le_bytes)
            .concat();
        residual.iter_mut().for_each(|residual| residual.resize(values.len(), 0.0));
        let mut residuals = residual.iter_mut().flat_map(|residual| residual.chunks_mut(*chunk_values));
        let lengths = values.chunks(*chunk_values).map(<[f32]>::len).collect();
        let chunks = values.chunks_mut(*chunk_values).map(|values| {
            RwLock::new(Chunk {
                values,
                residual: residuals.next(),
                packed: Vec::new(),
                loss: std::mem::take(loss),
            })
        });
        let (child_queues, queues): (Vec<_>, Vec<_>) = children.iter().map(|_| unbounded_channel()).unzip();
        let delivered = watch::Sender::new(vec![0; children.len()]);
        let reduction =
            &Reduction { header, chunks: chunks.collect(), lengths, is_compressed, delivered, child_queues };

        let below = children
            .iter_mut()
            .zip(queues)
            .enumerate()
            .map(|(child, (stream, finished))| reduction.serve_child(child, stream, finished));
        let above = async {
            match upstream {
                Upstream::None => reduction.finish_as_root().await,
                Upstream::Parent(stream) => reduction.serve_parent(stream).await,
                Upstream::Ring { position, to_next, from_previous } => {
                    let (onward, queue) = unbounded_channel();
                    tokio::try_join!(
                        reduction.send_ring(to_next, *position, queue),
                        reduction.receive_ring(from_previous, *position, onward)
                    )
                    .map(drop)
                }
            }
        };
        tokio::try_join!(try_join_all(below), above)?;
        if let Some(first) = reduction.chunks.first() {
            *loss = first.read().await.loss;
        }
        Ok(())
    }
}

impl Reduction<'_> {
    /// Tells the sender that this end is reading. No chunk is sent before that, so a stream that stalls later
    /// is dead, not waiting for a slower device.
    async fn send_ready(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(&self.header).await?;
        stream.flush().await
    }

    async fn wait_until_ready(&self, stream: &mut (impl AsyncRead + Unpin)) -> Outcome {
        let mut theirs = vec![0; self.header.len()];
        stream.read_exact(&mut theirs).await?;
        (theirs == self.header)
            .then_some(())
            .ok_or(CollectiveError::Protocol("a peer has another step or buffer size"))
    }

    /// Waits until every child's part of a chunk has been added.
    async fn wait_for_children(&self, chunk: usize) {
        let _ = self.delivered.subscribe().wait_for(|counts| counts.iter().all(|&count| count > chunk)).await;
    }

    fn queue_for_children(&self, chunk: usize) {
        for child in &self.child_queues {
            let _ = child.send(chunk);
        }
    }

    async fn send(&self, stream: &mut (impl AsyncWrite + Unpin), chunk: usize) -> io::Result<()> {
        // The lock delays nobody, since the chunk changes only after its receiver has read it.
        let (number, chunk) = ((chunk as u32).to_le_bytes(), self.chunks[chunk].read().await);
        let head = [&number[..], &chunk.loss.to_le_bytes()].concat();
        stream.write_all_buf(&mut Buf::chain(&head[..], chunk.wire())).await?;
        stream.flush().await
    }

    async fn send_part(&self, stream: &mut (impl AsyncWrite + Unpin), chunk: usize) -> io::Result<()> {
        self.wait_for_children(chunk).await;
        self.chunks[chunk].write().await.compress();
        self.send(stream, chunk).await
    }

    async fn receive_and_add(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        chunk: usize,
        scratch: &mut Vec<f32>,
    ) -> io::Result<()> {
        let (count, sent_loss) = (self.lengths[chunk], stream.read_f64_le().await?);
        let bytes = if self.is_compressed { codec::encoded_len(count) } else { 4 * count };
        scratch.resize(bytes.div_ceil(4), 0.0);
        stream.read_exact(&mut bytemuck::cast_slice_mut(scratch)[..bytes]).await?;
        let Chunk { values, loss, .. } = &mut *self.chunks[chunk].write().await;
        *loss += sent_loss;
        if self.is_compressed {
            codec::decode(&bytemuck::cast_slice(scratch)[..bytes], values, |value, sent| *value += sent);
        } else {
            values.iter_mut().zip(&*scratch).for_each(|(value, sent)| *value += sent);
        }
        Ok(())
    }

    async fn serve_child(
        &self,
        child: usize,
        stream: &mut Stream,
        mut finished: UnboundedReceiver<usize>,
    ) -> Outcome {
        self.send_ready(stream).await?;
        let (mut reader, mut writer) = split(stream);
        let reduce = async {
            let mut scratch = Vec::new();
            for chunk in 0..self.chunks.len() {
                if reader.read_u32_le().await? as usize != chunk {
                    return Err(UNEXPECTED_CHUNK);
                }
                self.receive_and_add(&mut reader, chunk, &mut scratch).await?;
                self.delivered.send_modify(|counts| counts[child] += 1);
            }
            Ok(())
        };
        let broadcast = async {
            for _ in 0..self.chunks.len() {
                self.send(&mut writer, finished.recv().await.ok_or(UNEXPECTED_CHUNK)?).await?;
            }
            Ok(())
        };
        tokio::try_join!(reduce, broadcast).map(drop)
    }

    async fn finish_as_root(&self) -> Outcome {
        for (number, chunk) in self.chunks.iter().enumerate() {
            self.wait_for_children(number).await;
            chunk.write().await.compress();
            self.queue_for_children(number);
        }
        Ok(())
    }

    async fn serve_parent(&self, stream: &mut Stream) -> Outcome {
        self.wait_until_ready(stream).await?;
        let (mut reader, mut writer) = split(stream);
        let send = async {
            for chunk in 0..self.chunks.len() {
                self.send_part(&mut writer, chunk).await?;
            }
            Ok(())
        };
        let receive = async {
            let mut is_due = vec![true; self.chunks.len()];
            for _ in 0..self.chunks.len() {
                let chunk = reader.read_u32_le().await? as usize;
                is_due
                    .get_mut(chunk)
                    .map(std::mem::take)
                    .filter(|&was_due| was_due)
                    .ok_or(UNEXPECTED_CHUNK)?;
                self.chunks[chunk].write().await.overwrite_from(&mut reader).await?;
                self.queue_for_children(chunk);
            }
            Ok(())
        };
        tokio::try_join!(send, receive).map(drop)
    }

    async fn send_ring(
        &self,
        stream: &mut Stream,
        position: RingPosition,
        mut onward: UnboundedReceiver<usize>,
    ) -> Outcome {
        self.wait_until_ready(stream).await?;
        let mut starting_here = (position.rank..self.chunks.len()).step_by(position.size);
        loop {
            // Chunks in flight go first, so that the next ranks do not wait for them.
            if let Ok(chunk) = onward.try_recv() {
                self.send(stream, chunk).await?;
            } else if let Some(chunk) = starting_here.next() {
                self.send_part(stream, chunk).await?;
            } else if let Some(chunk) = onward.recv().await {
                self.send(stream, chunk).await?;
            } else {
                return Ok(());
            }
        }
    }

    async fn receive_ring(
        &self,
        stream: &mut Stream,
        position: RingPosition,
        onward: UnboundedSender<usize>,
    ) -> Outcome {
        if !self.chunks.is_empty() {
            self.wait_for_children(0).await;
        }
        self.send_ready(stream).await?;
        let (mut due, mut scratch) =
            (Vec::from_iter((0..self.chunks.len()).map(|chunk| position.first_arrival(chunk))), Vec::new());
        let arrivals: usize =
            due.iter().map(|&hop| 1 + usize::from(hop + position.size < position.hops())).sum();
        for _ in 0..arrivals {
            let chunk = stream.read_u32_le().await? as usize;
            let hop = due.get(chunk).copied().filter(|&hop| hop < position.hops()).ok_or(UNEXPECTED_CHUNK)?;
            due[chunk] += position.size;
            if hop < position.size - 1 {
                self.wait_for_children(chunk).await;
                self.receive_and_add(stream, chunk, &mut scratch).await?;
                self.chunks[chunk].write().await.compress();
            } else {
                self.chunks[chunk].write().await.overwrite_from(stream).await?;
            }
            if hop + 2 >= position.size {
                self.queue_for_children(chunk);
            }
            if hop + 1 < position.hops() {
                onward.send(chunk).map_err(|_| CollectiveError::Protocol("the ring's sender has stopped"))?;
            }
        }
        Ok(())
    }
}

const UNEXPECTED_CHUNK: CollectiveError = CollectiveError::Protocol("a peer sent an unexpected chunk");
