//! The console, and the machine's sleep.

use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};

use windows::Win32::System::Console::{
    ENABLE_VIRTUAL_TERMINAL_PROCESSING, GetConsoleMode, GetConsoleProcessList, SetConsoleMode,
};
use windows::Win32::System::Power::{PowerCreateRequest, PowerRequestSystemRequired, PowerSetRequest};
use windows::Win32::System::Threading::{
    POWER_REQUEST_CONTEXT_SIMPLE_STRING, REASON_CONTEXT, REASON_CONTEXT_0,
};
use windows::core::PWSTR;

use super::handle;

/// A power request, which ends when its handle is closed. The display may still turn off. `powercfg /requests` shows it.
#[must_use]
pub struct StayAwake {
    _request: Option<OwnedHandle>,
}

impl StayAwake {
    pub fn begin(reason: &str) -> Self {
        let mut text = Vec::from_iter(reason.encode_utf16().chain([0]));
        let context = REASON_CONTEXT {
            Version: 0,
            Flags: POWER_REQUEST_CONTEXT_SIMPLE_STRING,
            Reason: REASON_CONTEXT_0 { SimpleReasonString: PWSTR(text.as_mut_ptr()) },
        };
        // SAFETY: the text ends in a zero and outlives the call. The new handle has no other owner.
        let request =
            unsafe { PowerCreateRequest(&context).map(|request| OwnedHandle::from_raw_handle(request.0)) }
                .ok();
        let is_set = |request: &OwnedHandle| {
            // SAFETY: the handle is a power request's.
            unsafe { PowerSetRequest(handle(request), PowerRequestSystemRequired) }.is_ok()
        };
        Self { _request: request.filter(is_set) }
    }
}

/// The classic console prints escape sequences as text unless it is told otherwise. Rust writes to it in UTF-16, so its code
/// page does not matter.
pub fn enable_colours() -> bool {
    let (console, mut mode) = (handle(&io::stderr()), Default::default());
    // SAFETY: both calls fail on a handle that is no console's.
    unsafe {
        GetConsoleMode(console, &mut mode)
            .and_then(|()| SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING))
    }
    .is_ok()
}

/// A shell shares its console with the programs that it starts.
pub fn was_double_clicked() -> bool {
    // SAFETY: it writes no more ids than the slice holds.
    io::IsTerminal::is_terminal(&io::stderr()) && unsafe { GetConsoleProcessList(&mut [0; 2]) } == 1
}
