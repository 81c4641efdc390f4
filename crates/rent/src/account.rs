//! An account with a provider, and a rented machine's own access to it. Both come from environment variables.

use std::env;

use coord_proto::printable;
use url::Url;

use crate::address::is_local;
use crate::client::Client;
use crate::{CallError, Launch, Machine, MachineOffer, Provider, Search, runpod, vast};

#[derive(Debug, thiserror::Error)]
pub enum AccountError {
    #[error("{0} must be a URL such as https://HOST, without a password or a query")]
    Url(&'static str),
    #[error("{0} would send the key over the internet without encryption; use https")]
    Unencrypted(&'static str),
    #[error("{0} has a space or another character that no key has; copy the key again")]
    Key(&'static str),
    #[error("{0} is not set, so this is no machine of {1}; leave out --rented")]
    NotRented(&'static str, &'static str),
    #[error("no HTTPS client can be made ({0}); install the system's CA certificates")]
    Client(#[from] reqwest::Error),
}

#[derive(Clone)]
pub struct Account(Client);

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Takes the API's address with or without its version.
fn base_url(provider: Provider, given: Option<&str>) -> Result<Url, AccountError> {
    let (usual, version) = match provider {
        Provider::Vast => ("https://console.vast.ai", "/api/v0"),
        Provider::RunPod => ("https://api.runpod.io", "/v2"),
    };
    let is_plain = |url: &Url| url.has_host() && url.password().is_none() && url.query().is_none();
    let url =
        Url::parse(&format!("{}/", given.unwrap_or(usual).trim_end_matches('/').trim_end_matches(version)));
    match url.ok().filter(is_plain) {
        Some(url) if url.scheme() == "https" || url.scheme() == "http" && is_local(&url) => Ok(url),
        Some(url) if url.scheme() == "http" => Err(AccountError::Unencrypted(provider.url_variable())),
        _ => Err(AccountError::Url(provider.url_variable())),
    }
}

impl Account {
    /// An account for each provider whose key is set.
    pub fn from_environment() -> Result<Vec<Self>, AccountError> {
        Provider::ALL
            .into_iter()
            .filter_map(|provider| Self::open(provider, provider.key_variable()))
            .collect()
    }

    fn open(provider: Provider, key_variable: &'static str) -> Option<Result<Self, AccountError>> {
        let open = |key: String| {
            if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(AccountError::Key(key_variable));
            }
            let url = base_url(provider, variable(provider.url_variable()).as_deref())?;
            Ok(Self(Client::new(provider, url, key)?))
        };
        variable(key_variable).map(open)
    }

    pub fn provider(&self) -> Provider {
        self.0.provider
    }

    /// Whether the provider is on a private network, so that its machines may reach private addresses.
    pub fn is_local(&self) -> bool {
        is_local(&self.0.url)
    }

    pub async fn offers(&self, search: Search) -> Result<Vec<MachineOffer>, CallError> {
        let mut offers = match self.provider() {
            Provider::Vast => vast::offers(&self.0, search).await,
            Provider::RunPod => runpod::offers(&self.0, search).await,
        }?;
        offers.retain(MachineOffer::is_plausible);
        offers.iter_mut().for_each(|offer| offer.gpu = printable(&offer.gpu).chars().take(60).collect());
        Ok(offers)
    }

    /// Returns the machine's id. The machine is told this account's URL, and never its key.
    pub async fn create(&self, mut launch: Launch) -> Result<String, CallError> {
        let url = self.0.url.as_str().trim_end_matches('/');
        launch.environment.insert(self.provider().url_variable().into(), url.into());
        match self.provider() {
            Provider::Vast => vast::create(&self.0, launch).await,
            Provider::RunPod => runpod::create(&self.0, launch).await,
        }
    }

    /// Every machine in the account. It fails rather than return a part of them.
    pub async fn list(&self) -> Result<Vec<Machine>, CallError> {
        match self.provider() {
            Provider::Vast => vast::list(&self.0).await,
            Provider::RunPod => runpod::list(&self.0).await,
        }
    }

    pub async fn delete(&self, machine: &str) -> Result<(), CallError> {
        match self.provider() {
            Provider::Vast => vast::delete(&self.0, machine).await,
            Provider::RunPod => runpod::delete(&self.0, machine).await,
        }
    }
}

/// The rented machine that this process runs on. Its provider gives it a key that is good for this machine only.
pub struct OwnMachine {
    account: Account,
    id: String,
}

impl OwnMachine {
    pub fn from_environment(provider: Provider) -> Result<Self, AccountError> {
        let (id, key) = match provider {
            Provider::Vast => ("CONTAINER_ID", "CONTAINER_API_KEY"),
            Provider::RunPod => ("RUNPOD_POD_ID", "RUNPOD_API_KEY"),
        };
        let missing = |name| AccountError::NotRented(name, provider.title());
        Ok(Self {
            id: variable(id).ok_or(missing(id))?,
            account: Account::open(provider, key).ok_or(missing(key))??,
        })
    }

    pub async fn delete(&self) -> Result<(), CallError> {
        match self.account.delete(&self.id).await {
            Err(CallError::Gone(_)) => Ok(()),
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_may_have_its_version_and_must_protect_the_key() {
        let base =
            |provider, text| base_url(provider, text).map(String::from).map_err(|error| error.to_string());
        assert_eq!(base(Provider::RunPod, None).unwrap(), "https://api.runpod.io/");
        assert_eq!(
            base(Provider::RunPod, Some("https://api.runpod.io/v2/")).unwrap(),
            "https://api.runpod.io/"
        );
        assert_eq!(
            base(Provider::Vast, Some("http://10.0.0.2:81/vast/api/v0")).unwrap(),
            "http://10.0.0.2:81/vast/"
        );
        assert!(base(Provider::Vast, Some("http://console.vast.ai")).unwrap_err().contains("use https"));
        for text in [
            "console.vast.ai",
            "localhost:80",
            "https://me:secret@host",
            "https://host/?api_key=1",
            "ftp://host",
        ] {
            assert!(base(Provider::Vast, Some(text)).unwrap_err().starts_with("VAST_URL must be"), "{text}");
        }
    }
}
