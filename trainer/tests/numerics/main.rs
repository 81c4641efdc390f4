//! The trainer's numbers against diffusers, PEFT and PyTorch, and against its own plainest path.
#![allow(clippy::unwrap_used)]

mod case;
mod courses;
mod engine;
mod memory_plans;
mod outputs;
mod parity;
mod stand_in;
