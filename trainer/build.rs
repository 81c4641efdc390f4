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
    if env::var_os("CARGO_FEATURE_TYPE_CHECK").is_some() {
        return Ok(());
    }
    let mut build = cc::Build::new();
    // libtorch itself is built with NDEBUG, and its headers' assertions are slow.
    build.cpp(true).std("c++17").define("NDEBUG", None).files(sources);
    let folders = |root: &Path| [root.join("include"), root.join("include/torch/csrc/api/include")];
    if env::var("CARGO_CFG_TARGET_OS")? == "windows" {
        // torch-sys passes no path on for Windows.
        println!("cargo::rerun-if-env-changed=LIBTORCH");
        build.includes(folders(env::var("LIBTORCH")?.as_ref())).define("NOMINMAX", None).warnings(false);
        build.flags(["/EHsc", "/bigobj", "/utf-8", "/permissive-"]).compile("coord_shim");
        // Linux gives the main thread this much stack, and Windows an eighth of it.
        println!("cargo::rustc-link-arg=/STACK:8388608");
        return Ok(());
    }
    let libraries = env::var("DEP_TCH_LIBTORCH_LIB")?;
    let includes = folders(&Path::new(&libraries).with_file_name(""))
        .map(|folder| format!("-isystem{}", folder.display()));
    build.flags(includes).compile("coord_shim");
    // RUNPATH, unlike RPATH, is overridden by the LD_LIBRARY_PATH with which an agent picks a vendor's build.
    println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{libraries}");
    // Linking a GPU back end would tie the binary to one vendor.
    println!("cargo::rustc-link-arg=-Wl,--as-needed");
    Ok(())
}
