//! The checks that any card must pass: `make test-gpu DEVICE=nvidia:0`. `make test` runs them on the stand-in
//! card, and the GPU kit carries them to a real one.

mod matrix;
mod memory;
mod training;

use std::sync::{PoisonError, RwLock};

/// A test that fills the card, or needs all of its memory, takes this lock exclusively.
static CARD: RwLock<()> = RwLock::new(());

pub struct Card {
    /// The option that selects the card, such as `--device nvidia:0`.
    pub option: String,
    _lock: Box<dyn std::any::Any>,
}

impl Card {
    pub fn shared() -> Self {
        Self::with_lock(Box::new(CARD.read().unwrap_or_else(PoisonError::into_inner)))
    }

    pub fn exclusive() -> Self {
        Self::with_lock(Box::new(CARD.write().unwrap_or_else(PoisonError::into_inner)))
    }

    fn with_lock(lock: Box<dyn std::any::Any>) -> Self {
        let device = std::env::var("COORD_TEST_DEVICE").expect("name a card: make test-gpu DEVICE=nvidia:0");
        Self { option: format!("--device {device}"), _lock: lock }
    }
}
