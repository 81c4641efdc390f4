//! The settings that a new job in the browser starts from.

use coord_model::FlowIdentity;
use serde::{Deserialize, Serialize};
use toml::Table;

use crate::Override;
use crate::dataset::ScannedImage;
use crate::full_settings::to_text;
use crate::starter::{self, StarterJob};

const NAME: &str = "my-lora";
/// Stands for the model until one is chosen, so that the other keys can be checked.
const NO_BASE: &str = "?";

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    /// What `coord init` writes.
    #[default]
    Subject,
    Style,
    Quick,
    /// Only the keys' defaults.
    None,
}

impl Preset {
    pub(super) fn job_toml(
        self,
        images: &[ScannedImage],
        flow: Option<&FlowIdentity>,
        steps: Option<usize>,
    ) -> String {
        let changes: &[_] = match self {
            Self::Subject => &[],
            Self::Style => &["lora.rank=32", "data.flip=true"],
            Self::Quick => &["train.learning_rate=2e-4", "output.every="],
            Self::None => {
                return format!("name = '{NAME}'\n[model]\nbase = '{NO_BASE}'\n[[data]]\nimages = '.'");
            }
        };
        let steps = steps.or(matches!(self, Self::Quick).then_some(200));
        let job = StarterJob { name: NAME, base: NO_BASE, folder: ".", prompt: None, images, flow, steps };
        let mut whole: Table = starter::job_toml(&job).parse().unwrap_or_default();
        changes
            .iter()
            .flat_map(|change| change.parse())
            .for_each(|change: Override| change.apply(&mut whole));
        to_text(&whole)
    }
}
