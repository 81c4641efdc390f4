//! Compiles the C++ shim against libtorch's headers.

use std::env;
use std::path::Path;

fn main() -> Result<(), env::VarError> {
    let sources =
        ["src/torch/shim.cpp", "src/torch/operators.cpp", "src/torch/onednn.cpp", "src/torch/streams.cpp"];
    sources
        .iter()
        .chain(&["src/torch/guarded.h", "src/torch/onednn.h"])
        .for_each(|path| println!("cargo::rerun-if-changed={path}"));
    let libraries = env::var("DEP_TCH_LIBTORCH_LIB")?;
    let include = Path::new(&libraries).with_file_name("include");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        // libtorch itself is built with NDEBUG, and its headers' assertions are slow.
        .define("NDEBUG", None)
        .flag(format!("-isystem{}", include.display()))
        .flag(format!("-isystem{}", include.join("torch/csrc/api/include").display()))
        .files(sources)
        .compile("coord_shim");
    // RUNPATH, unlike RPATH, is overridden by the LD_LIBRARY_PATH with which an agent picks a vendor's build.
    println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{libraries}");
    // Linking a GPU back end would tie the binary to one vendor.
    println!("cargo::rustc-link-arg=-Wl,--as-needed");
    Ok(())
}
