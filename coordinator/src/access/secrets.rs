//! The valid secrets. Only their hashes are stored.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use coord_blobs::Digest;
use coord_proto::printable;
use coord_proto::v1::TokenInfo;
use governor::{DefaultDirectRateLimiter, RateLimiter};
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Status};

use super::Role;
use crate::status::internal;
use crate::store::{Batch, Store, key};
use crate::{lock, unix_time};

#[derive(Message)]
struct TokenRecord {
    #[prost(enumeration = "Role", tag = "1")]
    role: i32,
    /// Empty means the role's name.
    #[prost(string, tag = "2")]
    name: String,
    #[prost(uint64, tag = "3")]
    created_at: u64,
}

/// The identity behind one secret.
#[derive(Clone)]
pub struct Caller {
    pub hash: Digest,
    pub role: Role,
    pub name: Arc<str>,
    /// Unix time in seconds; `None` for a temporary secret, and for a rental's.
    created_at: Option<u64>,
    pub revoked: CancellationToken,
    limiter: Option<Arc<DefaultDirectRateLimiter>>,
}

impl Caller {
    fn new(hash: Digest, role: Role, name: &str, created_at: Option<u64>) -> Self {
        let (name, limiter) =
            (if name.is_empty() { role.name() } else { name }, role.quota().map(RateLimiter::direct));
        Self {
            hash,
            role,
            name: name.into(),
            created_at,
            revoked: CancellationToken::new(),
            limiter: limiter.map(Arc::new),
        }
    }

    /// The caller that the authorization middleware attached to a request.
    pub fn of<T>(request: &Request<T>) -> Result<Self, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call has no token"))
    }

    /// Counts one call against the rate limit.
    pub fn is_within_rate(&self) -> bool {
        self.limiter.as_ref().is_none_or(|limiter| limiter.check().is_ok())
    }

    fn info(&self) -> Option<TokenInfo> {
        Some(TokenInfo {
            id: format!("{:.12}", self.hash.to_string()),
            name: self.name.to_string(),
            role: self.role.name().into(),
            created_at: self.created_at?,
        })
    }
}

#[derive(Clone, Default)]
pub struct Secrets {
    callers: Arc<Mutex<HashMap<Digest, Caller>>>,
    /// Held from checking that a name is free until its token exists.
    pub creating: Arc<tokio::sync::Mutex<()>>,
}

pub fn new_secret() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

impl Secrets {
    pub async fn load(store: &Store) -> Result<Self> {
        let secrets = Self::default();
        for (name, record) in store.scan::<TokenRecord>(key::TOKENS, key::TOKENS).await? {
            secrets.insert(Caller::new(
                name.trim_start_matches(key::TOKENS).parse()?,
                record.role(),
                &record.name,
                Some(record.created_at),
            ));
        }
        Ok(secrets)
    }

    fn insert(&self, caller: Caller) {
        lock(&self.callers).insert(caller.hash, caller);
    }

    pub fn caller(&self, secret: &str) -> Option<Caller> {
        lock(&self.callers).get(&Digest::of(secret)).cloned()
    }

    pub async fn create(&self, store: &Store, role: Role, name: &str) -> Result<(String, Option<TokenInfo>)> {
        let (secret, created_at) = (new_secret(), unix_time().as_secs());
        let caller = Caller::new(Digest::of(&secret), role, name, Some(created_at));
        store
            .write(Batch::default().put(
                key::token(&caller.hash),
                &TokenRecord { role: role.into(), name: name.into(), created_at },
            ))
            .await?;
        self.insert(caller.clone());
        Ok((secret, caller.info()))
    }

    pub fn list(&self) -> Vec<TokenInfo> {
        let mut tokens: Vec<_> = lock(&self.callers).values().filter_map(Caller::info).collect();
        tokens.sort_by(|a, b| (a.created_at, &a.name, &a.id).cmp(&(b.created_at, &b.name, &b.id)));
        tokens
    }

    /// `wanted` is an id, or a name that only one token has.
    pub async fn revoke(&self, store: &Store, wanted: &str) -> Result<TokenInfo, Status> {
        let all: Vec<_> = lock(&self.callers)
            .values()
            .filter_map(|caller| Some((caller.clone(), caller.info()?)))
            .collect();
        let (caller, info) =
            match Vec::from_iter(all.iter().filter(|(_, info)| info.id == wanted || info.name == wanted))[..]
            {
                [only] => only,
                [] => {
                    return Err(Status::not_found(format!(
                        "there is no token `{}`; `coord token list` shows them",
                        printable(wanted)
                    )));
                }
                _ => {
                    return Err(Status::invalid_argument(
                        "several tokens have that name; give the id that `coord token list` shows",
                    ));
                }
            };
        if caller.role == Role::Admin
            && all.iter().filter(|(other, _)| other.role == Role::Admin).count() == 1
        {
            return Err(Status::invalid_argument("it is the only admin token; create another first"));
        }
        store.write(Batch::default().delete(key::token(&caller.hash))).await.map_err(internal)?;
        lock(&self.callers).remove(&caller.hash);
        caller.revoked.cancel();
        Ok(info.clone())
    }

    /// Admits a rented machine's agent. The rental's own record has the hash, so the token is not listed.
    pub fn admit_rental(&self, hash: Digest, name: &str) {
        self.insert(Caller::new(hash, Role::Agent, name, None));
    }

    pub fn revoke_rental(&self, hash: &Digest) {
        lock(&self.callers).remove(hash).inspect(|caller| caller.revoked.cancel());
    }

    /// Creates a secret that is not stored, and is valid until it is dropped.
    pub fn create_temporary(&self, role: Role) -> TemporarySecret {
        self.insert_temporary(new_secret(), role, "")
    }

    pub fn insert_temporary(&self, secret: String, role: Role, name: &str) -> TemporarySecret {
        self.insert(Caller::new(Digest::of(&secret), role, name, None));
        TemporarySecret { secret, secrets: self.clone() }
    }
}

pub struct TemporarySecret {
    pub secret: String,
    secrets: Secrets,
}

impl Drop for TemporarySecret {
    fn drop(&mut self) {
        lock(&self.secrets.callers).remove(&Digest::of(&self.secret));
    }
}
