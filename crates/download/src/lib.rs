//! HTTP downloads that resume where they broke and are verified before they get their final name.
//!
//! May import: nothing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use sha2::{Digest, Sha256};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};

/// A download fails after three attempts in a row that add no byte to the file.
const RETRIES: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::ZERO).with_max_times(2);
/// The HTTP client has no idle timeout, so a stalled transfer is noticed by reconnecting this often.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    #[error("{url} answered with HTTP {status}")]
    Status { url: String, status: u16 },
    #[error("cannot download {url}: {cause}. Check the network; what has arrived is kept for the next try")]
    Network { url: String, cause: String },
    #[error("{url} does not match its published SHA-256; try again, or use another mirror")]
    Corrupt { url: String },
    #[error("cannot write {}: {cause}", path.display())]
    Disk { path: PathBuf, cause: io::Error },
}

/// A callback that gets the file's name, the bytes downloaded so far, and the total if it is known.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, Option<u64>);

/// A blocking HTTP client.
pub struct Http {
    agent: ureq::Agent,
    bearer_token: Option<String>,
}

impl Http {
    /// The bearer token is dropped on redirects, so that it never reaches a CDN.
    pub fn new(bearer_token: Option<String>) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .build();
        let config = ureq::Agent::config_builder()
            .tls_config(tls)
            .user_agent(concat!("coord/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(20)))
            .timeout_recv_response(Some(Duration::from_secs(180)))
            .timeout_recv_body(Some(RECONNECT_INTERVAL));
        Self { agent: config.build().into(), bearer_token }
    }

    pub fn text(&self, url: &str) -> Result<String, DownloadError> {
        let mut response = self.get(url, 0)?;
        response.body_mut().with_config().limit(64 << 20).read_to_string().map_err(|e| network_error(url, e))
    }

    /// Downloads to `path`, unless it exists. Processes that ask for one file at once take turns through a
    /// lock on its `.partial` file.
    pub fn file(
        &self,
        url: &str,
        path: &Path,
        sha256: Option<&str>,
        progress: Progress<'_>,
    ) -> Result<(), DownloadError> {
        if path.exists() {
            return Ok(());
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let partial = path.with_file_name(format!("{name}.partial"));
        let mut file = open_locked(&partial).map_err(disk_error(&partial))?;
        // Another process may have finished the download while this one waited for the lock.
        if path.exists() {
            return Ok(());
        }
        // Returns whether the file is complete. A broken connection that made progress is no failure.
        let mut attempt = || {
            let before = file_size(&file, &partial)?;
            match self.append(url, &mut file, &partial, &mut |done, total| progress(&name, done, total)) {
                Err(DownloadError::Network { .. }) if file_size(&file, &partial)? > before => Ok(false),
                outcome => outcome.map(|()| true),
            }
        };
        let is_transient = |error: &DownloadError| matches!(error, DownloadError::Network { .. });
        while !(&mut attempt).retry(RETRIES).when(is_transient).call()? {}
        if let Some(expected) = sha256
            && !expected.eq_ignore_ascii_case(&sha256_of(&mut file).map_err(disk_error(&partial))?)
        {
            fs::remove_file(&partial).map_err(disk_error(&partial))?;
            return Err(DownloadError::Corrupt { url: url.to_owned() });
        }
        file.sync_all().and_then(|()| fs::rename(&partial, path)).map_err(disk_error(path))
    }

    /// Requests the bytes that `file` lacks, or starts over if the server ignores the range.
    fn append(
        &self,
        url: &str,
        file: &mut File,
        path: &Path,
        progress: &mut dyn FnMut(u64, Option<u64>),
    ) -> Result<(), DownloadError> {
        let mut done = file_size(file, path)?;
        let response = match self.get(url, done) {
            // The partial file is at least as long as the server's, and may be another file: start over.
            Err(DownloadError::Status { status: 416, .. }) => self.get(url, 0)?,
            response => response?,
        };
        if response.status() != 206 {
            file.set_len(0).map_err(disk_error(path))?;
            done = 0;
        }
        let total = response.body().content_length().map(|rest| done.saturating_add(rest));
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        loop {
            progress(done, total);
            let count = body.read(&mut buffer).map_err(|error| network_error(url, error))?;
            if count == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..count]).map_err(disk_error(path))?;
            done += count as u64;
        }
    }

    fn get(&self, url: &str, from: u64) -> Result<Response<ureq::Body>, DownloadError> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.bearer_token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        request.call().map_err(|error| match error {
            ureq::Error::StatusCode(status) if status < 500 => {
                DownloadError::Status { url: url.into(), status }
            }
            other => network_error(url, other),
        })
    }
}

fn open_locked(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    file.lock()?;
    Ok(file)
}

fn file_size(file: &File, path: &Path) -> Result<u64, DownloadError> {
    Ok(file.metadata().map_err(disk_error(path))?.len())
}

fn sha256_of(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            count => hasher.update(&buffer[..count]),
        }
    }
}

fn network_error(url: &str, cause: impl ToString) -> DownloadError {
    DownloadError::Network { url: url.to_owned(), cause: cause.to_string() }
}

fn disk_error(path: &Path) -> impl FnOnce(io::Error) -> DownloadError {
    move |cause| DownloadError::Disk { path: path.to_owned(), cause }
}
