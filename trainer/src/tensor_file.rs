//! Reads and writes safetensors files in chunks, since a whole model's state would not fit in memory twice.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::{Map, json};
use tch::{Device, Kind, Tensor};

use crate::torch::with_host_bytes;
use crate::watchdog;

const KINDS: [(Kind, Dtype); 7] = [
    (Kind::Double, Dtype::F64),
    (Kind::Float, Dtype::F32),
    (Kind::Half, Dtype::F16),
    (Kind::BFloat16, Dtype::BF16),
    (Kind::Int64, Dtype::I64),
    (Kind::Int8, Dtype::I8),
    (Kind::Uint8, Dtype::U8),
];
const CHUNK_ELEMENTS: i64 = 1 << 22;

pub type FileMetadata = BTreeMap<String, String>;

/// A tensor that is computed only when it is written.
pub struct Entry<'a> {
    pub name: String,
    pub shape: Vec<i64>,
    pub kind: Kind,
    pub make: Box<dyn Fn() -> Result<Tensor> + 'a>,
}

impl Entry<'_> {
    pub fn of(name: impl Into<String>, tensor: &Tensor) -> Self {
        let tensor = tensor.shallow_clone();
        Self {
            name: name.into(),
            shape: tensor.size(),
            kind: tensor.kind(),
            make: Box::new(move || Ok(tensor.shallow_clone())),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<i64>() as u64 * self.kind.elt_size_in_bytes() as u64
    }
}

/// A file that has yet to be written.
pub enum Content<'a> {
    Bytes(Vec<u8>),
    Tensors(Vec<Entry<'a>>, FileMetadata),
}

impl<'a> Content<'a> {
    pub fn tensors(entries: Vec<Entry<'a>>, metadata: FileMetadata) -> Self {
        Self::Tensors(sort_entries(entries), metadata)
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Tensors(entries, _) => entries.iter().map(Entry::bytes).sum(),
        }
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        // Reserve room for the header too, so that a large state is never reallocated.
        let mut bytes = Vec::with_capacity(self.bytes() as usize + (1 << 20));
        self.write(&mut bytes).map(|()| bytes)
    }

    pub fn write(&self, out: &mut dyn Write) -> Result<()> {
        match self {
            Self::Bytes(bytes) => Ok(out.write_all(bytes)?),
            Self::Tensors(entries, metadata) => write(entries, metadata, out),
        }
    }
}

/// Puts the widest dtypes first, so that every tensor is aligned.
pub fn sort_entries(mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.sort_by_cached_key(|entry| (Reverse(entry.kind.elt_size_in_bytes()), entry.name.clone()));
    entries
}

/// `entries` must be in the order of [`sort_entries`].
pub fn write(entries: &[Entry], metadata: &FileMetadata, out: &mut dyn Write) -> Result<()> {
    let (mut header, mut end) = (Map::from_iter([("__metadata__".to_owned(), json!(metadata))]), 0);
    for entry in entries {
        let (_, dtype) =
            KINDS.iter().find(|(kind, _)| *kind == entry.kind).context("an unknown element type")?;
        header.insert(
            entry.name.clone(),
            json!({"dtype": dtype, "shape": entry.shape, "data_offsets": [end, end + entry.bytes()]}),
        );
        end += entry.bytes();
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
    write_values(entries, out)
}

/// Writes the tensor data that follows the header.
pub fn write_values(entries: &[Entry], out: &mut dyn Write) -> Result<()> {
    for entry in entries {
        for chunk in (entry.make)()?.reshape(-1).split(CHUNK_ELEMENTS, 0) {
            with_host_bytes(&mut chunk.to_device(Device::Cpu).to_kind(entry.kind).contiguous(), |bytes| {
                out.write_all(bytes)
            })??;
            watchdog::mark_progress();
        }
    }
    Ok(())
}

pub fn serialize(entries: Vec<Entry>, metadata: &FileMetadata) -> Result<Vec<u8>> {
    let mut bytes =
        Vec::with_capacity(entries.iter().map(|entry| entry.bytes() as usize + 400).sum::<usize>() + 1000);
    write(&sort_entries(entries), metadata, &mut bytes).map(|()| bytes)
}

pub struct TensorFile<R> {
    source: RefCell<R>,
    header: Metadata,
    start: u64,
    pub metadata: FileMetadata,
}

impl<R: Read + Seek> TensorFile<R> {
    pub fn open(mut source: R) -> Result<Self> {
        let (mut length, mut header) = ([0; 8], Vec::new());
        source.read_exact(&mut length)?;
        source.by_ref().take(u64::from_le_bytes(length)).read_to_end(&mut header)?;
        let (start, header) = (8 + header.len() as u64, serde_json::from_slice::<Metadata>(&header)?);
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok(Self { source: source.into(), header, start, metadata })
    }

    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn has(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    fn describe(&self, name: &str) -> Result<(Vec<i64>, Kind, u64)> {
        let info = self.header.info(name).with_context(|| format!("the file has no {name}"))?;
        let (kind, _) =
            KINDS.iter().find(|(_, dtype)| *dtype == info.dtype).context("an unknown element type")?;
        Ok((
            info.shape.iter().map(|&dim| dim as i64).collect(),
            *kind,
            self.start + info.data_offsets.0 as u64,
        ))
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let (shape, kind, _) = self.describe(name)?;
        let tensor = Tensor::f_empty(shape, (kind, Device::Cpu))?;
        self.copy_into(name, &tensor).map(|()| tensor)
    }

    /// Overwrites a contiguous tensor with the saved one of its shape.
    pub fn copy_into(&self, name: &str, destination: &Tensor) -> Result<()> {
        let ((shape, kind, offset), mut source) = (self.describe(name)?, self.source.borrow_mut());
        ensure!(shape == destination.size(), "the saved {name} has another shape");
        source.seek(SeekFrom::Start(offset))?;
        for mut chunk in destination.view(-1).split(CHUNK_ELEMENTS, 0) {
            let mut saved = Tensor::empty(chunk.size(), (kind, Device::Cpu));
            with_host_bytes(&mut saved, |bytes| source.read_exact(bytes))??;
            chunk.f_copy_(&saved)?;
        }
        Ok(())
    }
}
