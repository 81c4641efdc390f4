use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use sha2::{Digest, Sha256};

use crate::Fingerprint;

const PREFIX: &str = "coord1_";
const CHECKSUM_BYTES: usize = 4;

/// All that a client needs: the coordinators' addresses, their authority's fingerprint, and the client's
/// secret.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    /// `host:port`, in the order to try them.
    pub addresses: Vec<String>,
    pub authority: Fingerprint,
    pub secret: String,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("it is not a coord token, which starts with `{PREFIX}`")]
    NotAToken,
    #[error("it is cut short or mistyped; copy it again, whole")]
    Damaged,
}

#[derive(Message)]
struct Fields {
    #[prost(string, repeated, tag = "1")]
    addresses: Vec<String>,
    #[prost(bytes = "vec", tag = "2")]
    authority: Vec<u8>,
    #[prost(string, tag = "3")]
    secret: String,
}

impl Token {
    /// The token's text. Not `Display`, so that it cannot slip into a log.
    pub fn reveal(&self) -> String {
        let fields = Fields {
            addresses: self.addresses.clone(),
            authority: self.authority.0.to_vec(),
            secret: self.secret.clone(),
        };
        let mut bytes = fields.encode_to_vec();
        bytes.extend_from_slice(&Sha256::digest(&bytes)[..CHECKSUM_BYTES]);
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Token {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        // Chat programs and editors wrap long lines and add byte-order marks.
        let text: String = text.chars().filter(|&c| !c.is_whitespace() && c != '\u{feff}').collect();
        let encoded = text.strip_prefix(PREFIX).ok_or(TokenError::NotAToken)?;
        let bytes = URL_SAFE_NO_PAD.decode(encoded).map_err(|_| TokenError::Damaged)?;
        let (body, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>().ok_or(TokenError::Damaged)?;
        if !Sha256::digest(body).starts_with(checksum) {
            return Err(TokenError::Damaged);
        }
        let fields = Fields::decode(body).map_err(|_| TokenError::Damaged)?;
        let authority = Fingerprint(fields.authority.try_into().map_err(|_| TokenError::Damaged)?);
        Ok(Self { addresses: fields.addresses, authority, secret: fields.secret })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> Token {
        Token { addresses: vec!["rig:7460".into()], authority: Fingerprint([7; 32]), secret: "hush".into() }
    }

    #[test]
    fn survives_being_wrapped_over_lines() {
        let text = token().reveal();
        let wrapped = format!("\u{feff}{}\r\n{}\n", &text[..30], &text[30..]);
        assert_eq!(wrapped.parse(), Ok(token()));
    }

    #[test]
    fn every_truncation_is_noticed() {
        let text = token().reveal();
        for length in PREFIX.len()..text.len() {
            assert_eq!(text[..length].parse::<Token>(), Err(TokenError::Damaged));
        }
        assert_eq!("hf_abc".parse::<Token>(), Err(TokenError::NotAToken));
    }

    #[test]
    fn debug_output_hides_the_secret() {
        assert!(!format!("{:?}", token()).contains("hush"));
    }
}
