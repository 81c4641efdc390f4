//! When a failed request is made again.

use std::time::{Duration, SystemTime};

use backon::{BlockingRetryable, ExponentialBuilder};
use ureq::http::HeaderMap;

use crate::DownloadError;

const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(400)).with_max_times(4).with_jitter();
/// The hub counts requests in windows of five minutes. A longer wait is left to the user.
pub(crate) const MAX_REQUESTED_WAIT: Duration = Duration::from_secs(330);

/// Retries after network errors and HTTP 429 or 5xx. `announce` is told of a wait that the server asks for.
pub(crate) fn with_backoff<T>(
    attempt: impl FnMut() -> Result<T, DownloadError>,
    mut announce: impl FnMut(Duration),
) -> Result<T, DownloadError> {
    let is_transient = |error: &DownloadError| match error {
        DownloadError::Busy { wait, .. } => *wait <= MAX_REQUESTED_WAIT,
        other => matches!(other, DownloadError::Network { .. }),
    };
    let obey = |error: &DownloadError, backoff| match error {
        DownloadError::Busy { wait, .. } if *wait > backoff => {
            announce(*wait);
            std::thread::sleep(*wait - backoff);
        }
        _ => {}
    };
    attempt.retry(BACKOFF).when(is_transient).notify(obey).call()
}

/// Reads `Retry-After` (RFC 9110), or the `t` of the hub's `RateLimit` header.
pub fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let text = |name: &str| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date| httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).ok();
    let limit = || seconds(text("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="))?);
    text("retry-after").and_then(|after| seconds(after).or_else(|| until(after))).or_else(limit)
}
