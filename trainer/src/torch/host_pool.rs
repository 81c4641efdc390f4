//! A caching allocator for large host tensors.
//!
//! malloc retains freed memory unpredictably, and has no limit. This pool maps each tensor separately and reuses
//! its blocks, but never holds more than its peak use. So a trainer's peak host memory is that of its tensors, and
//! a CPU's limit is enforced as a GPU's is.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;
use tch::TchError;

use super::{process, shim};

const THRESHOLD_BYTES: usize = 256 << 10;
const PAGE_BYTES: usize = 4096;
/// Idle blocks that may be kept above the peak, so that small models reuse all of theirs.
const SLACK_BYTES: u64 = 32 << 20;

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);

#[derive(Default)]
pub(super) struct Pool {
    used: HashMap<usize, MmapMut>,
    idle: VecDeque<MmapMut>,
    idle_bytes: u64,
    pub used_bytes: u64,
    pub peak_used_bytes: u64,
    /// The limit on the whole process's resident size, in bytes.
    pub limit: Option<u64>,
}

pub(super) fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn install() -> Result<(), TchError> {
    extern "C" fn allocate(bytes: usize) -> *mut c_void {
        pool().allocate(bytes).unwrap_or_default()
    }
    extern "C" fn deallocate(data: *mut c_void) -> bool {
        data.addr().is_multiple_of(PAGE_BYTES) && pool().deallocate(data.addr())
    }
    process::keep_free_heap(SLACK_BYTES as i32);
    // SAFETY: a block is page-aligned, and stays mapped in `used` until it is deallocated.
    unsafe { shim::use_host_pool(THRESHOLD_BYTES, allocate, deallocate) }
}

impl Pool {
    fn allocate(&mut self, bytes: usize) -> Option<*mut c_void> {
        let length = bytes.checked_next_multiple_of(PAGE_BYTES)?;
        let mut block = match self.idle.iter().rposition(|block| block.len() == length) {
            Some(position) => {
                self.idle_bytes -= length as u64;
                self.idle.remove(position)?
            }
            None => self.map(length)?,
        };
        self.used_bytes += length as u64;
        self.peak_used_bytes = self.peak_used_bytes.max(self.used_bytes);
        let data = block.as_mut_ptr();
        self.used.insert(data.addr(), block);
        Some(data.cast())
    }

    fn map(&mut self, length: usize) -> Option<MmapMut> {
        let needed = self.used_bytes.checked_add(length as u64)?;
        let mut may_idle = self.peak_used_bytes.saturating_sub(needed) + SLACK_BYTES;
        if let Some(limit) = self.limit {
            let outside = process::resident_bytes().saturating_sub(self.used_bytes + self.idle_bytes);
            may_idle = may_idle.min(limit.checked_sub(outside.checked_add(needed)?)?);
        }
        let resized = if self.idle_bytes > may_idle { self.take_resized(length) } else { None };
        self.shrink_idle_to(may_idle);
        let block = resized.or_else(|| MmapMut::map_anon(length).ok())?;
        // Huge pages make page faults much cheaper. A kernel without them returns an error, which is harmless.
        #[cfg(target_os = "linux")]
        let _ = block.advise(memmap2::Advice::HugePage);
        Some(block)
    }

    /// Resizes the idle block that is nearest in size. It keeps its pages, whereas the kernel must clear all of a new
    /// block's, which took a seventh of a step whenever the micro-batch changed.
    #[cfg(target_os = "linux")]
    fn take_resized(&mut self, length: usize) -> Option<MmapMut> {
        let nearest =
            (0..self.idle.len()).min_by_key(|&position| self.idle[position].len().abs_diff(length))?;
        let mut block = self.idle.remove(nearest)?;
        self.idle_bytes -= block.len() as u64;
        // SAFETY: an anonymous mapping has no file whose end it could pass, and no tensor uses an idle block.
        unsafe { block.remap(length, memmap2::RemapOptions::new().may_move(true)) }.ok().map(|()| block)
    }

    #[cfg(not(target_os = "linux"))]
    fn take_resized(&mut self, _: usize) -> Option<MmapMut> {
        None
    }

    fn deallocate(&mut self, address: usize) -> bool {
        let Some(block) = self.used.remove(&address) else { return false };
        self.used_bytes -= block.len() as u64;
        self.idle_bytes += block.len() as u64;
        self.idle.push_back(block);
        true
    }

    pub fn shrink_idle_to(&mut self, bytes: u64) {
        while self.idle_bytes > bytes
            && let Some(oldest) = self.idle.pop_front()
        {
            self.idle_bytes -= oldest.len() as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn blocks_are_reused_but_do_not_pile_up() {
        let mut pool = Pool::default();
        let first = pool.allocate(100 * MIB).unwrap();
        assert!(pool.deallocate(first.addr()) && !pool.deallocate(first.addr()));
        assert_eq!(pool.allocate(100 * MIB), Some(first));
        pool.deallocate(first.addr());

        pool.allocate(90 * MIB).unwrap();
        assert_eq!((pool.idle_bytes, pool.peak_used_bytes), (0, 100 * MIB as u64));
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_block_that_would_be_unmapped_gives_its_pages_to_the_next() {
        let mut pool = Pool::default();
        let first = pool.allocate(100 * MIB).unwrap().addr();
        pool.used.get_mut(&first).unwrap()[0] = 7;
        pool.deallocate(first);
        let second = pool.allocate(110 * MIB).unwrap().addr();
        assert_eq!((pool.used[&second][0], pool.used[&second].len(), pool.idle_bytes), (7, 110 * MIB, 0));
    }

    #[test]
    fn the_limit_refuses_what_would_pass_it() {
        let mut pool = Pool { limit: Some(1 << 40), ..Default::default() };
        assert!(pool.allocate(1 << 40).is_none());
        assert!(pool.allocate(MIB).is_some());
    }
}
