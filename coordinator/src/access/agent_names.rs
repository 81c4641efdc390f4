//! Which token may use which agent name. Jobs choose the machines that they trust by name, so a name belongs
//! to the token that is named like it or, if there is none, to the token that used it first.
//!
//! The owner is recorded by the token's name. A replacement token of that name therefore inherits its agents,
//! and revoking a token does not free its names for the others.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;
use coord_proto::v1::TokenInfo;
use tonic::Status;

use super::{Caller, Role};
use crate::lock;
use crate::store::{Batch, Store, key};

/// A token's further names are not recorded, so that it cannot fill the store.
const MAX_NAMES_PER_TOKEN: usize = 10_000;

/// The name of the owning token, by agent name.
pub struct AgentNames(Mutex<HashMap<String, String>>);

impl AgentNames {
    pub async fn load(store: &Store) -> Result<Self> {
        let records = store.scan::<String>(key::AGENTS, key::AGENTS).await?;
        let owners = records.into_iter().map(|(name, owner)| (name[key::AGENTS.len()..].to_owned(), owner));
        Ok(Self(Mutex::new(owners.collect())))
    }

    /// Fails if the name belongs to another token, and otherwise makes it the caller's.
    pub fn claim(
        &self,
        agent: &str,
        caller: &Caller,
        tokens: &[TokenInfo],
        store: &Store,
    ) -> Result<(), Status> {
        if caller.role == Role::Admin {
            return Ok(());
        }
        let mut owners = lock(&self.0);
        let has_namesake = tokens.iter().any(|token| token.name == agent && token.role == Role::Agent.name());
        let owner = if has_namesake { Some(agent) } else { owners.get(agent).map(String::as_str) };
        if owner.is_some_and(|owner| *owner != *caller.name) {
            return Err(Status::permission_denied(format!(
                "the agent name {agent} belongs to another token; choose another --name, or use the token \
                 that `coord token create {agent} --role agent` makes"
            )));
        }
        let is_own = |owner: &&String| ***owner == *caller.name;
        if owners.get(agent).filter(is_own).is_none()
            && owners.values().filter(is_own).count() < MAX_NAMES_PER_TOKEN
        {
            owners.insert(agent.into(), caller.name.to_string());
            // The agent does not wait, since it must be able to reconnect while the store is full.
            store.write_unawaited(Batch::default().put(key::agent(agent), &owners[agent]));
        }
        Ok(())
    }
}
