//! The NCCL or RCCL that a trainer can use.

use std::env;

use coord_collective::{LIBRARY_VARIABLE, Library};
use coord_proto::v1::Vendor;

/// With its kind. `None` if there is none to try, and an error if it does not load.
pub fn open(vendor: Vendor) -> Option<(&'static str, Result<Library, String>)> {
    let (kind, usual) =
        if vendor == Vendor::Amd { ("rccl", "librccl.so.1") } else { ("nccl", "libnccl.so.2") };
    let name = env::var_os(LIBRARY_VARIABLE).or((vendor != Vendor::Cpu).then(|| usual.into()))?;
    (name != "off").then(|| (kind, Library::open(&name)))
}
