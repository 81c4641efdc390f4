//! Codes that sign a browser in once. A token in a URL would stay in the browser's history.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use coord_blobs::Digest;
use tokio::time::Instant;

use super::{Caller, new_secret};
use crate::lock;

const LIFETIME: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct SignInCodes(Mutex<HashMap<Digest, (Caller, Instant)>>);

impl SignInCodes {
    pub fn create(&self, caller: Caller) -> String {
        let (code, mut codes) = (new_secret(), lock(&self.0));
        codes.retain(|_, (_, created)| created.elapsed() < LIFETIME);
        codes.insert(Digest::of(&code), (caller, Instant::now()));
        code
    }

    pub fn redeem(&self, code: &str) -> Option<Caller> {
        let (caller, created) = lock(&self.0).remove(&Digest::of(code))?;
        (created.elapsed() < LIFETIME).then_some(caller)
    }
}
