//! Indexes a file that `torch.save` wrote: a zip of one pickle and one uncompressed member for each storage.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use zip::{CompressionMethod, ZipArchive};

use super::WeightFileError::{self, Malformed};
use super::pickle::{self, Object, ObjectId};
use super::{Element, Index, TensorInfo, UnsupportedDtype};

const MAX_PICKLE_BYTES: u64 = 64 << 20;
/// A tensor's name is the dotted path of keys to it. No real file has longer ones, so they are skipped.
const MAX_NAME_BYTES: usize = 300;

pub(super) fn index(file: File, path: Arc<Path>) -> Result<Index, WeightFileError> {
    let size = file.metadata()?.len();
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(|_| Malformed)?;
    let (mut pickled, mut storages) = (Vec::new(), HashMap::new());
    for position in 0..archive.len() {
        let member = archive.by_index(position).map_err(|_| Malformed)?;
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        if name.ends_with("/data.pkl") && pickled.is_empty() {
            member.take(MAX_PICKLE_BYTES).read_to_end(&mut pickled).map_err(|_| Malformed)?;
        } else if let Some((_, key)) = name.rsplit_once("/data/") {
            if member.compression() != CompressionMethod::Stored {
                return Err(WeightFileError::Recompressed);
            }
            let start = member.data_start().filter(|start| start.saturating_add(member.size()) <= size);
            storages.insert(key.to_owned(), (start.ok_or(Malformed)?, member.size()));
        }
    }
    if pickled.is_empty() {
        return Err(WeightFileError::OtherZip);
    }
    let (objects, root) = pickle::parse(&pickled)?;
    Archive { objects, storages, path }.index(root).ok_or(Malformed)
}

struct Archive {
    objects: Vec<Object>,
    /// Each storage's offset and length in the file, in bytes.
    storages: HashMap<String, (u64, u64)>,
    path: Arc<Path>,
}

impl Archive {
    fn index(&self, root: ObjectId) -> Option<Index> {
        let (mut index, mut pending, mut seen) =
            (Index::default(), vec![(String::new(), root)], HashSet::new());
        while let Some((name, id)) = pending.pop() {
            let mut visit = |key: &str, child: ObjectId| {
                if name.len() + key.len() < MAX_NAME_BYTES {
                    pending.push((
                        if name.is_empty() || name == "state_dict" {
                            key.into()
                        } else {
                            format!("{name}.{key}")
                        },
                        child,
                    ));
                }
            };
            match &self.objects[id] {
                Object::Dictionary(items) if seen.insert(id) => {
                    for &[key, value] in items.as_chunks().0 {
                        match &self.objects[key] {
                            Object::Text(key) => visit(key, value),
                            Object::Integer(key) => visit(&key.to_string(), value),
                            _ => {}
                        }
                    }
                }
                Object::Sequence(items) if seen.insert(id) => {
                    items.iter().zip(0..).for_each(|(&item, position)| visit(&format!("{position}"), item));
                }
                _ => {
                    let inner = self
                        .call_arguments(id, "_rebuild_parameter")
                        .and_then(|arguments| arguments.first().copied());
                    if let Some(arguments) = self.call_arguments(inner.unwrap_or(id), "_rebuild_tensor_v2") {
                        index.tensors.insert(name, self.tensor(arguments)?);
                    }
                }
            }
        }
        Some(index)
    }

    fn items(&self, id: ObjectId) -> Option<&[ObjectId]> {
        if let Object::Sequence(items) = &self.objects[id] { Some(items) } else { None }
    }

    /// The arguments of `id`, if it is a call of a function whose name ends in `name`.
    fn call_arguments(&self, id: ObjectId, name: &str) -> Option<&[ObjectId]> {
        let Object::Call { function, arguments } = self.objects[id] else { return None };
        matches!(&self.objects[function], Object::Global(global) if global.ends_with(name))
            .then(|| self.items(arguments))?
    }

    fn number<T: TryFrom<i64>>(&self, id: ObjectId) -> Option<T> {
        if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    fn numbers<T: TryFrom<i64>>(&self, id: ObjectId) -> Option<Vec<T>> {
        self.items(id).filter(|items| items.len() <= 8)?.iter().map(|&item| self.number(item)).collect()
    }

    /// Interprets the arguments of `_rebuild_tensor_v2`, and checks that the tensor lies within its storage.
    fn tensor(&self, arguments: &[ObjectId]) -> Option<TensorInfo> {
        let &[storage, first, shape, strides, ..] = arguments else { return None };
        let Object::Persistent(storage) = self.objects[storage] else { return None };
        let &[_, kind, key, ..] = self.items(storage)? else { return None };
        let (Object::Global(kind), Object::Text(key)) = (&self.objects[kind], &self.objects[key]) else {
            return None;
        };
        let (element, bytes) = match kind.as_str() {
            "torch.FloatStorage" => (Ok(Element::F32), 4),
            "torch.HalfStorage" => (Ok(Element::F16), 2),
            "torch.BFloat16Storage" => (Ok(Element::Bf16), 2),
            "torch.LongStorage" => (Err(UnsupportedDtype::I64), 8),
            "torch.DoubleStorage" => (Err(UnsupportedDtype::F64), 8),
            other => (Err(UnsupportedDtype::Other(other.into())), 1),
        };
        let (&(start, length), skipped) =
            (self.storages.get(key)?, self.number::<u64>(first)?.checked_mul(bytes)?);
        let (shape, strides) = (self.numbers(shape)?, self.numbers(strides)?);
        let tensor = TensorInfo {
            strides,
            ..TensorInfo::contiguous(element, shape, self.path.clone(), start.checked_add(skipped)?)
        };
        let end = tensor.span().checked_mul(bytes)?.checked_add(skipped)?;
        (tensor.shape.len() == tensor.strides.len() && end <= length).then_some(tensor)
    }
}
