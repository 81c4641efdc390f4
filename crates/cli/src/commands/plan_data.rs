//! The half of `coord plan` that needs no device: images, captions, buckets and steps.

use std::fs;
use std::path::Path;

use anyhow::Context;
use coord_job::bundle::{Bundle, FolderSummary};
use coord_job::preview::contact_sheet;
use coord_proto::counted;
use serde_json::{Value, json};

use crate::failure::{Failure, Outcome};
use crate::terminal::{print, print_status, print_table};

pub fn as_json(Bundle { manifest, folders, .. }: &Bundle) -> Value {
    let folder = |folder: &FolderSummary| json!({"name": folder.name, "pictures": folder.images, "captions": folder.captions, "repeats": folder.repeats});
    let buckets =
        manifest.buckets().into_iter().map(|(size, images)| json!({"size": size, "pictures": images}));
    json!({
        "name": manifest.name,
        "model": manifest.model.name,
        "revision": manifest.model.revision,
        "pictures": manifest.images.len(),
        "class_pictures": manifest.class_images.len(),
        "folders": Vec::from_iter(folders.iter().map(folder)),
        "buckets": Vec::from_iter(buckets),
        "resolution": manifest.resolution(),
        "steps": manifest.steps(),
        "batch": manifest.settings.train.batch,
    })
}

pub fn show(Bundle { manifest, spec, folders, .. }: &Bundle) {
    let (steps, batch) = (manifest.steps(), manifest.settings.train.batch.get());
    let epochs = f64::from(steps) * f64::from(batch) / manifest.epoch_slots() as f64;
    let (images, classes) =
        (counted(manifest.images.len(), "image"), counted(manifest.class_images.len(), "class image"));
    print(format_args!(
        "{}: {} for {} ({})",
        manifest.name,
        manifest.settings.method.noun(),
        manifest.model.name,
        spec.name()
    ));
    if let Some(lora) = manifest.trainable().lora() {
        let adapters = lora.adapters(&**spec);
        let parameters: u64 = adapters.iter().flat_map(|own| &own.parameters).map(|own| own.count()).sum();
        let (kind, dora) = (lora.structure.kind.name(), if lora.structure.dora { " with DoRA" } else { "" });
        print(format_args!(
            "{kind}{dora} on {}, with {parameters} parameters",
            counted(adapters.len(), "layer")
        ));
    }
    print(format_args!("{images} and {classes} at {}", manifest.resolution()));
    print(format_args!(
        "{} of batch {batch}, which is {epochs:.1} epochs\n\n",
        counted(steps as usize, "step")
    ));
    let row = |folder: &FolderSummary| {
        let fallback = folder.fallback.clone().unwrap_or_default();
        [
            folder.name.clone(),
            folder.images.to_string(),
            folder.repeats.to_string(),
            folder.captions.to_string(),
            fallback,
        ]
    };
    print_table(["FOLDER", "IMAGES", "REPEATS", "CAPTIONS", "OTHERWISE"], folders.iter().map(row));
    print("");
    let buckets = manifest.buckets();
    if buckets.keys().ne([&manifest.resolution()]) {
        print_table(
            ["BUCKET", "IMAGES"],
            buckets.into_iter().map(|(size, count)| [size.to_string(), count.to_string()]),
        );
        print("");
    }
}

pub fn write_preview(bundle: &Bundle, path: &Path) -> Outcome {
    if path.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("html")) {
        return Err(Failure::bad_input(anyhow::anyhow!(
            "the preview is a web page; give --preview a name that ends in .html"
        )));
    }
    let page = contact_sheet(&bundle.manifest, &|blob| bundle.files.get(blob).cloned());
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, page));
    written.with_context(|| format!("cannot write {}", path.display())).map_err(Failure::bad_input)?;
    print_status(format_args!("wrote {}", path.display()));
    Ok(())
}
