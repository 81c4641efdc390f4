use std::env;
use std::path::Path;

fn main() -> Result<(), env::VarError> {
    println!("cargo::rerun-if-changed=src/torch/shim.cpp");
    let libraries = env::var("DEP_TCH_LIBTORCH_LIB")?;
    let include = Path::new(&libraries).with_file_name("include");
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .flag(format!("-isystem{}", include.display()))
        .flag(format!("-isystem{}", include.join("torch/csrc/api/include").display()))
        .file("src/torch/shim.cpp")
        .compile("coord_shim");
    // RUNPATH, unlike RPATH, gives way to the LD_LIBRARY_PATH with which an agent picks a vendor's build.
    println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{libraries}");
    // Linking a GPU back end would tie the binary to one vendor.
    println!("cargo::rustc-link-arg=-Wl,--as-needed");
    Ok(())
}
