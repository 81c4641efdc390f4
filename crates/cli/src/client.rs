//! Reads the token that the command line names, and connects with it.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, anyhow};
use coord_proto::{ConnectError, Connection, Token};

use crate::arguments::Access;
use crate::failure::{Failure, Outcome};

const VARIABLE: &str = "COORD_TOKEN";

/// The file in which `coord login` keeps a token.
pub fn login_file() -> PathBuf {
    coord_platform::data_dir("login.token")
}

impl Access {
    pub fn has_token(&self) -> bool {
        self.names_token() || login_file().exists()
    }

    pub fn names_token(&self) -> bool {
        self.token_file.is_some() || env::var_os(VARIABLE).is_some()
    }

    pub fn token(&self) -> Outcome<Token> {
        let remembered = Some(login_file()).filter(|file| !self.names_token() && file.exists());
        let advice = "admin.token from the coordinator's data folder, or put its text in COORD_TOKEN; `coord login` remembers one";
        self.read(self.token_file.as_ref().or(remembered.as_ref()), advice)
            .map(|token| self.redirect(token))
            .map_err(Failure::bad_input)
    }

    /// An agent never takes the token of `coord login`, which is a user's.
    pub fn agent_token(&self) -> Outcome<Token> {
        let advice = "agent.token from the coordinator's data folder, or put its text in COORD_TOKEN";
        self.read(self.token_file.as_ref(), advice)
            .map(|token| self.redirect(token))
            .map_err(Failure::bad_input)
    }

    pub fn redirect(&self, token: Token) -> Token {
        Token { addresses: self.server.clone().map_or(token.addresses, |server| vec![server]), ..token }
    }

    fn read(&self, file: Option<&PathBuf>, advice: &str) -> anyhow::Result<Token> {
        let (source, text) = match (file, env::var(VARIABLE)) {
            (Some(path), _) => {
                let bytes = fs::read(path)
                    .with_context(|| format!("cannot read the token file {}", path.display()))?;
                (path.display().to_string(), coord_job::decode_text(&bytes).unwrap_or_default())
            }
            (None, Ok(text)) => (VARIABLE.to_owned(), text),
            (None, Err(_)) => {
                return Err(anyhow!(
                    "no token was given. Pass --token-file with the {advice}; `coord run` trains without a coordinator"
                ));
            }
        };
        text.parse().with_context(|| format!("the token in {source} cannot be used"))
    }

    pub async fn connect(&self) -> Outcome<Connection> {
        connect(&self.token()?).await
    }
}

pub async fn connect(token: &Token) -> Outcome<Connection> {
    coord_proto::connect(token).await.map_err(|error| match error {
        ConnectError::BadAddress(_) | ConnectError::Unusable => Failure::bad_input(error),
        _ => error.into(),
    })
}
