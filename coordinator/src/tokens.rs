use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_proto::{Fingerprint, Token};

use crate::access::Role;
use crate::cluster::Cluster;

/// `admin.token` and `agent.token` in a coordinator's data folder.
pub struct TokenFiles {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) authority: Fingerprint,
    pub(crate) data_dir: PathBuf,
}

impl TokenFiles {
    pub(crate) fn token(&self, secret: String) -> Token {
        Token { addresses: self.cluster.addresses.borrow().clone(), authority: self.authority, secret }
    }

    /// Writes them with today's addresses. Each keeps the secret that it has.
    pub async fn write(&self) -> Result<()> {
        let Cluster { secrets, store, .. } = &*self.cluster;
        for (role, purpose) in [(Role::Agent, "coord agent"), (Role::Admin, "coord submit")] {
            let path = self.data_dir.join(format!("{}.token", role.name()));
            let written = fs::read_to_string(&path).ok().and_then(|text| text.parse::<Token>().ok());
            let token = match written.as_ref().filter(|token| secrets.role_of(&token.secret) == Some(role)) {
                Some(token) => self.token(token.secret.clone()),
                None => self.token(secrets.create(store, role).await?),
            };
            if written.as_ref() != Some(&token) {
                write_private(&path, &token.reveal())
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
            tracing::info!("the token for `{purpose}` is in {}", path.display());
        }
        Ok(())
    }
}

/// A temporary file is made readable by its owner alone, and stays so when renamed.
fn write_private(path: &Path, line: &str) -> std::io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
    writeln!(file, "{line}")?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
