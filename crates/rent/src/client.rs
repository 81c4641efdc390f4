//! Makes one JSON request of a provider, and sorts its failures by whether it may have had an effect.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use coord_proto::{printable, root_cause};
use reqwest::{Method, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::Url;

use crate::address::is_local;
use crate::{CallError, Provider};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// Vast.ai allows one create in 4.5 seconds, and does not say how long to wait.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new().with_max_times(4);
const MAX_WAIT: Duration = Duration::from_secs(10);
/// No request is sent later than this after its call began.
pub(crate) const MAX_CALL_SECONDS: f64 = 5.0 * REQUEST_TIMEOUT.as_secs_f64() + 4.0 * MAX_WAIT.as_secs_f64();
const MAX_MESSAGE_CHARS: usize = 300;

#[derive(Clone)]
pub(crate) struct Client {
    pub provider: Provider,
    /// Its path ends in a slash.
    pub url: Url,
    key: String,
    http: reqwest::Client,
}

impl Client {
    /// It follows no redirect, so the key reaches only this URL.
    pub fn new(provider: Provider, url: Url, key: String) -> reqwest::Result<Self> {
        let builder = reqwest::Client::builder()
            .timeout(REQUEST_TIMEOUT)
            .redirect(redirect::Policy::none())
            .user_agent(concat!("coord/", env!("CARGO_PKG_VERSION")));
        let http = if is_local(&url) { builder.no_proxy() } else { builder }.build()?;
        Ok(Self { provider, url, key, http })
    }

    /// `path` is percent-encoded, since ids come from the provider.
    pub fn url_of(&self, path: &[&str], query: &[(&str, &str)]) -> Url {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        url
    }

    /// Repeats only a request that had no effect, so a machine is never created twice.
    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        url: Url,
        body: Value,
    ) -> Result<T, CallError> {
        let wait = |error: &CallError, usual: Option<Duration>| match error {
            CallError::Busy(_, asked) => {
                usual.map(|usual| asked.unwrap_or(usual)).filter(|wait| *wait <= MAX_WAIT)
            }
            _ => None,
        };
        let text = (|| self.send(method.clone(), url.clone(), &body)).retry(BACKOFF).adjust(wait).await?;
        // The parser's message could quote the answer, which may hold tokens.
        serde_json::from_str(if text.trim().is_empty() { "null" } else { &text }).map_err(|_| {
            let (title, variable) = (self.provider.title(), self.provider.url_variable());
            CallError::Uncertain(format!(
                "{title}'s answer is not understood; check {variable}, or upgrade coord"
            ))
        })
    }

    async fn send(&self, method: Method, url: Url, body: &Value) -> Result<String, CallError> {
        let mut request = self.http.request(method, url).bearer_auth(&self.key);
        if !body.is_null() {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        let title = self.provider.title();
        let unreachable = |error: reqwest::Error| {
            let message = format!("{title} does not answer ({})", root_cause(&error));
            if error.is_connect() { CallError::Busy(message, None) } else { CallError::Uncertain(message) }
        };
        let response = request.send().await.map_err(unreachable)?;
        let (status, wait) = (response.status().as_u16(), coord_download::requested_wait(response.headers()));
        let text = response.text().await.map_err(unreachable)?;
        if (200..300).contains(&status) {
            return Ok(text);
        }
        let said = self.explanation(&text);
        let message = format!("{title} answers with HTTP {status} ({said})");
        // Vast.ai answers a wrong key with 404, and a gone offer with 400 too. RunPod answers 400 for a lack of stock.
        Err(match status {
            _ if status == 401 || status == 404 && said.contains("Invalid user key") => {
                CallError::Refused(format!("{message}; check {}", self.provider.key_variable()))
            }
            402 => CallError::Refused(format!("{message}; add funds to the account")),
            404 | 410 => CallError::Gone(message),
            400 if self.provider == Provider::RunPod || said.contains("no_such_ask") => {
                CallError::Gone(message)
            }
            429 => CallError::Busy(message, wait),
            408 | 500.. => CallError::Uncertain(message),
            _ => CallError::Refused(message),
        })
    }

    /// An error's text, without the key or a token that the provider may have quoted.
    fn explanation(&self, body: &str) -> String {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        let text = ["msg", "detail", "title", "error"]
            .into_iter()
            .find_map(|key| json[key].as_str())
            .unwrap_or(body);
        let hide =
            |word| if str::contains(word, &self.key) || word.contains("coord1_") { "[hidden]" } else { word };
        printable(&Vec::from_iter(text.split_whitespace().map(hide)).join(" "))
            .chars()
            .take(MAX_MESSAGE_CHARS)
            .collect()
    }
}
