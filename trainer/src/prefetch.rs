//! Prepares inputs on other threads while a GPU computes.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use anyhow::Result;

use crate::torch::catch_panic;

type Prepare<K, V> = Arc<dyn Fn(&K) -> Result<V> + Send + Sync>;

pub struct Prefetcher<K, V> {
    prepare: Prepare<K, V>,
    /// False on a CPU, where other threads would take cores and memory that were planned for training.
    is_enabled: bool,
    started: Vec<(K, Receiver<Result<V>>)>,
}

impl<K: Clone + PartialEq + Send + 'static, V: Send + 'static> Prefetcher<K, V> {
    /// `prepare` must depend only on its key.
    pub fn new(is_enabled: bool, prepare: impl Fn(&K) -> Result<V> + Send + Sync + 'static) -> Self {
        Self { prepare: Arc::new(prepare), is_enabled, started: Vec::new() }
    }

    /// Starts preparing these keys, and drops any others.
    pub fn expect(&mut self, keys: &[K]) {
        self.started.retain(|(key, _)| keys.contains(key));
        for key in keys {
            if self.is_enabled && self.started.iter().all(|(started, _)| started != key) {
                let ((sender, receiver), prepare, own) = (channel(), self.prepare.clone(), key.clone());
                rayon::spawn(move || drop(sender.send(catch_panic(|| prepare(&own)))));
                self.started.push((key.clone(), receiver));
            }
        }
    }

    /// A key that was not expected is prepared now.
    pub fn take(&mut self, key: &K) -> Result<V> {
        match self.started.iter().position(|(started, _)| started == key) {
            Some(position) => self.started.remove(position).1.recv()?,
            None => (self.prepare)(key),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn only_what_is_still_expected_comes_from_another_thread() {
        for is_enabled in [true, false] {
            let caller = thread::current().id();
            let mut prefetcher =
                Prefetcher::new(is_enabled, move |&key: &u32| Ok((key, thread::current().id() != caller)));
            prefetcher.expect(&[1, 2]);
            prefetcher.expect(&[2, 3]);
            let taken = [3, 2, 1, 2].map(|key| prefetcher.take(&key).unwrap());
            assert_eq!(taken, [(3, is_enabled), (2, is_enabled), (1, false), (2, false)]);
        }
    }

    #[test]
    fn a_failure_is_reported_when_its_key_is_taken() {
        let mut prefetcher = Prefetcher::<u32, ()>::new(true, |key| panic!("image {key} is missing"));
        prefetcher.expect(&[7]);
        assert!(prefetcher.take(&7).unwrap_err().to_string().contains("report it: image 7 is missing"));
    }
}
