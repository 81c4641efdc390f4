//! Publishes the default tokens in files and Kubernetes Secrets.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_proto::{Fingerprint, Token};
use futures::future::OptionFuture;

use crate::access::Role;
use crate::cluster::Cluster;
use crate::kubernetes::Secret;

/// `admin.token` and `agent.token` in a coordinator's data folder.
#[derive(Clone)]
pub struct TokenFiles {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) authority: Fingerprint,
    pub(crate) data_dir: PathBuf,
    /// The URL that sign-in links start with.
    pub(crate) dashboard: String,
    /// The name prefix of two Kubernetes Secrets that hold the tokens too.
    pub(crate) secret_prefix: Option<String>,
}

impl TokenFiles {
    pub(crate) fn token(&self, secret: String) -> Token {
        Token { addresses: self.cluster.addresses.borrow().clone(), authority: self.authority, secret }
    }

    /// Writes both tokens with the current addresses. Each keeps its secret if that is still valid.
    pub async fn write(&self) -> Result<()> {
        let Cluster { secrets, store, .. } = &*self.cluster;
        for (role, purpose) in [(Role::Agent, "coord agent"), (Role::Admin, "coord submit")] {
            let path = self.data_dir.join(format!("{}.token", role.name()));
            let in_file = fs::read_to_string(&path).unwrap_or_default();
            let secret =
                self.secret_prefix.as_ref().map(|prefix| Secret(format!("{prefix}-{}", role.name())));
            let published =
                OptionFuture::from(secret.as_ref().map(Secret::read)).await.transpose()?.unwrap_or_default();
            let is_good =
                |token: &Token| secrets.caller(&token.secret).is_some_and(|caller| caller.role == role);
            let token =
                match [&published, &in_file].into_iter().filter_map(|text| text.parse().ok()).find(is_good) {
                    Some(token) => self.token(token.secret).reveal(),
                    None => self.token(secrets.create(store, role, role.name()).await?.0).reveal(),
                };
            if in_file.trim() != token {
                write_private(&path, &token).with_context(|| format!("cannot write {}", path.display()))?;
            }
            if let Some(secret) = secret.filter(|_| published != token) {
                secret.write(&token).await?;
            }
            tracing::info!("the token for `{purpose}` is in {}", path.display());
        }
        Ok(())
    }
}

/// Replaces a file with one that only its owner may read.
pub fn write_private(path: &Path, line: &str) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new().make_in(folder, coord_platform::create_private)?;
    writeln!(file, "{line}")?;
    file.as_file().sync_all()?;
    coord_platform::replace(file.into_temp_path(), path)
}
