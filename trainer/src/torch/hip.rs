//! Loads ROCm's runtime on Windows, and asks it for its cards.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use libloading::Library;

/// Loads libraries for the life of the process, so that libtorch gets these and no others of the same names.
pub fn preload(paths: &[PathBuf]) -> Result<&'static [Library]> {
    let load = |path: &PathBuf| {
        // SAFETY: they are the libraries that this libtorch was built with, and are never unloaded.
        unsafe { Library::new(path) }.with_context(|| format!("cannot load {}", path.display()))
    };
    Ok(paths.iter().map(load).collect::<Result<Vec<_>>>()?.leak())
}

pub fn card_names(preloaded: &[Library]) -> Result<Vec<String>> {
    type GetCount = unsafe extern "C" fn(&mut c_int) -> c_int;
    type GetName = unsafe extern "C" fn(*mut c_char, c_int, c_int) -> c_int;
    // SAFETY: these are the types in hip_runtime_api.h.
    let functions = |library: &Library| unsafe {
        Some((
            *library.get::<GetCount>(b"hipGetDeviceCount").ok()?,
            *library.get::<GetName>(b"hipDeviceGetName").ok()?,
        ))
    };
    let (get_count, get_name) = preloaded
        .iter()
        .find_map(functions)
        .context("this libtorch has no ROCm beside it; run `coord setup`")?;
    let name = |device| {
        let mut name = [0u8; 256];
        // SAFETY: the call gets less than the buffer's size, so its last byte stays zero.
        let status = unsafe { get_name(name.as_mut_ptr().cast(), name.len() as c_int - 1, device) };
        ensure!(status == 0, "ROCm cannot name its card {device} (error {status})");
        Ok(CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned())
    };
    let mut count = 0;
    // SAFETY: it only writes the count. It fails if there is no card.
    let has_cards = unsafe { get_count(&mut count) } == 0;
    (0..if has_cards { count } else { 0 }).map(name).collect()
}
