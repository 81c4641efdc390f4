//! Finds and loads NCCL or RCCL.

use std::env;

use coord_collective::{LIBRARY_VARIABLE, Library, LibraryError};
use coord_proto::v1::Vendor;

/// Returns the library's name and the result of loading it, or `None` if there is none to try, as on Windows.
pub fn open(vendor: Vendor) -> Option<(&'static str, Result<Library, LibraryError>)> {
    // The ROCm wheel ships `librccl.so`. Asking for the versioned name first could load another ROCm's copy.
    let (kind, defaults) = match vendor {
        _ if !coord_platform::IS_UNIX => ("nccl", &[][..]),
        Vendor::Amd => ("rccl", &["librccl.so", "librccl.so.1"][..]),
        Vendor::Nvidia => ("nccl", &["libnccl.so.2"][..]),
        _ => ("nccl", &[][..]),
    };
    let names = match env::var_os(LIBRARY_VARIABLE) {
        Some(name) if name == "off" => return None,
        Some(name) => vec![name],
        None => defaults.iter().map(Into::into).collect(),
    };
    let (first, others) = names.split_first()?;
    Some((
        kind,
        others.iter().fold(Library::open(first), |opened, name| opened.or_else(|_| Library::open(name))),
    ))
}
