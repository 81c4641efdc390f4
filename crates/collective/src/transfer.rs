//! A one-way stream of large frames, over which a donor brings a follower up to date.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Stream;

pub struct TransferSender(pub(crate) Stream);
pub struct TransferReceiver(pub(crate) Stream);

impl TransferSender {
    /// Waits until the receiver asks for a frame, and sends it. A stream that stalls after that is dead, not
    /// waiting for a slow device.
    pub async fn send(&mut self, header: &[u8], body: &[u8]) -> io::Result<()> {
        self.0.read_u8().await?;
        for part in [header, body] {
            self.0.write_u64_le(part.len() as u64).await?;
            self.0.write_all(part).await?;
        }
        self.0.flush().await
    }
}

impl TransferReceiver {
    /// Receives the next header and body, each of at most `limit` bytes.
    pub async fn receive(&mut self, limit: usize) -> io::Result<[Vec<u8>; 2]> {
        self.0.write_u8(0).await?;
        self.0.flush().await?;
        let mut parts = [Vec::new(), Vec::new()];
        for part in &mut parts {
            let length = self.0.read_u64_le().await?;
            if length > limit as u64 {
                return Err(io::Error::other("a frame is larger than the job's state"));
            }
            *part = vec![0; length as usize];
            self.0.read_exact(part).await?;
        }
        Ok(parts)
    }
}
