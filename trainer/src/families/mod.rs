//! The model families, one module each.

pub mod flow;
pub mod sd;

use anyhow::{Context, Result};
use coord_model::Model;

use crate::family::Family;

const FAMILIES: [&dyn Family; 2] = [&sd::StableDiffusion, &flow::FlowMatching];

pub fn of(model: &Model) -> Result<&'static dyn Family> {
    let family = FAMILIES.into_iter().find(|family| family.owns(model));
    family.with_context(|| format!("this trainer does not implement {}", model.spec.name()))
}
