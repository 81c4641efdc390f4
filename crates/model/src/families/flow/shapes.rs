//! The shapes of a weight file's tensors, from which the configs of a single file are inferred.

use std::collections::BTreeMap;

use super::names::prefixes;
use crate::stored::{Index, TensorError};

/// Where a method takes several names, they are one tensor's names in different layouts.
pub(crate) struct Shapes<'a>(BTreeMap<&'a str, &'a [u32]>);

impl<'a> Shapes<'a> {
    /// The tensors that share a prefix with one of `anchors`, without that prefix.
    pub fn beside(files: &[&'a Index], anchors: &[&str]) -> Option<Self> {
        let prefix = anchors.iter().find_map(|anchor| prefixes(files, anchor).first().copied())?;
        let tensors = files.iter().flat_map(|file| &file.tensors);
        Some(Self(
            tensors.filter_map(|(name, info)| Some((name.strip_prefix(prefix)?, &info.shape[..]))).collect(),
        ))
    }

    /// Whether any of `paths` is a tensor, or a module with tensors.
    pub fn has(&self, paths: &[&str]) -> bool {
        paths.iter().any(|path| {
            let within = format!("{path}.");
            self.0.contains_key(path)
                || self.0.range(within.as_str()..).next().is_some_and(|(name, _)| name.starts_with(&within))
        })
    }

    /// The length of a numbered list of modules.
    pub fn count(&self, lists: &[&str]) -> u32 {
        let length =
            |list: &&str| (0..1000).take_while(|number| self.has(&[&format!("{list}.{number}")])).count();
        lists.iter().map(length).max().unwrap_or(0) as u32
    }

    /// One dimension of a module's weight, which is never zero.
    pub fn dim(&self, modules: &[&str], dimension: usize) -> Result<u32, TensorError> {
        let names = modules
            .iter()
            .flat_map(|module| ["weight", "scale", "gamma"].map(|end| format!("{module}.{end}")));
        let dims = names.filter_map(|name| self.0.get(name.as_str())?.get(dimension).copied());
        dims.into_iter()
            .find(|&dim| dim > 0)
            .ok_or_else(|| TensorError::Missing(format!("{}.weight", modules[0])))
    }
}

/// No tensor records how rotary embeddings divide a head. This divides it as the published model's 128 values are.
pub(super) fn scaled_axes(published: &[u32], head_dim: u32) -> Vec<u64> {
    published.iter().map(|&axis| u64::from(axis) * u64::from(head_dim) / 128).collect()
}
