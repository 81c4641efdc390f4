//! Joins the quantised weights of a safetensors file to their scales, which ComfyUI stores as tensors beside them.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use super::{Element, Index, Scale, TensorInfo, UnsupportedDtype, WeightFileError};

const DEFAULT_ROTATION: u32 = 256;
const MAX_ROTATION: u32 = 4096;
const MAX_DESCRIPTOR_BYTES: u64 = 4096;
const FORMATS: [&str; 3] = ["float8_e4m3fn", "float8_e5m2", "int8_tensorwise"];

/// Parts of tensor names that belong to other schemes. Such a weight would read as plausible numbers, but wrong ones.
const OTHER_SCHEMES: [(&str, &str); 6] = [
    (".quant_state.bitsandbytes__", "bitsandbytes' 4-bit format"),
    (".weight_scale_2", "nvfp4"),
    (".weight_scale_inv", "fp8 with a scale for each block"),
    (".weight_zero_point", "a format with zero points"),
    (".pre_quant_scale", "AWQ"),
    (".qweight", "SVDQuant, GPTQ or AWQ"),
];

/// How ComfyUI describes one quantised layer.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Descriptor {
    format: Option<String>,
    convrot: bool,
    convrot_groupsize: Option<u32>,
    /// Some tools nest the two keys above here.
    params: Option<Box<Descriptor>>,
}

impl Descriptor {
    fn parse(json: Value) -> Result<Self, WeightFileError> {
        match json {
            Value::String(format) => Ok(Self { format: Some(format), ..Self::default() }),
            object => serde_json::from_value(object).map_err(|_| WeightFileError::Malformed),
        }
    }

    /// A file of which only the header was downloaded has zeros in place of the text.
    fn read(tensor: &TensorInfo) -> Result<Self, WeightFileError> {
        let mut text = vec![0; tensor.span().min(MAX_DESCRIPTOR_BYTES) as usize];
        tensor.read(&mut text)?;
        match text.iter().all(|&byte| byte == 0) {
            true => Ok(Self::default()),
            false => Self::parse(serde_json::from_slice(&text).map_err(|_| WeightFileError::Malformed)?),
        }
    }

    fn rotation(&self) -> Option<u32> {
        let both = || [Some(self), self.params.as_deref()].into_iter().flatten();
        let size = both().find_map(|own| own.convrot_groupsize).unwrap_or(DEFAULT_ROTATION);
        both().any(|own| own.convrot).then_some(size)
    }
}

/// The header's descriptors, by layer.
fn declared(index: &Index) -> Result<HashMap<String, Descriptor>, WeightFileError> {
    #[derive(Deserialize)]
    struct Declared {
        #[serde(default)]
        layers: HashMap<String, Value>,
    }
    let json = index.metadata.get("_quantization_metadata").map_or("{}", String::as_str);
    let Declared { layers } = serde_json::from_str(json).map_err(|_| WeightFileError::Malformed)?;
    layers.into_iter().map(|(layer, json)| Ok((layer, Descriptor::parse(json)?))).collect()
}

/// Afterwards the index holds no scale or descriptor as a tensor of its own.
pub(super) fn attach(index: &mut Index) -> Result<(), WeightFileError> {
    let refuse = |scheme: &str| Err(WeightFileError::Quantization(scheme.escape_debug().to_string()));
    if let Some((_, scheme)) = OTHER_SCHEMES.iter().find(|(part, _)| index.has_any(part)) {
        return refuse(scheme);
    }
    let declared = declared(index)?;
    let mut layers = Vec::from_iter(
        index.tensors.keys().filter_map(|name| name.strip_suffix(".weight")).map(str::to_owned),
    );
    layers.sort();
    for layer in layers {
        let [descriptor, scale, older_scale, ..] =
            ["comfy_quant", "weight_scale", "scale_weight", "input_scale", "scale_input"]
                .map(|suffix| index.tensors.remove(&format!("{layer}.{suffix}")));
        // The header may name a layer without the file's prefix, such as `model.diffusion_model.`.
        let mut endings = std::iter::successors(Some(&layer[..]), |name| Some(name.split_once('.')?.1));
        let in_header = endings.find_map(|name| declared.get(name).cloned());
        let descriptor =
            in_header.map(Ok).or_else(|| descriptor.as_ref().map(Descriptor::read)).transpose()?;
        if let Some(format) = descriptor.as_ref().and_then(|descriptor| descriptor.format.as_deref())
            && !FORMATS.contains(&format)
        {
            return refuse(format);
        }
        let (Some(weight), Some(scale)) =
            (index.tensors.get_mut(&format!("{layer}.weight")), scale.or(older_scale))
        else {
            continue;
        };
        let rows = weight.shape.first().copied().unwrap_or(1);
        let Ok(values) = scale.shaped("", &[1]).or_else(|_| scale.shaped("", &[rows])) else {
            return refuse("a scale for each block of a row");
        };
        let rotation = descriptor.as_ref().and_then(Descriptor::rotation);
        match &weight.element {
            Ok(_) => {}
            // Rotated weights look the same as others, so nothing but a descriptor tells them apart.
            Err(UnsupportedDtype::I8) if descriptor.is_none() && values.span() > 1 => {
                return refuse("int8 by a tool that does not say whether it rotated them");
            }
            Err(UnsupportedDtype::I8) => weight.element = Ok(Element::I8),
            Err(other) => return refuse(&format!("{other} with scales")),
        }
        let is_power_of_four = |size: u32| size.is_power_of_two() && size.ilog2().is_multiple_of(2);
        let divides_rows = |size| matches!(weight.shape[..], [_, columns] if columns.is_multiple_of(size));
        if let Some(size) = rotation
            && !((4..=MAX_ROTATION).contains(&size) && is_power_of_four(size) && divides_rows(size))
        {
            return refuse(&format!("ConvRot in groups of {size}, which does not fit {layer}"));
        }
        weight.scale = Some(Box::new(Scale { values, rotation }));
    }
    index.tensors.retain(|name, _| !name.ends_with("scaled_fp8"));
    Ok(())
}
