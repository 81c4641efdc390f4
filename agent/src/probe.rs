use std::time::Instant;

use coord_proto::Connection;
use coord_proto::worker::{Link, ProbeRequest};
use tonic::Status;

const CHUNK_BYTES: usize = 64 << 10;
const ENOUGH_SECONDS: f64 = 0.25;

/// Measures the round trip and the upload bandwidth, which is the lower one on a home line. It stops early on
/// a slow link.
pub(crate) async fn measure_link(connection: &Connection) -> Result<Link, Status> {
    let chunk = ProbeRequest { data: vec![0; CHUNK_BYTES].into() };
    let time = async |chunks: usize| {
        let started = Instant::now();
        connection.agents().probe(tokio_stream::iter(vec![chunk.clone(); chunks])).await?;
        Ok::<_, Status>(started.elapsed().as_secs_f64())
    };
    let round_trip_seconds = time(0).await?.min(time(0).await?);
    let mut bytes_per_second = 0f64;
    for chunks in [1, 4, 16, 64, 256] {
        let seconds = time(chunks).await?;
        bytes_per_second = bytes_per_second.max((chunks * CHUNK_BYTES) as f64 / seconds);
        if seconds > ENOUGH_SECONDS + 8.0 * round_trip_seconds {
            break;
        }
    }
    Ok(Link { bytes_per_second, round_trip_seconds })
}
