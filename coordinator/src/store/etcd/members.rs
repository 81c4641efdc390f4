//! Calls to whichever of etcd's members answers. etcd-client's own balancer would go on sending
//! calls to one that is frozen.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_proto::root_cause;
use etcd_client::{Certificate, Client, ConnectOptions, Error, Identity, TlsOptions};
use tonic::{Code, Status};

use crate::lock;

const RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct EtcdConfig {
    pub urls: Vec<String>,
    /// Begins every key, so that several clusters can share one etcd.
    pub prefix: String,
    /// A CA certificate in PEM. Without one, the system's authorities are trusted.
    pub authority: Option<PathBuf>,
    /// A client's certificate and its key, in PEM.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A name and its password.
    pub user: Option<(String, String)>,
}

pub(super) struct Members {
    urls: Vec<String>,
    options: ConnectOptions,
    prefix: String,
    /// The number of moves to the next member so far, and the connection to the current one.
    current: Mutex<(usize, Option<Client>)>,
}

impl Members {
    pub fn new(config: EtcdConfig) -> Result<Self> {
        let EtcdConfig { urls, prefix, authority, identity, user } = config;
        let read =
            |path: &PathBuf| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let mut options = ConnectOptions::new().with_require_leader(true);
        if authority.is_some() || identity.is_some() || urls.iter().any(|url| url.starts_with("https://")) {
            if let Some(plain) = urls.iter().find(|url| url.starts_with("http://")) {
                bail!("{plain} is without TLS, unlike the other etcd options; write https://");
            }
            let mut tls = match &authority {
                Some(path) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(path)?)),
                None => TlsOptions::new().with_native_roots(),
            };
            if let Some((certificate, key)) = &identity {
                tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
            }
            options = options.with_tls(tls);
        }
        if let Some((name, password)) = user {
            options = options.with_user(name, password);
        }
        let prefix = format!("{}/", prefix.trim_end_matches('/'));
        Ok(Self { urls, options, prefix, current: Mutex::default() })
    }

    /// A separate client for each member, with its own connection.
    pub fn each(&self) -> Vec<Self> {
        let alone = |url: &String| Self {
            urls: vec![url.clone()],
            options: self.options.clone(),
            prefix: self.prefix.clone(),
            current: Mutex::default(),
        };
        self.urls.iter().map(alone).collect()
    }

    pub fn name(&self) -> String {
        format!("etcd at {}", self.urls.join(", "))
    }

    pub fn key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// Tries the current member, and moves on to the next if that fails.
    pub async fn try_once<T, F>(&self, timeout: Duration, call: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (turn, client) = lock(&self.current).clone();
        let attempt = async {
            let client = match client {
                Some(client) => client,
                None => {
                    Client::connect([&self.urls[turn % self.urls.len()]], Some(self.options.clone())).await?
                }
            };
            if let (current, connection @ None) = &mut *lock(&self.current)
                && *current == turn
            {
                *connection = Some(client.clone());
            }
            call(client).await
        };
        let silent = |_| Err(Status::deadline_exceeded("it does not answer").into());
        tokio::time::timeout(timeout, attempt).await.unwrap_or_else(silent).inspect_err(|_| {
            // Connecting again also renews a password's token.
            let mut current = lock(&self.current);
            if current.0 == turn {
                *current = (turn + 1, None);
            }
        })
    }

    /// Retries until a member answers, so the call must be idempotent.
    pub async fn call_with_retry<T, F>(&self, timeout: Duration, call: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut refusals = 0;
        loop {
            match self.try_once(timeout, &call).await {
                Ok(answer) => return Ok(answer),
                Err(error) if is_refusal(&error) && refusals > 0 => return Err(self.explain(&error)),
                Err(error) => refusals += u32::from(is_refusal(&error)),
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    pub fn count(&self) -> usize {
        self.urls.len()
    }

    pub fn explain(&self, error: &Error) -> anyhow::Error {
        let (cause, code) = match error {
            Error::GRpcStatus(status) => {
                (std::error::Error::source(status).map_or(status.message().into(), root_cause), status.code())
            }
            Error::TransportError(error) => (root_cause(error), Code::Unavailable),
            other => (other.to_string(), Code::Unavailable),
        };
        let remedy = match code {
            Code::ResourceExhausted if is_refusal(error) => {
                "compact and defragment it, or raise its quota, then run `etcdctl alarm disarm`"
            }
            Code::InvalidArgument
            | Code::Unauthenticated
            | Code::PermissionDenied
            | Code::FailedPrecondition => {
                "check --etcd-user, COORD_ETCD_PASSWORD, and that the user may write under --etcd-prefix"
            }
            _ => "check that it runs, and --etcd, --etcd-ca, --etcd-cert and --etcd-key",
        };
        anyhow::anyhow!("cannot use {}: {cause}; {remedy}", self.name())
    }
}

/// Whether etcd received the call and rejected it for good. An etcd that is only behind with its log answers
/// "too many requests", under the same code as a full one.
fn is_refusal(error: &Error) -> bool {
    use Code::{FailedPrecondition, InvalidArgument, OutOfRange, PermissionDenied, ResourceExhausted};
    matches!(error, Error::GRpcStatus(status)
        if matches!(status.code(), FailedPrecondition | InvalidArgument | OutOfRange | PermissionDenied | ResourceExhausted)
            && !status.message().contains("too many requests"))
}

/// Newer versions of etcd let only root compact.
pub(super) fn compaction_warning(error: &Error) -> Option<&'static str> {
    matches!(error, Error::GRpcStatus(status) if status.code() == Code::PermissionDenied).then_some(
        "etcd does not let this user compact, so its history grows until it turns read-only; start etcd with \
         --auto-compaction-retention=5m",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The codes and texts are those of etcd's `api/v3rpc/rpctypes/error.go`.
    #[test]
    fn a_busy_etcd_is_told_from_a_full_one_and_a_forbidden_compaction_is_named() {
        let [busy, full] = ["too many requests", "mvcc: database space exceeded"]
            .map(|text| Error::from(Status::resource_exhausted(format!("etcdserver: {text}"))));
        assert_eq!([&busy, &full].map(is_refusal), [false, true]);
        assert!(
            Members::new(EtcdConfig::default()).unwrap().explain(&full).to_string().contains("compact and")
        );
        let forbidden = Status::permission_denied("etcdserver: permission denied").into();
        let done = Status::out_of_range("etcdserver: mvcc: required revision has been compacted").into();
        assert_eq!([forbidden, done].map(|error| compaction_warning(&error).is_some()), [true, false]);
    }
}
