//! HTTP downloads that resume where they broke and are verified before they get their final name, and calls to
//! JSON APIs.
//!
//! May import: platform.

mod post;
mod retry;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use post::{PostError, Poster};
pub use retry::requested_wait;
use retry::with_backoff;
use sha2::{Digest, Sha256};
use ureq::RequestBuilder;
use ureq::config::{ConfigBuilder, RedirectAuthHeaders};
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// The HTTP client has no idle timeout, so a stalled transfer is noticed by reconnecting this often.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(120);
/// A server that ignores `Range` must send the whole file over one connection.
const WHOLE_FILE_TIMEOUT: Duration = Duration::from_secs(12 * 3600);

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    #[error("{url} answered with HTTP {status}")]
    Status { url: String, status: u16 },
    #[error(
        "{url} turns requests away for now (HTTP {status}); try again in {} minutes. What has arrived is kept",
        wait.as_secs() / 60 + 1
    )]
    Busy { url: String, status: u16, wait: Duration },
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
    reconnect_interval: Duration,
    max_bytes: u64,
}

impl Http {
    /// The bearer token follows a redirect only within one host, as for a renamed model, so it never reaches a CDN.
    pub fn new(bearer_token: Option<String>) -> Self {
        let config = agent_config()
            .timeout_recv_response(Some(Duration::from_secs(180)))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost);
        Self {
            agent: config.build().into(),
            bearer_token,
            reconnect_interval: RECONNECT_INTERVAL,
            max_bytes: u64::MAX,
        }
    }

    pub fn text(&self, url: &str) -> Result<String, DownloadError> {
        with_backoff(|| self.text_without_retry(url), drop)
    }

    /// For a caller that has a cached answer to fall back on.
    pub fn text_without_retry(&self, url: &str) -> Result<String, DownloadError> {
        let mut response = self.get(url, None, self.reconnect_interval)?;
        response.body_mut().with_config().limit(64 << 20).read_to_string().map_err(|e| network_error(url, e))
    }

    /// The first `count` bytes of a file, or all of a shorter one.
    pub fn first_bytes(&self, url: &str, count: u64) -> Result<Vec<u8>, DownloadError> {
        let attempt = || {
            let body = self
                .get(url, Some(format!("0-{}", count.saturating_sub(1))), self.reconnect_interval)?
                .into_body();
            let mut bytes = Vec::new();
            body.into_reader().take(count).read_to_end(&mut bytes).map_err(|_| broke_off(url))?;
            Ok(bytes)
        };
        with_backoff(attempt, drop)
    }

    /// The values of the headers `names` in the answer to a HEAD request, which follows no redirect.
    pub fn headers<const N: usize>(&self, url: &str, names: [&str; N]) -> Option<[Option<String>; N]> {
        let response = self.authorized(self.agent.head(url)).config().max_redirects(0).build().call().ok()?;
        let value = |name: &str| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
        (response.status().as_u16() < 400).then(|| names.map(value))
    }

    fn authorized<T>(&self, request: RequestBuilder<T>) -> RequestBuilder<T> {
        match &self.bearer_token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// Refuses any file of more than `bytes`.
    pub fn with_size_limit(self, bytes: u64) -> Self {
        Self { max_bytes: bytes, ..self }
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
        let progress = RefCell::new(progress);
        // Returns whether the file is complete. A broken connection that made progress is no failure.
        let mut attempt = || {
            let before = file_size(&file, &partial)?;
            match self.append(url, &mut file, &partial, &mut |done, total| {
                progress.borrow_mut()(&name, done, total)
            }) {
                Err(DownloadError::Network { .. }) if file_size(&file, &partial)? > before => Ok(false),
                outcome => outcome.map(|()| true),
            }
        };
        let announce = |wait: Duration| {
            progress.borrow_mut()(
                &format!("{name} in {} s, when the server is ready", wait.as_secs()),
                0,
                None,
            )
        };
        while !with_backoff(&mut attempt, announce)? {}
        if let Some(expected) = sha256
            && !expected.eq_ignore_ascii_case(&sha256_of(&mut file).map_err(disk_error(&partial))?)
        {
            coord_platform::remove_file(&partial).map_err(disk_error(&partial))?;
            return Err(DownloadError::Corrupt { url: url.to_owned() });
        }
        file.sync_all().and_then(|()| coord_platform::replace(&partial, path)).map_err(disk_error(path))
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
        let range = (done > 0).then(|| format!("{done}-"));
        let response = match self.get(url, range, self.reconnect_interval) {
            // The partial file is at least as long as the server's, and may be another file: start over.
            Err(DownloadError::Status { status: 416, .. }) => self.get(url, None, self.reconnect_interval)?,
            Ok(response) if done > 0 && response.status() != 206 => {
                drop(response);
                self.get(url, None, WHOLE_FILE_TIMEOUT)?
            }
            response => response?,
        };
        if response.status() != 206 {
            file.set_len(0).and_then(|()| file.rewind()).map_err(disk_error(path))?;
            done = 0;
        }
        let total = response.body().content_length().map(|rest| done.saturating_add(rest));
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        loop {
            progress(done, total);
            let count = body.read(&mut buffer).map_err(|_| broke_off(url))?;
            if count == 0 {
                return Ok(());
            }
            if done + count as u64 > self.max_bytes {
                return Err(DownloadError::Corrupt { url: url.into() });
            }
            file.write_all(&buffer[..count]).map_err(disk_error(path))?;
            done += count as u64;
        }
    }

    fn get(
        &self,
        url: &str,
        range: Option<String>,
        timeout: Duration,
    ) -> Result<Response<ureq::Body>, DownloadError> {
        let mut request =
            self.authorized(self.agent.get(url)).config().timeout_recv_body(Some(timeout)).build();
        if let Some(range) = range {
            request = request.header("range", format!("bytes={range}"));
        }
        let response = request.call().map_err(|error| network_error(url, error))?;
        match (response.status().as_u16(), requested_wait(response.headers())) {
            (..400, _) => Ok(response),
            (status @ 429, wait) | (status @ 503, wait @ Some(_)) => {
                Err(DownloadError::Busy { url: url.into(), status, wait: wait.unwrap_or_default() })
            }
            (status @ 500.., _) => Err(network_error(url, format!("the server answers with HTTP {status}"))),
            (status, _) => Err(DownloadError::Status { url: url.into(), status }),
        }
    }
}

fn agent_config() -> ConfigBuilder<AgentScope> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("coord/", env!("CARGO_PKG_VERSION")))
        .timeout_connect(Some(Duration::from_secs(20)))
        .http_status_as_error(false)
}

fn open_locked(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // Windows cannot truncate a file that is open for appending.
    let mut file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)?;
    coord_platform::lock_advisory(&file)?;
    file.seek(io::SeekFrom::End(0))?;
    Ok(file)
}

fn file_size(file: &File, path: &Path) -> Result<u64, DownloadError> {
    Ok(file.metadata().map_err(disk_error(path))?.len())
}

pub fn sha256_of(file: &mut File) -> io::Result<String> {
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

/// The libraries' own messages for a cut or stalled connection describe TLS and timers.
fn broke_off(url: &str) -> DownloadError {
    network_error(url, "the transfer broke off")
}

fn disk_error(path: &Path) -> impl FnOnce(io::Error) -> DownloadError {
    move |cause| DownloadError::Disk { path: path.to_owned(), cause }
}
