use std::collections::HashMap;

use crate::blocks::Layer;
use crate::single::Spellings;
use crate::stored::{Element, Index, TensorInfo};

/// The tensors that a network needs, by diffusers' names, wherever they are stored.
#[derive(Clone, Debug)]
pub struct Weights(HashMap<String, TensorInfo>);

impl Weights {
    /// Fails unless the files hold every one of `layers`, in its shape.
    pub(crate) fn find(files: &[&Index], layers: &[Layer], spellings: &Spellings) -> Result<Self, String> {
        let stored: HashMap<_, _> =
            files.iter().flat_map(|file| &file.tensors).map(|(name, info)| (modern(name), info)).collect();
        let is_single = files.iter().any(|file| file.has_any("model.diffusion_model."));
        let mut tensors = HashMap::new();
        for (name, shape) in layers.iter().flat_map(Layer::tensors) {
            let spelling = spellings.of(&name);
            let named = |name: &str| stored.get(&modern(name)).map(|&info| info.clone());
            // A VAE by itself has no prefix.
            let original =
                named(&spelling.name).or_else(|| named(spelling.name.strip_prefix("first_stage_model.")?));
            let original = original.map(|info| match spelling.third {
                Some(third) => info.third(third),
                None if spelling.transposed => info.transposed(),
                None => info,
            });
            let shown = if is_single { &spelling.name } else { &name };
            let info = named(&name).or(original).or_else(|| named(&format!("{}.weight", spelling.name)));
            let info = info.ok_or_else(|| format!("it has no tensor {shown}"))?.shaped(shown, &shape);
            tensors.insert(name, info.map_err(|error| error.to_string())?);
        }
        Ok(Self(tensors))
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.0.get(name)
    }

    /// The bytes of an element, as most of the values are stored.
    pub fn element_bytes(&self) -> u64 {
        let values = |is_wide| {
            self.0
                .values()
                .filter(|info| (info.element == Ok(Element::F32)) == is_wide)
                .map(TensorInfo::span)
                .sum::<u64>()
        };
        if 100 * values(true) > values(false) { 4 } else { 2 }
    }
}

/// One spelling for what different versions and tools have saved.
pub(crate) fn modern(name: &str) -> String {
    let renamed = [
        (".query.", ".to_q."),
        (".key.", ".to_k."),
        (".value.", ".to_v."),
        (".proj_attn.", ".to_out.0."),
        ("text_model.", ""),
        ("conditioner.embedders.0.model.", "cond_stage_model.model."),
    ];
    renamed.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new))
}
