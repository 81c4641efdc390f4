use std::fs;

use coord_model::{Download, ModelFiles};
use image::RgbImage;

use super::*;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/shapes-sd");

/// Reviews an upload of a wide image with a caption and a square one without, beside a file that is not uploaded.
fn reviewed(preset: Preset, keys: &[(&str, &str)], more: &[(&str, &str)]) -> Review {
    let server = tempfile::tempdir().unwrap();
    let folder = &server.path().join("images");
    fs::create_dir(folder).unwrap();
    RgbImage::new(128, 64).save(folder.join("a.png")).unwrap();
    RgbImage::new(64, 64).save(folder.join("b.png")).unwrap();
    for (name, text) in [("a.txt", "a dog"), ("../secret.txt", "hush")].iter().chain(more) {
        fs::write(folder.join(name), text).unwrap();
    }
    let locate = &mut |request: &ModelRequest| {
        let stored =
            (request.base.name_or_path == "shapes").then(|| ModelFiles::in_folder(Path::new(MODEL)).unwrap());
        let located = coord_model::locate(
            &ModelRequest { stored, ..request.clone() },
            Download::HeadersOnly,
            &mut |_, _, _| (),
        );
        located.map(Arc::new).map_err(|error| error.to_string())
    };
    let keys = [(BASE_KEY, "shapes"), ("data.prompt", "sks")]
        .iter()
        .chain(keys)
        .map(|&(key, text)| (key.into(), text.into()));
    let workspace = Workspace {
        folder,
        overlay: &Overlay::default(),
        locate,
        known: HashMap::new(),
        digest_cache: server.path(),
    };
    let review = review(&DraftSettings { preset, keys: keys.collect() }, workspace);
    let shown = serde_json::to_string(&review).unwrap();
    assert!(!shown.contains(server.path().to_str().unwrap()) && !shown.contains("hush"), "{shown}");
    review
}

#[test]
fn a_preset_gives_a_job_and_a_key_overrides_it() {
    let trained = |preset, keys: &[_]| {
        let review = reviewed(preset, keys, &[]);
        assert_eq!(review.problems, []);
        let manifest = &review.bundles[0].manifest;
        (
            manifest.steps(),
            manifest.augmentations.iter().any(|augmentation| augmentation.flip),
            manifest.model_schedule().is_due(100),
        )
    };
    assert_eq!(
        [Preset::Subject, Preset::Style, Preset::Quick].map(|preset| trained(preset, &[])),
        [(400, false, true), (400, true, true), (200, false, false)]
    );
    assert_eq!(trained(Preset::Subject, &[("train.steps", "4000")]), (4000, false, false));
    assert_eq!(trained(Preset::Subject, &[("train.epochs", "6"), ("output.every", "")]), (3, false, false));
}

#[test]
fn the_stored_settings_do_not_name_the_results_folder_as_the_images() {
    let inputs = flatten(&reviewed(Preset::Subject, &[], &[]).bundles[0].inputs);
    assert_eq!([&inputs["data.images"], &inputs[BASE_KEY]], ["uploaded", "shapes"]);
}

#[test]
fn an_image_has_its_crop_and_the_caption_that_can_be_edited() {
    let review = reviewed(Preset::None, &[("data.caption_prefix", "zwx,")], &[]);
    let [wide, square] = &review.images[..] else { panic!("{:?}", review.images) };
    assert_eq!((&wide.path[..], wide.caption.as_deref(), wide.kept), ("a.png", Some("a dog"), (0.5, 1.0)));
    assert_eq!(
        (square.caption.as_deref(), square.fallback.as_deref(), square.size.width),
        (None, Some("zwx, sks"), 64)
    );
}

#[test]
fn a_problem_names_its_key_and_the_images_are_still_shown() {
    let cases = [
        ("lora.rank", "0", "lora.rank", "1024"),
        (BASE_KEY, "", BASE_KEY, "choose a model"),
        (BASE_KEY, "/etc", BASE_KEY, "only uploaded files"),
        (BASE_KEY, "http://127.0.0.1:1/a.safetensors", BASE_KEY, "does not exist"),
        ("samples.file", "../secret.txt", "samples.file", "only uploaded files"),
        ("data.images", "other", "data.images", "cannot read the image folder other"),
        ("data.prompt", "", "data.prompt", "missing for 1 of the images"),
        ("prior.count", "3", "prior", "needs a `prompt`"),
    ];
    for (key, text, shown_at, words) in cases {
        let review = reviewed(Preset::Subject, &[(key, text)], &[]);
        let [problem] = &review.problems[..] else { panic!("{key}: {:?}", review.problems) };
        assert!(problem.key.as_deref() == Some(shown_at) && problem.text.contains(words), "{problem:?}");
        assert_eq!((review.images.len(), review.bundles.len()), (2, 0), "{key}");
    }
}

#[test]
fn a_problem_names_its_file() {
    let review = reviewed(Preset::Subject, &[], &[("c.jpg", "no JPEG"), ("b.txt", "{\\rtf1")]);
    assert_eq!(
        Vec::from_iter(review.problems.iter().map(|problem| problem.file.as_deref())),
        [Some("c.jpg"), Some("b.png")]
    );
}
