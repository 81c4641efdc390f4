//! The real programs, as separate processes that share nothing but loopback.
#![allow(clippy::unwrap_used)]

mod agreement;
mod bad_input;
mod devices;
mod downloads;
mod faults;
mod gpu;
mod learning;
mod lifecycle;
mod support;
