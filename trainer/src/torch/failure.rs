//! tch reports libtorch's errors by panicking. Running out of memory is one of them, and is routine. Any other
//! panic is a bug in coord.

use std::any::Any;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow};
use tch::TchError;

thread_local! {
    static CATCH_DEPTH: Cell<u32> = const { Cell::new(0) };
    /// The file and line of this thread's latest panic, which its payload does not carry.
    static LOCATION: Cell<Option<String>> = const { Cell::new(None) };
    /// Why a callback from libtorch failed. libtorch's own error only says that it did.
    static CALLBACK_ERROR: Cell<Option<anyhow::Error>> = const { Cell::new(None) };
}

/// A panic that did not come from libtorch. No device is at fault, and it would occur on any other too.
#[derive(Debug, thiserror::Error)]
#[error("this is a bug in coord, not a fault of the device; please report it: {0}")]
pub struct Bug(String);

/// Keeps the panics that [`catch_panic`] turns into errors off the terminal.
pub fn silence_panics() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        LOCATION.set(panic.location().map(ToString::to_string));
        if CATCH_DEPTH.get() == 0 {
            report(panic);
        }
    }));
}

/// Runs tensor code. A panic becomes an error: libtorch's own message, or else a [`Bug`].
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    CATCH_DEPTH.set(CATCH_DEPTH.get() + 1);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    CATCH_DEPTH.set(CATCH_DEPTH.get() - 1);
    let outcome = outcome
        .unwrap_or_else(|panic| Err(panic.downcast().map_or_else(|panic| as_error(&*panic), |own| *own)));
    outcome.map_err(|error| CALLBACK_ERROR.take().unwrap_or_else(|| without_stack_trace(error)))
}

/// Fails from within tensor code, which has no `Result`. [`catch_panic`] returns this error.
pub fn raise(error: anyhow::Error) -> ! {
    panic::resume_unwind(Box::new(error))
}

/// Runs a callback, which may not unwind into libtorch, and returns whether it succeeded.
pub(super) fn catch_for_libtorch(work: impl FnOnce()) -> bool {
    let outcome = catch_panic(|| {
        work();
        Ok(())
    });
    outcome.map_err(|error| CALLBACK_ERROR.set(Some(error))).is_ok()
}

/// tch's `f_` functions return libtorch's message with its stack trace, which follows the first line.
fn without_stack_trace(mut error: anyhow::Error) -> anyhow::Error {
    if let Some(TchError::Torch(message)) = error.downcast_mut() {
        message.truncate(message.find('\n').unwrap_or(message.len()));
    }
    error
}

fn as_error(panic: &(dyn Any + Send)) -> anyhow::Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    let (text, location) = (text.unwrap_or("a panic without a message"), LOCATION.take());
    // This is how `unwrap` prints a `TchError::Torch`. libtorch's stack trace follows the first line.
    match text.split_once("Torch(\"") {
        Some((_, message)) => {
            anyhow!("{}", message.trim_end_matches("\")").split("\\n").next().unwrap_or(message))
        }
        None => Bug(location.map_or_else(|| text.into(), |location| format!("{text}, at {location}"))).into(),
    }
}

/// Whether the error means that memory ran out. GPU libraries report their own failed allocations with messages that
/// they also use for other faults, so those count only if `is_gpu_full`.
pub(super) fn is_out_of_memory(error: &anyhow::Error, is_gpu_full: impl FnOnce() -> bool) -> bool {
    // The allocators' messages, then those of cuBLAS, cuDNN, MIOpen and oneDNN for their own workspaces.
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
    mentions(&CERTAIN) || mentions(&POSSIBLE) && is_gpu_full()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_panic_from_libtorch_is_not_a_bug() {
        let [two, three] = [2, 3].map(|length| tch::Tensor::ones([length], tch::kind::FLOAT_CPU));
        let error = catch_panic(|| Ok(&two + &three)).unwrap_err();
        assert!(!error.is::<Bug>() && error.to_string().starts_with("The size of tensor a (2)"), "{error}");

        let error = catch_panic(|| Ok(two.size()[1])).unwrap_err().context("cannot take a step");
        assert!(error.is::<Bug>() && format!("{error:#}").contains("index out of bounds"), "{error:#}");
    }

    #[test]
    fn a_returned_libtorch_error_loses_its_stack_trace() {
        let [two, three] = [2, 3].map(|length| tch::Tensor::ones([length], tch::kind::FLOAT_CPU));
        let add = || two.f_add(&three).map_err(|error| anyhow!(error).context("cannot add"));
        let [whole, short] = [add(), catch_panic(add)].map(|sum| format!("{:#}", sum.unwrap_err()));
        assert!(whole.contains("frame #"), "{whole}");
        assert_eq!(Some(short.as_str()), whole.lines().next());
    }

    #[test]
    fn an_ambiguous_library_error_means_out_of_memory_only_on_a_full_gpu() {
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
