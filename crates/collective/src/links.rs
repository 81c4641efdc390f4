//! A pipelined all-reduce over streams, in place.
//!
//! A member adds up its children's parts of each chunk, and sends that to its parent. Among the roots,
//! chunk k starts at rank k mod n and goes round once, gathering each one's part. Whoever adds the last
//! part has the result, which goes round again and down every tree unchanged, so that every member ends
//! with the same bytes. All chunks are on their way at once.

use std::io;

use futures::future::try_join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{Mutex, watch};

use crate::{CollectiveError, Stream, codec};

/// 256 KiB: small enough to stay in cache from decryption through addition to encryption.
pub(crate) const CHUNK_VALUES: usize = 1 << 16;
/// A small buffer is cut finer, or its links would take turns and not work at once.
const LEAST_CHUNKS: usize = 32;
const _: () = assert!(cfg!(target_endian = "little"), "values go on the wire as they lie in memory");

type Outcome = Result<(), CollectiveError>;

/// After an error, or if a reduction is dropped half-way, they cannot be used again.
pub(crate) struct Links {
    pub children: Vec<Stream>,
    pub upstream: Upstream,
    pub chunk_values: usize,
    /// Under compression, what rounding has taken from this member's parts and the next will make up for.
    pub residual: Option<Vec<f32>>,
}

pub(crate) enum Upstream {
    None,
    Parent(Stream),
    Ring { place: Place, to_next: Stream, from_previous: Stream },
}

#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub rank: usize,
    pub size: usize,
}

impl Place {
    fn hops(self) -> usize {
        2 * (self.size - 1)
    }

    /// The hop, counted from 0, on which a chunk first arrives here.
    fn first_arrival(self, chunk: usize) -> usize {
        (self.rank + 2 * self.size - 1 - chunk % self.size) % self.size
    }
}

struct Chunk<'a> {
    values: &'a mut [f32],
    residual: Option<&'a mut [f32]>,
    /// Under compression, the form in which it is to be sent.
    packed: Vec<u8>,
}

impl Chunk<'_> {
    fn wire(&self) -> &[u8] {
        if self.residual.is_some() { &self.packed } else { bytemuck::cast_slice(self.values) }
    }

    /// This member has added all that it will. Each does so once for each chunk, so one residual is enough.
    fn seal(&mut self) {
        if let Some(residual) = &mut self.residual {
            codec::encode(self.values, residual, &mut self.packed);
            codec::decode(&self.packed, self.values, |value, sent| *value = sent);
        }
    }

    async fn replace(&mut self, from: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        if self.residual.is_none() {
            return from.read_exact(bytemuck::cast_slice_mut(self.values)).await.map(drop);
        }
        self.packed.resize(codec::length(self.values.len()), 0);
        from.read_exact(&mut self.packed).await?;
        codec::decode(&self.packed, self.values, |value, sent| *value = sent);
        Ok(())
    }
}

