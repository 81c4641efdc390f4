#![allow(unsafe_code)]

mod adapters;
mod arguments;
mod children;
mod desktop;
mod files;
mod interruptions;
pub mod own_process;
mod private;

use std::os::windows::io::AsRawHandle;

pub use adapters::adapters;
pub use arguments::arguments;
pub use children::{explain_crash, missing_cpp_library, spawn_supervised};
pub use desktop::{StayAwake, enable_colours, was_double_clicked};
pub use files::*;
pub use interruptions::Interruptions;
pub use private::create_private;
use windows::Win32::Foundation::{HANDLE, WIN32_ERROR};

pub const LIBRARY_PATH: &str = "PATH";
pub const TEMPORARY_FOLDER: &str = "TMP";
pub const DATA_DIR_PREFIX: &str = r"%LOCALAPPDATA%\coord\";
pub const NVML_LIBRARY: &str = "nvml.dll";

fn handle(owner: &impl AsRawHandle) -> HANDLE {
    HANDLE(owner.as_raw_handle())
}

/// The `windows` crate's own conversion keeps the HRESULT, for which `io::Error::kind` says nothing.
fn io_error(error: windows::core::Error) -> std::io::Error {
    std::io::Error::from_raw_os_error(
        WIN32_ERROR::from_error(&error).map_or(error.code().0, |code| code.0 as i32),
    )
}
