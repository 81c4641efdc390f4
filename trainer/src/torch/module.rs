//! Compiles GPU source with NVRTC or hipRTC, and launches its kernels through the driver. The two vendors' functions
//! differ only in name.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{self, null_mut};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coord_proto::v1::Vendor;
use libloading::Library;
use tch::Tensor;

use super::{Stream, raise};

/// libtorch's own link to the compiler and the driver, so it leads to the versions that libtorch was built for.
const LIBRARY: &str = "libcaffe2_nvrtc.so";

type Handle = *mut c_void;
type GetFunction = unsafe extern "C" fn(&mut Handle, Handle, *const c_char) -> c_int;
type Launch = unsafe extern "C" fn(
    Handle,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    Handle,
    *const *const c_void,
    Handle,
) -> c_int;

/// Kernels that are loaded on the GPU until the process ends.
pub struct Module {
    handle: usize,
    get_function: GetFunction,
    launch: Launch,
}

struct Api {
    library: &'static Library,
    is_amd: bool,
}

fn succeeded(status: c_int, action: &str) -> Result<()> {
    ensure!(status == 0, "{action} failed with error {status}");
    Ok(())
}

impl Api {
    /// # Safety
    /// `F` must be the type of both functions.
    unsafe fn function<F: Copy>(&self, cuda: &str, hip: &str) -> Result<F> {
        // SAFETY: the caller gives the type, and the library is never unloaded.
        Ok(*unsafe { self.library.get::<F>(if self.is_amd { hip } else { cuda }.as_bytes()) }?)
    }

    /// hipRTC compiles for the current device unless it is told otherwise, and NVRTC must be told.
    fn architecture(&self) -> Result<Option<CString>> {
        if self.is_amd {
            return Ok(None);
        }
        let mut capability = [0; 2];
        for (value, attribute) in capability.iter_mut().zip([75, 76]) {
            type GetAttribute = unsafe extern "C" fn(&mut c_int, c_int, c_int) -> c_int;
            // SAFETY: this is its type in cuda.h, where 75 and 76 are the compute capability's two numbers.
            let status =
                unsafe { self.function::<GetAttribute>("cuDeviceGetAttribute", "")?(value, attribute, 0) };
            succeeded(status, "asking for the compute capability")?;
        }
        Ok(Some(CString::new(format!("--gpu-architecture=sm_{}{}", capability[0], capability[1]))?))
    }

    /// Reads a program's log or its machine code.
    fn read(&self, program: Handle, cuda: &str, hip: &str) -> Result<Vec<u8>> {
        // SAFETY: these are the types in nvrtc.h and hiprtc.h, and the buffer has the size that the first call gives.
        unsafe {
            let get_size: unsafe extern "C" fn(Handle, &mut usize) -> c_int =
                self.function(&format!("{cuda}Size"), &format!("{hip}Size"))?;
            let get: unsafe extern "C" fn(Handle, *mut u8) -> c_int = self.function(cuda, hip)?;
            let mut size = 0;
            succeeded(get_size(program, &mut size), "reading the compiler's output")?;
            let mut bytes = vec![0; size];
            succeeded(get(program, bytes.as_mut_ptr()), "reading the compiler's output").map(|()| bytes)
        }
    }

    fn compile(&self, source: &str) -> Result<Vec<u8>> {
        type Create =
            unsafe extern "C" fn(&mut Handle, *const c_char, *const c_char, c_int, Handle, Handle) -> c_int;
        type Compile = unsafe extern "C" fn(Handle, c_int, *const *const c_char) -> c_int;
        type Destroy = unsafe extern "C" fn(&mut Handle) -> c_int;
        let (source, architecture, mut program) = (CString::new(source)?, self.architecture()?, null_mut());
        let options = Vec::from_iter(
            [c"--std=c++17"].into_iter().chain(architecture.as_deref()).map(|one| one.as_ptr()),
        );
        // SAFETY: these are the types in nvrtc.h and hiprtc.h, and the strings outlive the program.
        unsafe {
            let create: Create = self.function("nvrtcCreateProgram", "hiprtcCreateProgram")?;
            let compile: Compile = self.function("nvrtcCompileProgram", "hiprtcCompileProgram")?;
            let destroy: Destroy = self.function("nvrtcDestroyProgram", "hiprtcDestroyProgram")?;
            let created =
                create(&mut program, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null_mut(), null_mut());
            succeeded(created, "starting the compiler")?;
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let (log, code) = (
                self.read(program, "nvrtcGetProgramLog", "hiprtcGetProgramLog"),
                self.read(program, "nvrtcGetCUBIN", "hiprtcGetCode"),
            );
            destroy(&mut program);
            if status != 0 {
                let log = log.unwrap_or_default();
                let log = String::from_utf8_lossy(&log);
                bail!(
                    "compiling failed with error {status}: {}",
                    log.lines().find(|line| line.contains("error")).unwrap_or("")
                );
            }
            code
        }
    }
}

impl Module {
    pub fn compile(vendor: Vendor, source: &str) -> Result<Self> {
        // Windows does not look for a function in the libraries that another one links to.
        ensure!(coord_platform::IS_UNIX, "coord has no kernels of its own on Windows");
        // The driver's functions need a context on this thread, which libtorch's first kernel there sets.
        drop(Tensor::f_ones([1], tch::kind::FLOAT_CUDA)?);
        // SAFETY: it is libtorch's own library, and is never unloaded.
        let library = unsafe { Library::new(LIBRARY) }.context("this libtorch has no run-time compiler")?;
        let api = Api { library: Box::leak(Box::new(library)), is_amd: vendor == Vendor::Amd };
        let (code, mut handle) = (api.compile(source)?, null_mut());
        // SAFETY: these are the types in cuda.h and hip_runtime_api.h. HIP may read the code again later, so it is kept.
        unsafe {
            let load: unsafe extern "C" fn(&mut Handle, *const u8) -> c_int =
                api.function("cuModuleLoadData", "hipModuleLoadData")?;
            succeeded(load(&mut handle, code.leak().as_ptr()), "loading the kernels")?;
            Ok(Self {
                handle: handle as usize,
                get_function: api.function("cuModuleGetFunction", "hipModuleGetFunction")?,
                launch: api.function("cuLaunchKernel", "hipModuleLaunchKernel")?,
            })
        }
    }

    /// Queues a kernel, whose one parameter must have the layout of `T`, in the compute stream. It panics on failure.
    pub fn launch<T: Copy>(&self, name: &str, blocks: u32, threads: u32, argument: &T) {
        let (symbol, mut function) = (CString::new(name).unwrap_or_default(), null_mut());
        let (stream, arguments) = (Stream::compute().native_handle(), [ptr::from_ref(argument).cast()]);
        // SAFETY: the driver copies the argument during the call. The addresses in it are on the GPU, and cannot harm the
        // host's memory.
        let status = unsafe {
            match (self.get_function)(&mut function, self.handle as Handle, symbol.as_ptr()) {
                0 => (self.launch)(
                    function,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    arguments.as_ptr(),
                    null_mut(),
                ),
                failure => failure,
            }
        };
        // Both vendors give this number to a lack of memory.
        let cause = if status == 2 { "out of memory".into() } else { format!("error {status}") };
        if status != 0 {
            raise(anyhow!("launching the kernel {name} failed: {cause}"));
        }
    }
}
