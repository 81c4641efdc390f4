//! Chooses the libtorch build that a device needs, installs it from PyTorch's wheels, and locates it.
//!
//! May import: download, platform.

mod catalog;
mod install;
mod locate;
mod wheels;

pub use catalog::{Build, Hardware, LIBTORCH_VERSION, Unsupported};
pub use install::{InstallError, install};
pub use locate::{Runtime, RuntimeError, Runtimes};
