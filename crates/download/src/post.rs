//! Posts JSON to an API that may ask its callers to slow down.

use std::time::Duration;

use backon::{BlockingRetryable, ExponentialBuilder};

use crate::agent_config;
use crate::retry::{MAX_REQUESTED_WAIT, requested_wait};

/// The waits add up to over two minutes, since APIs commonly count requests by the minute.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new().with_max_times(8).with_jitter();
/// A model on a CPU can take minutes to answer.
const TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Debug)]
pub enum PostError {
    Network(String),
    Status { status: u16, body: String, retry_after: Option<Duration> },
}

/// A blocking client. It follows no redirect, so what it sends reaches only the URL that it is given.
#[derive(Clone)]
pub struct Poster {
    agent: ureq::Agent,
    bearer_token: Option<String>,
}

impl Poster {
    pub fn new(bearer_token: Option<String>, may_use_proxy: bool) -> Self {
        let config = agent_config().max_redirects(0).timeout_global(Some(TIMEOUT));
        Self { agent: if may_use_proxy { config } else { config.proxy(None) }.build().into(), bearer_token }
    }

    /// Returns the answer's body. It retries while the server is busy, and tells `announce` of each wait.
    pub fn post_json(
        &self,
        url: &str,
        json: &str,
        mut announce: impl FnMut(Duration),
    ) -> Result<String, PostError> {
        let is_busy = |error: &PostError| matches!(error, PostError::Status { status: 429 | 502..=504, retry_after, .. } if retry_after.is_none_or(|wait| wait <= MAX_REQUESTED_WAIT));
        let obey = |error: &PostError, backoff: Duration| {
            let asked =
                if let PostError::Status { retry_after: Some(wait), .. } = error { *wait } else { backoff };
            announce(asked.max(backoff));
            std::thread::sleep(asked.saturating_sub(backoff));
        };
        (|| self.post_once(url, json)).retry(BACKOFF).when(is_busy).notify(obey).call()
    }

    fn post_once(&self, url: &str, json: &str) -> Result<String, PostError> {
        let mut request = self.agent.post(url).content_type("application/json");
        if let Some(token) = &self.bearer_token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let network = |error: ureq::Error| PostError::Network(error.to_string());
        let mut response = request.send(json).map_err(network)?;
        let body = response.body_mut().read_to_string().map_err(network)?;
        match response.status().as_u16() {
            200..300 => Ok(body),
            status => {
                Err(PostError::Status { status, body, retry_after: requested_wait(response.headers()) })
            }
        }
    }
}
