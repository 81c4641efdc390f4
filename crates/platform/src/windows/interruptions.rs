//! Ctrl-C, Ctrl-Break, closing the console's window, logging off and shutting down.

use std::sync::Once;
use std::{io, thread};

use tokio::signal::windows::{CtrlBreak, CtrlC, CtrlClose, ctrl_break, ctrl_c, ctrl_close};
use tokio::sync::Notify;
use windows::Win32::Foundation::{HWND, LPARAM, LRESULT, WPARAM};
use windows::Win32::System::Shutdown::ShutdownBlockReasonCreate;
use windows::Win32::System::Threading::SetProcessShutdownParameters;
use windows::Win32::UI::WindowsAndMessaging::{
    CreateWindowExW, DefWindowProcW, DispatchMessageW, GetMessageW, MSG, RegisterClassW, WM_ENDSESSION,
    WNDCLASSW,
};
use windows::core::w;

/// The highest level for a program. Windows ends processes from the highest level down, so the trainers outlive this one.
const FIRST_TO_END: u32 = 0x3FF;

static SESSION_ENDS: Notify = Notify::const_new();

pub struct Interruptions(CtrlC, CtrlBreak, CtrlClose);

impl Interruptions {
    pub fn listen() -> io::Result<Self> {
        static WINDOW: Once = Once::new();
        WINDOW.call_once(|| drop(thread::spawn(watch_session)));
        Ok(Self(ctrl_c()?, ctrl_break()?, ctrl_close()?))
    }

    /// Windows ends the process five seconds after its window is closed.
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => (),
            _ = self.1.recv() => (),
            _ = self.2.recv() => (),
            () = SESSION_ENDS.notified() => (),
        }
    }
}

/// A process that has loaded user32.dll gets no console event for a logoff. Only a top-level window is told, so this makes a
/// hidden one (https://learn.microsoft.com/windows/console/setconsolectrlhandler).
fn watch_session() {
    let class =
        WNDCLASSW { lpfnWndProc: Some(handle_message), lpszClassName: w!("coord"), ..Default::default() };
    let mut message = MSG::default();
    // SAFETY: the strings are static, and the window is used only on this thread.
    unsafe {
        let _ = SetProcessShutdownParameters(FIRST_TO_END, 0);
        RegisterClassW(&class);
        let (extra, style) = Default::default();
        let window = CreateWindowExW(
            extra,
            class.lpszClassName,
            w!("coord"),
            style,
            0,
            0,
            0,
            0,
            None,
            None,
            None,
            None,
        );
        while window.is_ok() && GetMessageW(&mut message, None, 0, 0).0 > 0 {
            DispatchMessageW(&message);
        }
    }
}

extern "system" fn handle_message(window: HWND, message: u32, is_ending: WPARAM, detail: LPARAM) -> LRESULT {
    if message != WM_ENDSESSION || is_ending.0 == 0 {
        // SAFETY: these are the arguments that Windows gave.
        return unsafe { DefWindowProcW(window, message, is_ending, detail) };
    }
    // SAFETY: the window belongs to this thread, and the text is static.
    let _ = unsafe { ShutdownBlockReasonCreate(window, w!("coord is saving its jobs' progress.")) };
    SESSION_ENDS.notify_one();
    // Windows may kill the process as soon as this returns.
    loop {
        thread::park();
    }
}
