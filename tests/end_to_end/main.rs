//! End-to-end tests of the real programs, as separate processes that communicate only over loopback.
#![allow(clippy::unwrap_used)]

mod access;
mod agreement;
mod bad_input;
mod captioning;
mod choosing;
mod compatibility;
mod continuing;
mod damage;
mod datasets;
mod devices;
mod downloads;
mod drafts;
mod failover;
mod flow;
mod gpu;
mod housekeeping;
mod learning;
mod lifecycle;
mod manual;
mod membership;
mod messages;
mod methods;
mod networks;
mod overlap;
mod phases;
mod quarantine;
mod recipes;
mod renting;
mod repeating;
mod results;
mod resuming;
mod root;
mod stand_in;
mod storage;
mod support;
