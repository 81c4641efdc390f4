//! CUDA and HIP graphs, through libtorch's `at::cuda::CUDAGraph`. That class is in the GPU back end, which the trainer does
//! not link, so its methods are found by their mangled names.

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use coord_proto::v1::Vendor;

use super::shim::outcome;
use super::{Stream, backend, catch_panic};

type Method = *const c_void;

unsafe extern "C" {
    fn coord_graph_construct(method: Method, graph: *mut c_void) -> *mut c_char;
    fn coord_graph_begin(method: Method, graph: *mut c_void, pool: u64) -> *mut c_char;
    fn coord_graph_call(method: Method, graph: *mut c_void) -> *mut c_char;
}

thread_local! {
    static IS_CAPTURING: Cell<bool> = const { Cell::new(false) };
    /// The default stream cannot capture. All captures use this one, since libtorch reuses memory only within a stream,
    /// and keeps a BLAS workspace for each stream until the process ends.
    static STREAM: RefCell<ManuallyDrop<Stream>> = RefCell::new(ManuallyDrop::new(Stream::separate()));
}

pub(super) fn is_capturing() -> bool {
    IS_CAPTURING.get()
}

#[derive(Clone, Copy)]
pub struct GraphMethods {
    construct: Method,
    begin: Method,
    end: Method,
    replay: Method,
    destroy: Method,
}

impl GraphMethods {
    pub fn of(vendor: Vendor) -> Result<Self> {
        // Microsoft's compiler mangles names, and passes these arguments, in another way.
        ensure!(coord_platform::IS_UNIX, "coord has no graphs on Windows");
        let library = backend::load_library(vendor)?;
        let mode = if vendor == Vendor::Amd { "20hipStreamCaptureMode" } else { "21cudaStreamCaptureMode" };
        // SAFETY: only the address is read here.
        let method = |name: &str| unsafe {
            library.get::<Method>(format!("_ZN2at4cuda9CUDAGraph{name}").as_bytes()).map(|symbol| *symbol)
        };
        Ok(Self {
            construct: method("C1Eb")?,
            begin: method(&format!("13capture_beginESt4pairIyyE{mode}"))?,
            end: method("11capture_endEv")?,
            replay: method("6replayEv")?,
            destroy: method("D1Ev")?,
        })
    }
}

/// Room for a `CUDAGraph`, which takes under 200 bytes in libtorch 2.11.
#[repr(align(64))]
struct Object {
    _bytes: [u8; 1024],
}

/// Captures graphs that share one pool of memory. They must be replayed one at a time, and no tensor that is made during
/// a capture may outlive it.
pub struct GraphPool {
    methods: GraphMethods,
    id: u64,
}

/// A recorded sequence of kernels. It keeps the addresses of the tensors that they use, but not the tensors alive.
pub struct Graph {
    methods: GraphMethods,
    object: *mut c_void,
}

impl GraphPool {
    pub fn new(vendor: Vendor) -> Result<Self> {
        // An id cannot be used again once its last graph is gone. libtorch numbers its own pools from 1.
        static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 32);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self { methods: GraphMethods::of(vendor)?, id })
    }

    /// Records the kernels that `work` launches, and runs none of them. After an error the pool must not be used again.
    pub fn capture(&mut self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (methods, object) = (self.methods, Box::into_raw(Box::new(Object { _bytes: [0; _] })).cast());
        // libtorch cannot clean up after a capture that the driver has refused, so such a graph is never destroyed.
        let graph = ManuallyDrop::new(Graph { methods, object });
        catch_panic(|| {
            STREAM.with_borrow_mut(|stream| stream.exchange());
            Ok(())
        })?;
        // SAFETY: each method has the signature that its shim declares, and the object is constructed first.
        let captured = unsafe {
            let begun = outcome(coord_graph_construct(methods.construct, object))
                .and_then(|()| outcome(coord_graph_begin(methods.begin, object, self.id)));
            begun.map(|()| {
                IS_CAPTURING.set(true);
                let worked = catch_panic(work);
                IS_CAPTURING.set(false);
                (worked, outcome(coord_graph_call(methods.end, object)))
            })
        };
        STREAM.with_borrow_mut(|stream| stream.exchange());
        catch_panic(|| {
            let (worked, ended) = captured?;
            let graph = ended.map(|()| ManuallyDrop::into_inner(graph));
            worked?;
            Ok(graph?)
        })
    }
}

impl Graph {
    /// Queues the kernels in the compute stream.
    pub fn replay(&self) -> Result<()> {
        // SAFETY: the object is a captured graph. Stale addresses in it are on the GPU, and cannot harm the host's memory.
        Ok(outcome(unsafe { coord_graph_call(self.methods.replay, self.object) })?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the object is a graph, in memory from `Box`, and is not used again. The driver lets a replay end first.
        unsafe {
            let _ = outcome(coord_graph_call(self.methods.destroy, self.object));
            drop(Box::from_raw(self.object.cast::<Object>()));
        }
    }
}
