//! The Rust side of streams.cpp. Like tch's own operations, these fail by panicking.

use std::ffi::{c_char, c_void};
use std::ptr;

use tch::Tensor;
use torch_sys::C_tensor;

use super::operators::check;
use super::shim::outcome;

unsafe extern "C" {
    safe fn coord_stream_new(stream: &mut *mut c_void) -> *mut c_char;
    fn coord_stream_free(stream: *mut c_void);
    fn coord_stream_copy(stream: *mut c_void, to: *const C_tensor, from: *const C_tensor) -> *mut c_char;
    fn coord_stream_native_handle(stream: *mut c_void, handle: &mut *mut c_void) -> *mut c_char;
    fn coord_stream_exchange(stream: *mut c_void) -> *mut c_char;
    fn coord_stream_record(stream: *mut c_void, is_timed: bool, event: &mut *mut c_void) -> *mut c_char;
    fn coord_stream_wait(stream: *mut c_void, event: *mut c_void) -> *mut c_char;
    fn coord_event_synchronize(event: *mut c_void) -> *mut c_char;
    fn coord_event_milliseconds(start: *mut c_void, end: *mut c_void, milliseconds: &mut f64) -> *mut c_char;
    fn coord_event_free(event: *mut c_void);
}

/// A queue of work on the GPU. Work in different streams overlaps, and only events order it.
pub struct Stream(*mut c_void);

/// A point in a stream.
pub struct Event(*mut c_void);

impl Stream {
    /// The stream on which all kernels run.
    pub fn compute() -> Self {
        Self(ptr::null_mut())
    }

    pub fn separate() -> Self {
        let mut stream = ptr::null_mut();
        check(coord_stream_new(&mut stream));
        Self(stream)
    }

    /// Queues a copy between pinned host memory and the GPU. libtorch reuses freed GPU memory as if only the compute
    /// stream had used it, so that one must wait for the copy before the tensor on the GPU is freed.
    pub fn copy(&self, to: &Tensor, from: &Tensor) {
        // SAFETY: the stream and the tensors are live for the call.
        check(unsafe { coord_stream_copy(self.0, to.as_ptr(), from.as_ptr()) });
    }

    /// The end of the work that has been queued so far.
    pub fn record(&self) -> Event {
        self.record_event(false)
    }

    fn record_event(&self, is_timed: bool) -> Event {
        let mut event = ptr::null_mut();
        // SAFETY: the stream is live for the call.
        check(unsafe { coord_stream_record(self.0, is_timed, &mut event) });
        Event(event)
    }

    /// Runs `work`, and waits for what it has queued here. Returns the seconds that this took by the GPU's clock.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> (T, f64) {
        self.record().synchronize();
        let (start, outcome, mut milliseconds) = (self.record_event(true), work(), 0.0);
        let end = self.record_event(true);
        end.synchronize();
        // SAFETY: both events are live for the call.
        check(unsafe { coord_event_milliseconds(start.0, end.0, &mut milliseconds) });
        (outcome, milliseconds / 1000.0)
    }

    /// The `cudaStream_t` or `hipStream_t`.
    pub(super) fn native_handle(&self) -> *mut c_void {
        let mut handle = ptr::null_mut();
        // SAFETY: the stream is live for the call.
        check(unsafe { coord_stream_native_handle(self.0, &mut handle) });
        handle
    }

    /// Swaps a separate stream with the one on which this thread's kernels run.
    pub(super) fn exchange(&mut self) {
        assert!(!self.0.is_null());
        // SAFETY: the stream is live, and not null.
        check(unsafe { coord_stream_exchange(self.0) });
    }

    /// Makes later work in this stream wait for the event. The host does not wait.
    pub fn wait(&self, event: &Event) {
        // SAFETY: both are live for the call.
        check(unsafe { coord_stream_wait(self.0, event.0) });
    }
}

impl Drop for Stream {
    /// Lets the queued copies end before their tensors are freed, even after an error. So declare a stream before them.
    fn drop(&mut self) {
        let mut event = Event(ptr::null_mut());
        // SAFETY: the stream is live until it is freed here, and the event is used only if it was recorded.
        unsafe {
            if !self.0.is_null() && outcome(coord_stream_record(self.0, false, &mut event.0)).is_ok() {
                let _ = outcome(coord_stream_wait(ptr::null_mut(), event.0));
            }
            coord_stream_free(self.0);
        }
    }
}

// SAFETY: an event is a handle that any thread may wait for or destroy.
unsafe impl Send for Event {}

impl Event {
    /// Makes the host wait.
    pub fn synchronize(&self) {
        // SAFETY: the event is live for the call.
        check(unsafe { coord_event_synchronize(self.0) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is ours or null. The driver keeps an event for as long as a stream waits for it.
        unsafe { coord_event_free(self.0) }
    }
}