/// One reduction, as the tasks on each of its streams share it.
struct Round<'a> {
    /// What both ends of a stream must agree on.
    terms: Vec<u8>,
    chunks: Vec<Mutex<Chunk<'a>>>,
    lengths: Vec<usize>,
    is_compressed: bool,
    /// How many chunks each child has delivered.
    delivered: watch::Sender<Vec<usize>>,
    /// Unbounded, as the ring's is, so that receiving never waits for sending: that could deadlock.
    downward: Vec<UnboundedSender<usize>>,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.children.is_empty() && matches!(self.upstream, Upstream::None)
    }

    /// Replaces `values` with the sum of every member's. All must give the same `round` and length.
    pub async fn all_reduce(&mut self, round: u64, values: &mut [f32]) -> Outcome {
        if self.is_empty() {
            return Ok(());
        }
        let Self { children, upstream, chunk_values, residual } = self;
        let is_compressed = residual.is_some();
        let chunk_values =
            &(*chunk_values).min((values.len() / LEAST_CHUNKS).next_multiple_of(1024).max(1024));
        let terms = [round, values.len() as u64, *chunk_values as u64, is_compressed.into()]
            .map(u64::to_le_bytes)
            .concat();
        residual.iter_mut().for_each(|residual| residual.resize(values.len(), 0.0));
        let mut residuals = residual.iter_mut().flat_map(|residual| residual.chunks_mut(*chunk_values));
        let lengths = values.chunks(*chunk_values).map(<[f32]>::len).collect();
        let chunks = values
            .chunks_mut(*chunk_values)
            .map(|values| Mutex::new(Chunk { values, residual: residuals.next(), packed: Vec::new() }));
        let (downward, queues): (Vec<_>, Vec<_>) = children.iter().map(|_| unbounded_channel()).unzip();
        let delivered = watch::Sender::new(vec![0; children.len()]);
        let round = &Round { terms, chunks: chunks.collect(), lengths, is_compressed, delivered, downward };

        let below = children
            .iter_mut()
            .zip(queues)
            .enumerate()
            .map(|(child, (stream, finished))| round.serve_child(child, stream, finished));
        let above = async {
            match upstream {
                Upstream::None => round.finish_here().await,
                Upstream::Parent(stream) => round.serve_parent(stream).await,
                Upstream::Ring { place, to_next, from_previous } => {
                    let (onward, queue) = unbounded_channel();
                    tokio::try_join!(
                        round.send_round(to_next, *place, queue),
                        round.receive_round(from_previous, *place, onward)
                    )
                    .map(drop)
                }
            }
        };
        tokio::try_join!(try_join_all(below), above).map(drop)
    }
}

