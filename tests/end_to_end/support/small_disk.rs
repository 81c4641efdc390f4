//! A file system that a test can fill. It needs root.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::{Cleanup, shell};

pub struct SmallDisk {
    filler: PathBuf,
    _unmount: Cleanup,
}

impl SmallDisk {
    pub fn mount(folder: &Path) -> Self {
        shell(&format!("mkdir {folder:?}; mount -t tmpfs -o size=64m tmpfs {folder:?}"));
        Self { filler: folder.join("filler"), _unmount: Cleanup(format!("umount -l {folder:?}")) }
    }

    pub fn fill(&self) {
        let mut file = fs::File::create(&self.filler).unwrap();
        while file.write_all(&[0; 4096]).is_ok() {}
    }

    pub fn empty(&self) {
        fs::remove_file(&self.filler).unwrap();
    }
}
