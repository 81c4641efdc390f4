//! tch reports libtorch's errors by panicking. Running out of memory is one of them, and is routine.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow};

thread_local!(static ATTEMPTS: Cell<u32> = const { Cell::new(0) });

/// Keeps the panics that [`attempt`] turns into errors off the terminal.
pub fn silence_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if ATTEMPTS.get() == 0 {
            report(panic);
        }
    }));
}

/// Runs tensor code, and returns libtorch's complaint as an error.
pub fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    ATTEMPTS.set(ATTEMPTS.get() + 1);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    ATTEMPTS.set(ATTEMPTS.get() - 1);
    outcome.unwrap_or_else(|panic| Err(anyhow!(first_line(&*panic))))
}

fn first_line(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("an unknown error");
    // What `unwrap` makes of a `TchError`, with libtorch's stack trace after the first line.
    let message = text.split_once("Torch(\"").map_or(text, |(_, message)| message.trim_end_matches("\")"));
    message.split("\\n").next().unwrap_or(message).to_owned()
}

pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    // The allocators' words, then those of cuBLAS, cuDNN, MIOpen and oneDNN for their own workspaces.
    const SIGNS: [&str; 7] = [
        "out of memory",
        "can't allocate memory",
        "alloc_failed",
        "allocation_failed",
        "allocfailed",
        "unable to find an engine",
        "could not create a primitive",
    ];
    let text = format!("{error:#}").to_lowercase();
    SIGNS.iter().any(|sign| text.contains(sign))
}
