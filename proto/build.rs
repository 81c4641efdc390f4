const FILES: [&str; 8] = [
    "coord/v1/blobs.proto",
    "coord/v1/fleet.proto",
    "coord/v1/jobs.proto",
    "coord/v1/rentals.proto",
    "coord/v1/tokens.proto",
    "coord/worker/v1/agents.proto",
    "coord/worker/v1/step.proto",
    "coord/worker/v1/trainer.proto",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=coord");
    // protox is a protobuf compiler in Rust, so a build needs no protoc.
    let descriptors = protox::compile(FILES, ["."])?;
    let public = protox::Compiler::new(["."])?
        .include_imports(true)
        .open_files(&FILES[..5])?
        .encode_file_descriptor_set();
    std::fs::write(std::path::Path::new(&std::env::var("OUT_DIR")?).join("public.bin"), public)?;
    tonic_prost_build::configure().bytes(".").build_transport(false).compile_fds(descriptors)?;
    Ok(())
}
