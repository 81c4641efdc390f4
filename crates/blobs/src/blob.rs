use std::fmt;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::str::FromStr;

use coord_proto::v1;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::CHUNK_BYTES;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(pub [u8; 32]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Blob {
    pub sha256: Digest,
    pub size: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("a blob is named by the 64 hex digits of its SHA-256")]
pub struct InvalidBlob;

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { sha256: Digest::of(bytes), size: bytes.len() as u64 }
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        let size = hash_to_end(&mut File::open(path)?, &mut hasher)?;
        Ok(Self { sha256: Digest(hasher.finalize().into()), size })
    }

    pub fn from_wire(blob: Option<&v1::Blob>) -> Result<Self, InvalidBlob> {
        blob.ok_or(InvalidBlob)?.try_into()
    }
}

/// A writer that hashes and counts the bytes that pass through it.
pub struct Hashing<W> {
    inner: W,
    hasher: Sha256,
    size: u64,
}

impl<W> Hashing<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, hasher: Sha256::new(), size: 0 }
    }

    pub fn finish(self) -> (W, Blob) {
        (self.inner, Blob { sha256: Digest(self.hasher.finalize().into()), size: self.size })
    }
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        self.size += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

pub(crate) fn hash_to_end(reader: &mut impl Read, hasher: &mut Sha256) -> io::Result<u64> {
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut size = 0;
    loop {
        match reader.read(&mut buffer)? {
            0 => return Ok(size),
            count => {
                hasher.update(&buffer[..count]);
                size += count as u64;
            }
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:.12}")
    }
}

impl FromStr for Digest {
    type Err = InvalidBlob;

    fn from_str(text: &str) -> Result<Self, InvalidBlob> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| InvalidBlob)
    }
}

impl TryFrom<String> for Digest {
    type Error = InvalidBlob;

    fn try_from(text: String) -> Result<Self, InvalidBlob> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<&v1::Blob> for Blob {
    type Error = InvalidBlob;

    fn try_from(blob: &v1::Blob) -> Result<Self, InvalidBlob> {
        Ok(Self { sha256: blob.sha256.parse()?, size: blob.size })
    }
}

impl From<Blob> for v1::Blob {
    fn from(blob: Blob) -> Self {
        Self { sha256: blob.sha256.to_string(), size: blob.size }
    }
}

impl From<InvalidBlob> for tonic::Status {
    fn from(error: InvalidBlob) -> Self {
        Self::invalid_argument(error.to_string())
    }
}
