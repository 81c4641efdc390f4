use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::blocks::{Layer, join};

const MAX_HEADER_BYTES: u64 = 64 << 20;
const CUT_SHORT: &str = "it is cut short or is not a safetensors file; download it again";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

impl Element {
    pub fn bytes(self) -> u64 {
        if self == Self::F32 { 4 } else { 2 }
    }
}

#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub element: Element,
    pub shape: Vec<u32>,
    offset: u64,
}

/// The tensors of a safetensors file that a network needs. They are read one at a time, straight
/// into their final place, so loading never holds a second copy of a model.
#[derive(Clone, Debug)]
pub struct WeightFile {
    path: PathBuf,
    tensors: HashMap<String, TensorInfo>,
}

impl WeightFile {
    /// Fails unless the file holds every one of `layers`, in its shape.
    pub(crate) fn open(path: &Path, layers: &[Layer]) -> Result<Self, String> {
        let (data_start, header) = read_header(path)?;
        let stored: HashMap<_, _> =
            header.tensors().into_iter().map(|(name, info)| (modern(&name), info)).collect();
        let mut tensors = HashMap::new();
        for layer in layers {
            let bias = layer.bias.then(|| ("bias", layer.shape[..1].to_vec()));
            for (name, shape) in [("weight", layer.shape.clone())].into_iter().chain(bias) {
                let name = join(&layer.path, name);
                let info = stored
                    .get(&name)
                    .ok_or_else(|| format!("it has no tensor {name}, which its config needs"))?;
                if without_ones(info.shape.iter().copied())
                    != without_ones(shape.iter().map(|&side| side as usize))
                {
                    return Err(format!(
                        "{name} has the shape {:?}, but its config needs {shape:?}",
                        info.shape
                    ));
                }
                let element = match info.dtype {
                    Dtype::F32 => Element::F32,
                    Dtype::F16 => Element::F16,
                    Dtype::BF16 => Element::Bf16,
                    other => {
                        return Err(format!("{name} is stored as {other}; use fp32, fp16 or bf16 weights"));
                    }
                };
                tensors.insert(
                    name,
                    TensorInfo { element, shape, offset: data_start + info.data_offsets.0 as u64 },
                );
            }
        }
        Ok(Self { path: path.to_owned(), tensors })
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name)
    }

    /// The widest element among its tensors.
    pub fn element(&self) -> Element {
        self.tensors
            .values()
            .map(|info| info.element)
            .max_by_key(|element| element.bytes())
            .unwrap_or(Element::F32)
    }

    /// Fills `bytes` with the tensor's values as they are stored.
    pub fn read(&self, tensor: &TensorInfo, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(tensor.offset))?;
        file.read_exact(bytes)
    }
}

fn read_header(path: &Path) -> Result<(u64, Metadata), String> {
    let mut file = File::open(path).map_err(|error| error.to_string())?;
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    let mut start = [0; 8];
    file.read_exact(&mut start).map_err(|_| CUT_SHORT)?;
    if &start == b"version " {
        return Err(
            "it is a Git LFS pointer, not the weights; run `git lfs pull` in the model's folder".into()
        );
    }
    let length = u64::from_le_bytes(start);
    if length > MAX_HEADER_BYTES {
        return Err(CUT_SHORT.into());
    }
    let header: Metadata =
        serde_json::from_reader(io::BufReader::new(file.take(length))).map_err(|_| CUT_SHORT)?;
    let whole = size.checked_sub(8 + length) == Some(header.data_len() as u64);
    if whole { Ok((8 + length, header)) } else { Err(CUT_SHORT.into()) }
}

/// One spelling for what different versions of transformers and diffusers have saved.
fn modern(name: &str) -> String {
    let renamed =
        [(".query.", ".to_q."), (".key.", ".to_k."), (".value.", ".to_v."), (".proj_attn.", ".to_out.0.")];
    let name = name.strip_prefix("text_model.").unwrap_or(name);
    renamed.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
}

/// A linear layer and a 1x1 convolution hold the same numbers.
fn without_ones(shape: impl Iterator<Item = usize>) -> Vec<usize> {
    shape.filter(|&side| side != 1).collect()
}

#[cfg(test)]
mod tests {
    use safetensors::tensor::TensorView;

    use super::*;

    fn saved(weight_shape: &[usize]) -> Vec<u8> {
        let view = |shape: &[usize], data| TensorView::new(Dtype::F16, shape.to_vec(), data).unwrap();
        let tensors =
            [("mid.query.weight", view(weight_shape, &[7; 12])), ("mid.query.bias", view(&[2], &[9; 4]))];
        safetensors::serialize(tensors, None).unwrap()
    }

    fn open(bytes: &[u8], layer: &str) -> Result<[u8; 4], String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let weights = WeightFile::open(file.path(), &[Layer::linear(layer, 3, 2)])?;
        let mut bias = [0; 4];
        weights.read(weights.info("mid.to_q.bias").unwrap(), &mut bias).unwrap();
        Ok(bias)
    }

    #[test]
    fn the_first_vaes_names_and_shapes_are_read() {
        assert_eq!(open(&saved(&[2, 3, 1, 1]), "mid.to_q"), Ok([9; 4]));
    }

    #[test]
    fn weights_that_do_not_match_the_config_are_named() {
        assert!(
            open(&saved(&[3, 2]), "mid.to_q").unwrap_err().contains("mid.to_q.weight has the shape [3, 2]")
        );
        assert!(open(&saved(&[2, 3]), "mid.to_k").unwrap_err().contains("no tensor mid.to_k.weight"));
    }

    #[test]
    fn every_truncation_and_a_git_lfs_pointer_are_named() {
        let bytes = saved(&[2, 3]);
        for length in 0..bytes.len() {
            assert_eq!(open(&bytes[..length], "mid.to_q"), Err(CUT_SHORT.into()));
        }
        assert!(
            open(b"version https://git-lfs.github.com/spec/v1", "mid.to_q")
                .unwrap_err()
                .contains("git lfs pull")
        );
    }
}
