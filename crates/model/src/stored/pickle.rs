//! Reads a pickle as data: calls are recorded, never executed. Objects refer to each other by their index
//! in one list, so neither cycles nor deep nesting can overflow the stack.
//!
//! Python's `pickletools` module documents the opcodes, whose names the comments here use.

use std::collections::HashMap;

use super::WeightFileError;

/// The classes and functions that PyTorch and Lightning checkpoints refer to. Any other is refused.
const ALLOWED_GLOBALS: [&str; 15] = [
    "collections.OrderedDict",
    "collections.defaultdict",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch.nn.modules.container.ParameterDict",
    "torch.Size",
    "torch.float32",
    "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy.dtype",
    "numpy.ndarray",
    "_codecs.encode",
    "builtins.set",
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
];
const MAX_OBJECTS: usize = 4 << 20;

pub(super) type ObjectId = usize;

#[derive(Debug)]
pub(super) enum Object {
    Integer(i64),
    Text(String),
    /// A tuple or a list.
    Sequence(Vec<ObjectId>),
    /// Alternating keys and values.
    Dictionary(Vec<ObjectId>),
    Global(String),
    Call {
        function: ObjectId,
        arguments: ObjectId,
    },
    /// A persistent id, by which PyTorch refers to a tensor's storage.
    Persistent(ObjectId),
    /// A value that is not needed to find tensors, such as a float or `None`.
    Other,
}

#[derive(Default)]
struct Unpickler<'a> {
    input: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<ObjectId>,
    marks: Vec<usize>,
    memo: HashMap<u64, ObjectId>,
    forbidden_global: Option<String>,
}

/// Returns all objects, and the index of the root.
pub(super) fn parse(input: &[u8]) -> Result<(Vec<Object>, ObjectId), WeightFileError> {
    let mut unpickler = Unpickler { input, ..Default::default() };
    match unpickler.run() {
        Some(root) => Ok((unpickler.objects, root)),
        None => Err(unpickler
            .forbidden_global
            .map_or(WeightFileError::DamagedPickle, WeightFileError::ForbiddenGlobal)),
    }
}

impl<'a> Unpickler<'a> {
    fn take(&mut self, count: u64) -> Option<&'a [u8]> {
        self.input.split_off(..usize::try_from(count).ok()?)
    }

    fn number(&mut self, bytes: u64) -> Option<u64> {
        Some(self.take(bytes)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn length_prefixed(&mut self, length_bytes: u64) -> Option<&'a [u8]> {
        self.number(length_bytes).and_then(|length| self.take(length))
    }

    fn line(&mut self) -> Option<String> {
        let line = self.take(self.input.iter().position(|&byte| byte == b'\n')? as u64 + 1)?;
        Some(String::from_utf8_lossy(line.trim_ascii_end()).into())
    }

    fn pop_many(&mut self, count: usize) -> Option<Vec<ObjectId>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<ObjectId>> {
        let mark = self.marks.pop()?;
        self.pop_many(self.stack.len().checked_sub(mark)?)
    }

    fn pop_text(&mut self) -> Option<String> {
        let Object::Text(text) = &self.objects[self.stack.pop()?] else { return None };
        Some(text.chars().take(100).collect())
    }

    fn add_to_top(&mut self, items: Vec<ObjectId>) -> Option<()> {
        if let Object::Sequence(existing) | Object::Dictionary(existing) =
            &mut self.objects[*self.stack.last()?]
        {
            existing.extend(items);
        }
        Some(())
    }

    fn global(&mut self, module: String, name: String) -> Option<Object> {
        let global = format!("{module}.{name}")
            .replace("numpy._core", "numpy.core")
            .replace("__builtin__", "builtins");
        if ALLOWED_GLOBALS.contains(&&*global) || module == "torch" && name.ends_with("Storage") {
            return Some(Object::Global(global));
        }
        self.forbidden_global = Some(global.escape_debug().take(100).collect());
        None
    }

    fn run(&mut self) -> Option<ObjectId> {
        while self.objects.len() < MAX_OBJECTS {
            match self.number(1)? as u8 {
                b'.' => return self.stack.pop(),
                // PROTO and FRAME.
                0x80 => drop(self.take(1)?),
                0x95 => drop(self.take(8)?),
                b'(' => self.marks.push(self.stack.len()),
                // POP and BUILD. BUILD sets an object's attributes, which no tensor needs.
                b'0' | b'b' => drop(self.stack.pop()?),
                // BINPUT, LONG_BINPUT and MEMOIZE.
                opcode @ (b'q' | b'r' | 0x94) => {
                    let key = if opcode == 0x94 {
                        self.memo.len() as u64
                    } else {
                        self.number(if opcode == b'q' { 1 } else { 4 })?
                    };
                    self.memo.insert(key, *self.stack.last()?);
                }
                // BINGET and LONG_BINGET.
                opcode @ (b'h' | b'j') => {
                    let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                    self.stack.push(*self.memo.get(&key)?);
                }
                b'a' => self.pop_many(1).and_then(|items| self.add_to_top(items))?,
                b's' => self.pop_many(2).and_then(|items| self.add_to_top(items))?,
                b'e' | b'u' | 0x90 => self.pop_to_mark().and_then(|items| self.add_to_top(items))?,
                opcode => {
                    let object = self.build_object(opcode)?;
                    self.stack.push(self.objects.len());
                    self.objects.push(object);
                }
            }
        }
        None
    }

    fn build_object(&mut self, opcode: u8) -> Option<Object> {
        let text = |bytes| Object::Text(String::from_utf8_lossy(bytes).into());
        Some(match opcode {
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8a => match self.number(1)? {
                length @ ..=7 => Object::Integer(self.number(length)? as i64),
                length => self.take(length).map(|_| Object::Other)?,
            },
            b'X' | b'T' => text(self.length_prefixed(4)?),
            0x8c | b'U' => text(self.length_prefixed(1)?),
            b'B' => self.length_prefixed(4).map(|_| Object::Other)?,
            b'C' => self.length_prefixed(1).map(|_| Object::Other)?,
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'N' | 0x88 | 0x89 | 0x8f => Object::Other,
            b')' | b']' => Object::Sequence(Vec::new()),
            b't' | b'l' => Object::Sequence(self.pop_to_mark()?),
            0x85..=0x87 => Object::Sequence(self.pop_many((opcode - 0x84).into())?),
            b'}' => Object::Dictionary(Vec::new()),
            b'Q' => Object::Persistent(self.stack.pop()?),
            // GLOBAL and INST. INST is never accepted, but is read so that the error can name its class.
            b'c' | b'i' => {
                let (module, name) = (self.line()?, self.line()?);
                self.global(module, name).filter(|_| opcode == b'c')?
            }
            // STACK_GLOBAL.
            0x93 => {
                let (name, module) = (self.pop_text()?, self.pop_text()?);
                self.global(module, name)?
            }
            // REDUCE and NEWOBJ.
            b'R' | 0x81 => {
                let (arguments, function) = (self.stack.pop()?, self.stack.pop()?);
                match &self.objects[function] {
                    Object::Global(name) if name.starts_with("collections.") => {
                        Object::Dictionary(Vec::new())
                    }
                    _ => Object::Call { function, arguments },
                }
            }
            _ => return None,
        })
    }
}
