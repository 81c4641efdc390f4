//! Places weights one after another in a buffer, and starts again at its beginning when it is full.

/// cuBLAS chooses a kernel by its operands' alignment, so a streamed weight is aligned as libtorch aligns a resident one.
const ALIGNMENT: u64 = 512;

pub(super) fn aligned(length: u64) -> u64 {
    length.next_multiple_of(ALIGNMENT)
}

pub(super) struct Entry<T> {
    pub id: usize,
    pub start: u64,
    end: u64,
    pub last_use: Option<T>,
}

pub(super) struct Ring<T> {
    capacity: u64,
    next: u64,
    entries: Vec<Entry<T>>,
}

impl<T> Ring<T> {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, next: 0, entries: Vec::new() }
    }

    pub fn find(&mut self, id: usize) -> Option<&mut Entry<T>> {
        self.entries.iter_mut().find(|entry| entry.id == id)
    }

    /// Returns where the weight starts, and the last use of each that it overwrites. It must fit in the buffer.
    pub fn insert(&mut self, id: usize, length: u64) -> (u64, Vec<T>) {
        let start = if self.next + length > self.capacity { 0 } else { self.next };
        let end = start + aligned(length);
        let overwritten = self.entries.extract_if(.., |entry| entry.start < end && start < entry.end);
        let last_uses = overwritten.filter_map(|entry| entry.last_use).collect();
        self.entries.push(Entry { id, start, end, last_use: None });
        self.next = end;
        (start, last_uses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_replaces_only_those_that_it_overlaps() {
        let mut ring = Ring::new(4096);
        let mut insert = |id, length| {
            let placed = ring.insert(id, length);
            ring.find(id).unwrap().last_use = Some(id);
            placed
        };
        assert_eq!(
            [insert(0, 1000), insert(1, 1024), insert(2, 1500)],
            [(0, vec![]), (1024, vec![]), (2048, vec![])]
        );
        assert_eq!(insert(3, 1025), (0, vec![0, 1]));
        assert_eq!(insert(4, 512), (1536, vec![]));
        assert_eq!(insert(5, 2048), (2048, vec![2]));
        assert!(ring.find(0).is_none() && ring.find(3).is_some());
    }
}
