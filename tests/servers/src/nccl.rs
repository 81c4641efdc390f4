//! The real NCCL's files, from PyTorch's wheels, and a stand-in that needs no card.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

/// A path under the wheels' `nvidia` folder.
pub fn nvidia_file(path: &str) -> PathBuf {
    let python = fs::read_dir(crate::cached("peers/lib")).unwrap().next().unwrap().unwrap().path();
    python.join("site-packages/nvidia").join(path)
}

/// Compiles a source that includes the real nccl.h. The extension of `name` selects C or C++.
pub fn compile_with_nccl(folder: &TempDir, name: &str, source: &str, options: &[String]) {
    // nccl.h needs only these definitions from CUDA's headers.
    fs::write(
        folder.path().join("cuda_runtime.h"),
        "#include <stddef.h>\n#include <stdint.h>\ntypedef struct Stream *cudaStream_t;\n",
    )
    .unwrap();
    ["cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"]
        .iter()
        .for_each(|name| fs::write(folder.path().join(name), "").unwrap());
    fs::write(folder.path().join(name), source).unwrap();
    let mut compiler = Command::new("cc");
    let output = compiler
        .args([name, "-I.", "-I"])
        .arg(nvidia_file("nccl/include"))
        .args(options)
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

pub struct StandInNccl(TempDir);

impl StandInNccl {
    pub fn build(version: u32) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let options = [
            "-shared".into(),
            "-fPIC".into(),
            "-olibrary.so".into(),
            format!("-DFOLDER={:?}", folder.path()),
            format!("-DVERSION={version}"),
        ];
        compile_with_nccl(&folder, "stand_in.c", include_str!("../../stand-in/nccl.c"), &options);
        Self(folder)
    }

    pub fn library(&self) -> PathBuf {
        self.0.path().join("library.so")
    }

    /// Turns a fault on or off: `fail-init`, `fail-reduce` or `hang`.
    pub fn set(&self, fault: &str, is_on: bool) {
        let path = self.0.path().join(fault);
        if is_on { fs::write(path, "") } else { fs::remove_file(path) }.unwrap();
    }

    pub fn count(&self, call: &str) -> usize {
        fs::read_to_string(self.0.path().join("calls"))
            .unwrap_or_default()
            .lines()
            .filter(|line| *line == call)
            .count()
    }
}
