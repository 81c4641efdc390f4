//! The cluster's certificate authority and the coordinator's TLS certificate.

use anyhow::Result;
use coord_collective::Authority;
use coord_proto::{COORDINATOR_NAME, Fingerprint};
use prost::Message;

use crate::store::{Batch, Store, key};

/// Created at the first start. It can never be replaced, because every token pins the authority's
/// fingerprint.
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
