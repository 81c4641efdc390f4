//! Which build of libtorch a device needs, how it is installed from PyTorch's wheels, and where it is.

mod catalog;
mod install;
mod locate;
mod wheels;

pub use catalog::{BUILDS, Build, Hardware, LIBTORCH_VERSION, Unsupported};
pub use install::{InstallError, install};
pub use locate::{Runtime, RuntimeError, Runtimes};
