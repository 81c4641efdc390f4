//! Reads the token that the command line names, and connects with it.

use std::{env, fs};

use anyhow::{Context, anyhow};
use coord_proto::{ConnectError, Connection, Token};

use crate::arguments::Access;
use crate::failure::{Failure, Outcome};

const VARIABLE: &str = "COORD_TOKEN";

impl Access {
    pub fn has_token(&self) -> bool {
        self.token_file.is_some() || env::var_os(VARIABLE).is_some()
    }

    /// Reads the token. If none was given, the error suggests `suggested_file` from the coordinator's data
    /// folder.
    pub fn token(&self, suggested_file: &str) -> Outcome<Token> {
        let mut token = self.read(suggested_file).map_err(Failure::bad_input)?;
        if let Some(server) = &self.server {
            token.addresses = vec![server.clone()];
        }
        Ok(token)
    }

    fn read(&self, suggested_file: &str) -> anyhow::Result<Token> {
        let (source, text) = match (&self.token_file, env::var(VARIABLE)) {
            (Some(path), _) => {
                let bytes = fs::read(path)
                    .with_context(|| format!("cannot read the token file {}", path.display()))?;
                (path.display().to_string(), String::from_utf8_lossy(&bytes).into_owned())
            }
            (None, Ok(text)) => (VARIABLE.to_owned(), text),
            (None, Err(_)) => {
                return Err(anyhow!(
                    "no token was given. Pass --token-file with the {suggested_file} from the coordinator's data \
                     folder, or put its text in {VARIABLE}; `coord run` trains without a coordinator"
                ));
            }
        };
        text.parse().with_context(|| format!("the token in {source} cannot be used"))
    }

    pub async fn connect(&self) -> Outcome<Connection> {
        coord_proto::connect(&self.token("admin.token")?).await.map_err(|error| match error {
            ConnectError::BadAddress(_) | ConnectError::Unusable => Failure::bad_input(error),
            _ => error.into(),
        })
    }
}
