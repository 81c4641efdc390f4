//! A pipelined ring all-reduce.
//!
//! Chunk k starts at rank k mod n and goes round once, gathering each member's part. The member
//! that adds the last part sends the result round again, so every member ends with the same bytes.
//! All chunks are on their way at once, and each member sends 2(n-1)/n of the buffer.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Mutex, mpsc};

use crate::{CollectiveError, Stream};

/// 256 KiB: small enough to stay in cache from decryption through addition to encryption.
const CHUNK_VALUES: usize = 1 << 16;

pub struct Ring {
    place: Place,
    to_next: Stream,
    from_previous: Stream,
    chunk_values: usize,
}

#[derive(Clone, Copy)]
struct Place {
    rank: usize,
    size: usize,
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

impl Ring {
    pub(crate) fn new(rank: usize, size: usize, to_next: Stream, from_previous: Stream) -> Self {
        Self { place: Place { rank, size }, to_next, from_previous, chunk_values: CHUNK_VALUES }
    }

    /// Sets `total` to the sum of every member's `own`. All must give the same `round` and length.
    /// After an error, or if this is dropped half-way, the ring cannot be used again.
    pub async fn all_reduce(
        &mut self,
        round: u64,
        own: &[f32],
        total: &mut [f32],
    ) -> Result<(), CollectiveError> {
        if own.len() != total.len() {
            return Err(CollectiveError::Protocol("the two buffers differ in length"));
        }
        self.await_ready([round, own.len() as u64, self.chunk_values as u64]).await?;

        let Self { place, to_next, from_previous, chunk_values } = self;
        let own: Vec<_> = own.chunks(*chunk_values).collect();
        let total: Vec<_> = total.chunks_mut(*chunk_values).map(Mutex::new).collect();
        // Unbounded, so that receiving never waits for sending: that could deadlock the ring.
        let (onward, queue) = mpsc::unbounded_channel();
        tokio::try_join!(
            send(to_next, *place, &own, &total, queue),
            receive(from_previous, *place, &own, &total, onward)
        )?;
        Ok(())
    }

    /// Sends nothing until the next member is reading. A stream that then stalls is dead, not
    /// waiting for a slower device.
    async fn await_ready(&mut self, terms: [u64; 3]) -> Result<(), CollectiveError> {
        let terms = terms.map(u64::to_le_bytes).concat();
        self.from_previous.write_all(&terms).await?;
        self.from_previous.flush().await?;
        let mut theirs = vec![0; terms.len()];
        self.to_next.read_exact(&mut theirs).await?;
        if theirs == terms {
            Ok(())
        } else {
            Err(CollectiveError::Protocol("it has another step or buffer size"))
        }
    }
}

async fn send(
    stream: &mut Stream,
    place: Place,
    own: &[&[f32]],
    total: &[Mutex<&mut [f32]>],
    mut onward: mpsc::UnboundedReceiver<usize>,
) -> Result<(), CollectiveError> {
    let mut starting_here = (place.rank..own.len()).step_by(place.size);
    loop {
        // Chunks under way go first, so that nobody further round waits for them.
        let chunk = match onward.try_recv() {
            Ok(chunk) => chunk,
            Err(_) => {
                if let Some(chunk) = starting_here.next() {
                    write_chunk(stream, chunk, own[chunk]).await?;
                    continue;
                }
                stream.flush().await?;
                let Some(chunk) = onward.recv().await else { return Ok(()) };
                chunk
            }
        };
        write_chunk(stream, chunk, &total[chunk].lock().await).await?;
    }
}

async fn write_chunk(stream: &mut Stream, chunk: usize, values: &[f32]) -> std::io::Result<()> {
    const { assert!(cfg!(target_endian = "little"), "values go on the wire as they lie in memory") };
    stream.write_u32_le(chunk as u32).await?;
    stream.write_all(bytemuck::cast_slice(values)).await
}

async fn receive(
    stream: &mut Stream,
    place: Place,
    own: &[&[f32]],
    total: &[Mutex<&mut [f32]>],
    onward: mpsc::UnboundedSender<usize>,
) -> Result<(), CollectiveError> {
    let mut due: Vec<_> = (0..own.len()).map(|chunk| place.first_arrival(chunk)).collect();
    let arrivals: usize = due.iter().map(|&hop| 1 + usize::from(hop + place.size < place.hops())).sum();
    for _ in 0..arrivals {
        let chunk = stream.read_u32_le().await? as usize;
        let hop = due.get(chunk).copied().filter(|&hop| hop < place.hops());
        let hop = hop.ok_or(CollectiveError::Protocol("it sent a chunk that was not due"))?;
        due[chunk] += place.size;

        let mut values = total[chunk].lock().await;
        stream.read_exact(bytemuck::cast_slice_mut(&mut values)).await?;
        if hop < place.size - 1 {
            values.iter_mut().zip(own[chunk]).for_each(|(value, own)| *value += own);
        }
        if hop + 1 < place.hops() {
            onward.send(chunk).map_err(|_| CollectiveError::Protocol("sending has stopped"))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use proptest::prelude::*;

    use super::*;

    /// Rings over in-memory pipes that hold less than one chunk.
    fn rings(size: usize, chunk_values: usize) -> Vec<Ring> {
        let (outward, mut inward): (Vec<_>, Vec<_>) = (0..size).map(|_| tokio::io::duplex(24)).unzip();
        inward.rotate_right(1);
        let ring =
            |(rank, (to, from))| Ring { chunk_values, ..Ring::new(rank, size, Box::new(to), Box::new(from)) };
        outward.into_iter().zip(inward).enumerate().map(ring).collect()
    }

    async fn reduce(ring: &mut Ring, round: u64, own: &[f32]) -> Result<Vec<f32>, CollectiveError> {
        let mut total = vec![f32::NAN; own.len()];
        ring.all_reduce(round, own, &mut total).await.map(|()| total)
    }

    proptest! {
        #[test]
        fn every_member_gets_the_same_bytes_of_the_right_sum(
            parts in (2..7usize, 0..80usize).prop_flat_map(|(size, length)| {
                prop::collection::vec(prop::collection::vec(-100f32..100.0, length), size)
            }),
            chunk_values in 1..30usize,
        ) {
            let mut rings = rings(parts.len(), chunk_values);
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            for round in 0..2 {
                let totals = runtime.block_on(join_all(rings.iter_mut().zip(&parts).map(|(r, own)| reduce(r, round, own))));
                let totals: Vec<_> = totals.into_iter().map(Result::unwrap).collect();
                prop_assert!(totals.iter().all(|total| *total == totals[0]));
                for (at, &value) in totals[0].iter().enumerate() {
                    let exact: f64 = parts.iter().map(|part| f64::from(part[at])).sum();
                    prop_assert!((f64::from(value) - exact).abs() < 2e-4);
                }
            }
        }
    }

    #[tokio::test]
    async fn members_at_different_steps_do_not_mix_their_sums() {
        let [a, b] = &mut rings(2, 4)[..] else { unreachable!() };
        let outcomes = tokio::join!(reduce(a, 1, &[1.0]), reduce(b, 2, &[1.0]));
        assert!(matches!(outcomes, (Err(CollectiveError::Protocol(_)), Err(CollectiveError::Protocol(_)))));
    }

    #[tokio::test]
    async fn a_neighbour_that_vanishes_is_an_error_not_a_hang() {
        let mut rings = rings(2, 4);
        rings.pop();
        assert!(matches!(reduce(&mut rings[0], 1, &[1.0]).await, Err(CollectiveError::Link(_))));
    }
}
