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

/// Whether the error means that memory ran out. GPU libraries report a failed allocation of their own in words
/// that they also use for other faults, so those count only if `is_card_full`.
pub(super) fn is_out_of_memory(error: &anyhow::Error, is_card_full: impl FnOnce() -> bool) -> bool {
    // The allocators' words, then those of cuBLAS, cuDNN, MIOpen and oneDNN for their own workspaces.
    const CERTAIN: [&str; 6] = [
        "out of memory",
        "can't allocate memory",
        "alloc_failed",
        "allocation_failed",
        "allocfailed",
        "could not create a primitive",
    ];
    const POSSIBLE: [&str; 7] = [
        "blas_status_not_initialized",
        "blas_status_internal_error",
        "cudnn_status_not_initialized",
        "cudnn_status_internal_error",
        "miopenstatusunknownerror",
        "mha_graph",
        "unable to find an engine",
    ];
    let text = format!("{error:#}").to_lowercase();
    let mentions = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
    mentions(&CERTAIN) || mentions(&POSSIBLE) && is_card_full()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_librarys_vague_error_means_memory_only_on_a_full_card() {
        let verdicts =
            |text: &str| [true, false].map(|is_full| is_out_of_memory(&anyhow!("{text}"), || is_full));
        assert_eq!(verdicts("HIP out of memory. Tried to allocate 20.00 MiB"), [true, true]);
        assert_eq!(verdicts("CUDA error: an illegal memory access was encountered"), [false, false]);
        for text in [
            "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
            "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
            "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
            "miopenStatusUnknownError",
            "Expected mha_graph.execute(handle, variant_pack, workspace_ptr.get()).is_good() to be true",
            "GET was unable to find an engine to execute this computation",
        ] {
            assert_eq!(verdicts(text), [true, false], "{text}");
        }
    }
}
