//! The cluster's certificates, and who may call what.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use coord_blobs::Digest;
use coord_collective::Authority;
use coord_proto::{COORDINATOR_NAME, Fingerprint};
use prost::Message;
use tonic::service::Interceptor;
use tonic::{Request, Status};

use crate::lock;
use crate::store::{Batch, Store, key};

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
#[repr(i32)]
pub enum Role {
    /// Holds a job's ticket, for as long as one run lasts.
    Trainer = 0,
    Agent = 1,
    User = 2,
    Admin = 3,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Trainer => "trainer",
            Self::Agent => "agent",
            Self::User => "user",
            Self::Admin => "admin",
        }
    }
}

#[derive(Message)]
struct TokenRecord {
    #[prost(enumeration = "Role", tag = "1")]
    role: i32,
}

/// Made at the first start. Every token pins it, so it can never be made again.
#[derive(Message)]
#[prost(skip_debug)]
pub struct Identity {
    #[prost(bytes = "vec", tag = "1")]
    authority_der: Vec<u8>,
    #[prost(string, tag = "2")]
    authority_key_pem: String,
    /// The coordinator's certificate, then the authority's.
    #[prost(string, tag = "3")]
    chain_pem: String,
    #[prost(string, tag = "4")]
    key_pem: String,
}

impl Identity {
    pub async fn load_or_make(store: &Store) -> Result<Self> {
        if let Some(identity) = store.get(key::IDENTITY).await? {
            return Ok(identity);
        }
        let authority = Authority::new("coord cluster")?;
        let (certificate, key) = authority.certify(COORDINATOR_NAME)?;
        let identity = Self {
            authority_der: authority.0.der().to_vec(),
            authority_key_pem: authority.0.key().serialize_pem(),
            chain_pem: certificate.pem() + &authority.0.pem(),
            key_pem: key.serialize_pem(),
        };
        store.write(Batch::default().put(key::IDENTITY, &identity)).await?;
        Ok(identity)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.authority_der)
    }

    pub fn for_tls(&self) -> tonic::transport::Identity {
        tonic::transport::Identity::from_pem(&self.chain_pem, &self.key_pem)
    }
}

/// The hash of the secret that a call came with, and its role.
#[derive(Clone, Copy)]
pub struct Caller(pub Digest, pub Role);

/// The secrets that are good now, by their hashes. Secrets themselves are never kept.
#[derive(Clone, Default)]
pub struct Secrets(Arc<Mutex<HashMap<Digest, Role>>>);

pub fn new_secret() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

impl Secrets {
    pub async fn load(store: &Store) -> Result<Self> {
        let mut roles = HashMap::new();
        for (name, record) in store.scan::<TokenRecord>(key::TOKENS, key::TOKENS).await? {
            roles.insert(name.trim_start_matches(key::TOKENS).parse()?, record.role());
        }
        Ok(Self(Arc::new(Mutex::new(roles))))
    }

    pub fn role_of(&self, secret: &str) -> Option<Role> {
        lock(&self.0).get(&Digest::of(secret)).copied()
    }

    pub async fn create(&self, store: &Store, role: Role) -> Result<String> {
        let secret = new_secret();
        let hash = Digest::of(&secret);
        store.write(Batch::default().put(key::token(&hash), &TokenRecord { role: role.into() })).await?;
        lock(&self.0).insert(hash, role);
        Ok(secret)
    }

    /// A secret that is good until it is dropped.
    pub fn lend(&self, role: Role) -> LentSecret {
        self.lend_known(new_secret(), role)
    }

    pub fn lend_known(&self, secret: String, role: Role) -> LentSecret {
        lock(&self.0).insert(Digest::of(&secret), role);
        LentSecret { secret, secrets: self.clone() }
    }

    /// Lets through only calls whose secret has one of `roles`.
    pub fn admitting(&self, roles: &'static [Role]) -> impl Interceptor + Clone + use<> {
        let secrets = self.clone();
        move |mut request: Request<()>| {
            let secret = coord_proto::bearer(request.metadata());
            match secrets.role_of(secret) {
                None => Err(Status::unauthenticated(
                    "the coordinator does not know this token; copy admin.token or agent.token from \
                     its data folder",
                )),
                Some(role) if !roles.contains(&role) => Err(Status::permission_denied(format!(
                    "this token's role is {}, and that takes the role {}; use {1}.token",
                    role.name(),
                    roles[0].name()
                ))),
                Some(role) => {
                    let caller = Caller(Digest::of(secret), role);
                    request.extensions_mut().insert(caller);
                    Ok(request)
                }
            }
        }
    }
}

pub struct LentSecret {
    pub secret: String,
    secrets: Secrets,
}

impl Drop for LentSecret {
    fn drop(&mut self) {
        lock(&self.secrets.0).remove(&Digest::of(&self.secret));
    }
}
