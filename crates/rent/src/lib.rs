//! Rents GPU machines from Vast.ai and RunPod, and deletes them again.
//!
//! An [`Account`] makes the four calls that are needed of a provider. The [`Ledger`] decides which calls to make. It does
//! no I/O and reads no clock. Times are Unix seconds, and prices are US dollars.
//!
//! May import: download, proto.

mod account;
mod address;
mod call;
mod client;
mod gpus;
mod ledger;
mod offer;
mod rental;
mod review;
mod runpod;
mod vast;
mod world;

pub use account::{Account, AccountError, OwnMachine};
pub use address::reachable_addresses;
pub use call::{CallError, Launch, Machine, Search};
pub use ledger::{Action, Ledger, Outlook, Refusal, Save};
pub use offer::{MachineOffer, Provider};
pub use rental::{Cause, Ending, MAX_UNATTENDED_SECONDS, Rental};
pub use review::reserve_seconds;
pub use world::{Activity, AgentView, JobView, World};
