//! Tensors to and from safetensors bytes.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, SafeTensors, View};
use tch::{Kind, Tensor};

const KINDS: [(Kind, Dtype); 6] = [
    (Kind::Float, Dtype::F32),
    (Kind::Half, Dtype::F16),
    (Kind::BFloat16, Dtype::BF16),
    (Kind::Int64, Dtype::I64),
    (Kind::Int8, Dtype::I8),
    (Kind::Uint8, Dtype::U8),
];

struct Stored<'a> {
    tensor: &'a Tensor,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl View for Stored<'_> {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; self.data_len()];
        self.tensor.contiguous().copy_data_u8(&mut bytes, self.tensor.numel());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.tensor.numel() * self.tensor.kind().elt_size_in_bytes()
    }
}

pub fn serialize(tensors: &[(String, Tensor)], metadata: HashMap<String, String>) -> Result<Vec<u8>> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let Some(&(_, dtype)) = KINDS.iter().find(|(kind, _)| *kind == tensor.kind()) else {
            bail!("cannot save {name} as {:?}", tensor.kind());
        };
        let shape = tensor.size().into_iter().map(|side| side as usize).collect();
        views.push((name, Stored { tensor, dtype, shape }));
    }
    Ok(safetensors::serialize(views, Some(metadata).filter(|metadata| !metadata.is_empty()))?)
}

pub struct TensorFile<'a> {
    tensors: SafeTensors<'a>,
    pub metadata: HashMap<String, String>,
}

impl<'a> TensorFile<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let metadata = SafeTensors::read_metadata(bytes)?.1.metadata().clone().unwrap_or_default();
        Ok(Self { tensors: SafeTensors::deserialize(bytes)?, metadata })
    }

    pub fn names(&self) -> Vec<&str> {
        self.tensors.names()
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let view = self.tensors.tensor(name)?;
        let kind =
            KINDS.iter().find(|(_, dtype)| *dtype == view.dtype()).context("an unknown element type")?.0;
        let shape: Vec<_> = view.shape().iter().map(|&side| side as i64).collect();
        Ok(Tensor::f_from_data_size(view.data(), &shape, kind)?)
    }

    /// Overwrites a tensor with the saved one of its shape.
    pub fn copy_into(&self, name: &str, own: &mut Tensor) -> Result<()> {
        let saved = self.tensor(name)?;
        ensure!(saved.size() == own.size(), "the saved {name} has another shape");
        Ok(own.f_copy_(&saved)?)
    }
}
