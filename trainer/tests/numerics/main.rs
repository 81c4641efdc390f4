//! Compares the trainer's numerics with diffusers, PEFT and PyTorch, and with its own unoptimised path.
#![allow(clippy::unwrap_used)]

mod adapters;
mod buckets;
mod case;
mod engine;
mod flow;
mod memory_plans;
mod outputs;
mod parity;
mod quantized;
mod stand_in;
mod trajectories;