impl Round<'_> {
    /// Nothing is sent until its receiver says that it reads. A stream that then stalls is dead, not
    /// waiting for a slower device.
    async fn invite(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(&self.terms).await?;
        stream.flush().await
    }

    async fn await_invitation(&self, stream: &mut (impl AsyncRead + Unpin)) -> Outcome {
        let mut theirs = vec![0; self.terms.len()];
        stream.read_exact(&mut theirs).await?;
        (theirs == self.terms)
            .then_some(())
            .ok_or(CollectiveError::Protocol("it has another step or buffer size"))
    }

    /// Waits until a chunk has the parts of all who are below this member.
    async fn gathered(&self, chunk: usize) {
        let _ = self.delivered.subscribe().wait_for(|counts| counts.iter().all(|&count| count > chunk)).await;
    }

    fn hand_down(&self, chunk: usize) {
        for child in &self.downward {
            let _ = child.send(chunk);
        }
    }

    async fn send(
        &self,
        stream: &mut (impl AsyncWrite + Unpin),
        chunk: usize,
        frame: &mut Vec<u8>,
    ) -> io::Result<()> {
        // Copied, so that a slow stream does not keep the chunk from the others.
        frame.clear();
        frame.extend((chunk as u32).to_le_bytes());
        frame.extend_from_slice(self.chunks[chunk].lock().await.wire());
        stream.write_all(frame).await?;
        stream.flush().await
    }

    async fn send_part(
        &self,
        stream: &mut (impl AsyncWrite + Unpin),
        chunk: usize,
        frame: &mut Vec<u8>,
    ) -> io::Result<()> {
        self.gathered(chunk).await;
        self.chunks[chunk].lock().await.seal();
        self.send(stream, chunk, frame).await
    }

    async fn add(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        chunk: usize,
        scratch: &mut Vec<f32>,
    ) -> io::Result<()> {
        let count = self.lengths[chunk];
        let bytes = if self.is_compressed { codec::length(count) } else { 4 * count };
        scratch.resize(bytes.div_ceil(4), 0.0);
        stream.read_exact(&mut bytemuck::cast_slice_mut(scratch)[..bytes]).await?;
        let values = &mut self.chunks[chunk].lock().await.values;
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
        self.invite(stream).await?;
        let (mut reader, mut writer) = split(stream);
        let gather = async {
            let mut scratch = Vec::new();
            for chunk in 0..self.chunks.len() {
                if reader.read_u32_le().await? as usize != chunk {
                    return Err(UNDUE);
                }
                self.add(&mut reader, chunk, &mut scratch).await?;
                self.delivered.send_modify(|counts| counts[child] += 1);
            }
            Ok(())
        };
        let spread = async {
            let mut frame = Vec::new();
            for _ in 0..self.chunks.len() {
                self.send(&mut writer, finished.recv().await.ok_or(UNDUE)?, &mut frame).await?;
            }
            Ok(())
        };
        tokio::try_join!(gather, spread).map(drop)
    }

    async fn finish_here(&self) -> Outcome {
        for (number, chunk) in self.chunks.iter().enumerate() {
            self.gathered(number).await;
            chunk.lock().await.seal();
            self.hand_down(number);
        }
        Ok(())
    }

    async fn serve_parent(&self, stream: &mut Stream) -> Outcome {
        self.await_invitation(stream).await?;
        let (mut reader, mut writer) = split(stream);
        let give = async {
            let mut frame = Vec::new();
            for chunk in 0..self.chunks.len() {
                self.send_part(&mut writer, chunk, &mut frame).await?;
            }
            Ok(())
        };
        let take = async {
            let mut is_due = vec![true; self.chunks.len()];
            for _ in 0..self.chunks.len() {
                let chunk = reader.read_u32_le().await? as usize;
                is_due.get_mut(chunk).map(std::mem::take).filter(|&was_due| was_due).ok_or(UNDUE)?;
                self.chunks[chunk].lock().await.replace(&mut reader).await?;
                self.hand_down(chunk);
            }
            Ok(())
        };
        tokio::try_join!(give, take).map(drop)
    }

    async fn send_round(
        &self,
        stream: &mut Stream,
        place: Place,
        mut onward: UnboundedReceiver<usize>,
    ) -> Outcome {
        self.await_invitation(stream).await?;
        let (mut starting_here, mut frame) =
            ((place.rank..self.chunks.len()).step_by(place.size), Vec::new());
        loop {
            // Chunks under way go first, so that nobody further round waits for them.
            if let Ok(chunk) = onward.try_recv() {
                self.send(stream, chunk, &mut frame).await?;
            } else if let Some(chunk) = starting_here.next() {
                self.send_part(stream, chunk, &mut frame).await?;
            } else if let Some(chunk) = onward.recv().await {
                self.send(stream, chunk, &mut frame).await?;
            } else {
                return Ok(());
            }
        }
    }

    async fn receive_round(
        &self,
        stream: &mut Stream,
        place: Place,
        onward: UnboundedSender<usize>,
    ) -> Outcome {
        if !self.chunks.is_empty() {
            self.gathered(0).await;
        }
        self.invite(stream).await?;
        let (mut due, mut scratch) =
            (Vec::from_iter((0..self.chunks.len()).map(|chunk| place.first_arrival(chunk))), Vec::new());
        let arrivals: usize = due.iter().map(|&hop| 1 + usize::from(hop + place.size < place.hops())).sum();
        for _ in 0..arrivals {
            let chunk = stream.read_u32_le().await? as usize;
            let hop = due.get(chunk).copied().filter(|&hop| hop < place.hops()).ok_or(UNDUE)?;
            due[chunk] += place.size;
            if hop < place.size - 1 {
                self.gathered(chunk).await;
                self.add(stream, chunk, &mut scratch).await?;
                self.chunks[chunk].lock().await.seal();
            } else {
                self.chunks[chunk].lock().await.replace(stream).await?;
            }
            if hop + 2 >= place.size {
                self.hand_down(chunk);
            }
            if hop + 1 < place.hops() {
                onward.send(chunk).map_err(|_| CollectiveError::Protocol("sending has stopped"))?;
            }
        }
        Ok(())
    }
}

const UNDUE: CollectiveError = CollectiveError::Protocol("it sent a chunk that was not due");
