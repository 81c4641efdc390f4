//! Asks an OpenAI-compatible server's `/chat/completions` about one image.

use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use coord_download::{PostError, Poster};
use serde_json::{Value, json};
use url::{Host, Url};

use super::Instructions;
use crate::images::{self, DecodeError};

const KEY_VARIABLE: &str = "COORD_CAPTION_KEY";
/// Vision models scale an image down to about this, and hosted ones charge by its size.
const MAX_SIDE: u32 = 1024;

/// The URL of `/chat/completions`.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointUrl(Url);

impl FromStr for EndpointUrl {
    type Err = &'static str;

    /// Also takes a server's address, or its API's base URL.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let mut url =
            url.ok_or("write it as http://HOST:PORT or https://HOST/PATH, such as http://localhost:8080")?;
        if url.password().is_some() {
            return Err("put the key in COORD_CAPTION_KEY, and not in the URL");
        }
        let base = url.path().trim_end_matches('/').trim_end_matches("/chat/completions");
        let is_bare = url.path() == "/";
        url.set_path(&format!("{}/chat/completions", if is_bare { "/v1" } else { base }));
        Ok(Self(url))
    }
}

impl EndpointUrl {
    fn is_on_this_machine(&self) -> bool {
        match self.0.host() {
            Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            _ => self.0.domain() == Some("localhost"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CaptionError {
    #[error(transparent)]
    Image(#[from] DecodeError),
    #[error("the model's answer was cut off; ask for a shorter one, or give the server a longer context")]
    CutOff,
    #[error("the model gave no caption; try another instruction or model")]
    Empty,
    #[error("{server} does not answer ({cause}); start it, or correct its URL")]
    Unreachable { server: String, cause: String },
    #[error("{server} answers with HTTP {status} ({said}); {remedy}")]
    Refused { server: String, status: u16, said: String, remedy: &'static str },
    #[error(
        "the answer of {0} is not a chat completion; name an OpenAI-compatible API, whose URL usually ends in /v1"
    )]
    NotOpenAi(String),
}

impl CaptionError {
    /// Whether another image may well succeed.
    pub fn concerns_one_image(&self) -> bool {
        matches!(
            self,
            Self::Image(_) | Self::CutOff | Self::Empty | Self::Refused { status: 400 | 413 | 422 | 500, .. }
        )
    }
}

#[derive(Clone)]
pub struct Endpoint {
    url: EndpointUrl,
    model: Option<String>,
    poster: Poster,
}

impl Endpoint {
    /// Takes the API key from the environment.
    pub fn new(url: EndpointUrl, model: Option<String>) -> Self {
        let key =
            std::env::var(KEY_VARIABLE).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        // A proxy would take the images off this machine.
        Self { poster: Poster::new(key, !url.is_on_this_machine()), url, model }
    }

    /// The scheme, host and port.
    pub fn server(&self) -> String {
        self.url.0.origin().ascii_serialization()
    }

    /// Blocks until the model has answered. `announce` is told of each wait for a server that is busy.
    pub fn caption(
        &self,
        image_file: &[u8],
        instructions: &Instructions,
        announce: impl FnMut(Duration),
    ) -> Result<String, CaptionError> {
        // Every server reads JPEG, and llama.cpp refuses WebP.
        let image = BASE64_STANDARD.encode(images::small_jpeg(image_file, MAX_SIDE)?);
        // There is no limit on tokens and no temperature, since servers disagree on their names and values.
        let mut request = json!({"messages": [{"role": "user", "content": [
            {"type": "image_url", "image_url": {"url": format!("data:image/jpeg;base64,{image}")}},
            {"type": "text", "text": instructions.prompt()},
        ]}]});
        self.model.iter().for_each(|model| request["model"] = model.as_str().into());
        let answer = self.poster.post_json(self.url.0.as_str(), &request.to_string(), announce);
        let answer: Value =
            serde_json::from_str(&answer.map_err(|error| self.explain(error))?).unwrap_or_default();
        let choice = &answer["choices"][0];
        let text = match &choice["message"]["content"] {
            _ if !choice["message"].is_object() => return Err(CaptionError::NotOpenAi(self.server())),
            _ if choice["finish_reason"] == "length" => return Err(CaptionError::CutOff),
            _ if choice["finish_reason"] == "content_filter" => String::new(),
            Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
            content => content.as_str().unwrap_or_default().into(),
        };
        instructions.caption(&text).ok_or(CaptionError::Empty)
    }

    fn explain(&self, error: PostError) -> CaptionError {
        let (status, body) = match error {
            PostError::Network(cause) => return CaptionError::Unreachable { server: self.server(), cause },
            PostError::Status { status, body, .. } => (status, body),
        };
        let json: Value = serde_json::from_str(&body).unwrap_or_default();
        let said =
            [&json["error"]["message"], &json["error"], &json["message"]].into_iter().find_map(Value::as_str);
        let remedy = match status {
            300..=399 => "images do not follow a redirect, so name the new URL yourself",
            401 | 403 => "put a valid API key in COORD_CAPTION_KEY",
            429 | 502..=504 => "try again later",
            _ if self.model.is_none() => "check the URL, and name a model that reads images",
            _ => "check the URL and the model's name, and that the model reads images",
        };
        let said = format!("{:.300}", crate::dataset::normalize(said.unwrap_or(&body)));
        CaptionError::Refused { server: self.server(), status, said, remedy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_may_name_the_server_its_api_or_the_call() {
        let cases = [
            ("http://localhost:11434", "http://localhost:11434/v1/chat/completions"),
            ("http://localhost:8080/v1/", "http://localhost:8080/v1/chat/completions"),
            (
                "https://a.example/api/v1/chat/completions?x=1",
                "https://a.example/api/v1/chat/completions?x=1",
            ),
        ];
        for (text, expected) in cases {
            assert_eq!(text.parse::<EndpointUrl>().unwrap().0.as_str(), expected);
        }
        assert!("localhost:8080".parse::<EndpointUrl>().is_err());
    }
}
