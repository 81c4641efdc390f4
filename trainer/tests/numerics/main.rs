//! The trainer's numbers against diffusers, PEFT and PyTorch, and against its own plainest path.
#![allow(clippy::unwrap_used)]

mod case;
mod courses;
mod learner;
mod outputs;
mod parity;
mod savers;
mod stand_in;
