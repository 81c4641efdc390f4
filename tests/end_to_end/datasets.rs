//! Real-world image formats, captions and imported settings.

use std::fs;
use std::io::{Cursor, Write};
use std::path::PathBuf;

use coord_job::images::decode;
use coord_test_servers::cached;
use image::{ImageFormat, Rgb, RgbImage, imageops};
use serde_json::json;
use zip::write::SimpleFileOptions;

use crate::support::{AGREEMENT, Cluster, TestDir, disagreement, repository};

const ALONE: &str = "--device cpu --threads 1";
const RADEON_OWNERS: &str = "train_network.py --enable_bucket --min_bucket_reso=256 --max_bucket_reso=2048 \
    --pretrained_model_name_or_path=runwayml/stable-diffusion-v1-5 --train_data_dir=datasets/thing --resolution=512,512 \
    --output_dir=out --network_alpha=48 --save_model_as=safetensors --network_module=networks.lora --text_encoder_lr=5e-05 \
    --unet_lr=0.0001 --network_dim=96 --output_name=thing --lr_scheduler_num_cycles=1 --no_half_vae --learning_rate=0.0001 \
    --lr_scheduler=cosine --lr_warmup_steps=20 --train_batch_size=4 --max_train_steps=200 --save_every_n_epochs=1 \
    --mixed_precision=fp16 --save_precision=fp16 --optimizer_type=AdamW --max_grad_norm=1 --max_data_loader_n_workers=0 \
    --bucket_reso_steps=64 --save_every_n_steps=500 --bucket_no_upscale --noise_offset=0.0 --sample_sampler=euler \
    --sample_prompts=prompt.txt --sample_every_n_steps=25";

/// Each image in an unusual format, with the plain PNG that it should decode to.
fn image_pairs(folder: &str) -> Vec<(PathBuf, PathBuf)> {
    let files =
        fs::read_dir(cached("references/images").join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut image_pairs: Vec<_> = files
        .filter(|path| path.extension().unwrap() == "odd")
        .map(|odd| (odd.clone(), odd.with_extension("png")))
        .collect();
    image_pairs.sort();
    assert!(image_pairs.len() > 20);
    image_pairs
}

fn png(image: &RgbImage) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, ImageFormat::Png).unwrap();
    bytes.into_inner()
}

fn pattern(width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| Rgb([3 * x, 5 * y, x * y / 8].map(|value| value as u8)))
}

fn write_job(dir: &TestDir, name: &str, data: &str, rest: &str) {
    let base = repository("tests/fixtures/shapes-sd");
    dir.write(
        &format!("{name}.toml"),
        format!("model.base = {base:?}\noutput.precision = 'fp32'\nlora.rank = 8\n{rest}\n[[data]]\n{data}"),
    );
}

#[test]
fn unusual_image_files_decode_as_in_pillow_and_little_cms() {
    let mut wrong = Vec::new();
    for (folder, bound) in [("exact", 0.0), ("close", 1.5)] {
        for (odd, plain) in image_pairs(folder) {
            let theirs = image::open(plain).unwrap().into_rgb8();
            let error = decode(&fs::read(&odd).unwrap()).map(|ours| {
                let (is_alike, ours) =
                    (!ours.has_bad_profile && ours.dimensions() == theirs.dimensions(), ours.over_white());
                let sum: f64 = ours.iter().zip(theirs.iter()).map(|(a, b)| f64::from(a.abs_diff(*b))).sum();
                if is_alike { sum / ours.len() as f64 } else { f64::INFINITY }
            });
            if !error.as_ref().is_ok_and(|&error| error <= bound) {
                wrong.push(format!("{}: {error:?}", odd.display()));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_jpeg_is_read_without_its_end_marker_and_refused_when_cut_anywhere_before() {
    for name in ["plain", "restarts", "scans"] {
        let whole = fs::read(cached("references/images").join(format!("{name}.jpg"))).unwrap();
        let expected = decode(&whole).unwrap().over_white();
        let read = Vec::from_iter(
            (0..whole.len())
                .filter_map(|length| Some((whole.len() - length, decode(&whole[..length]).ok()?))),
        );
        assert!(read.iter().any(|(cut, _)| *cut == 2), "{name}");
        let wrong = Vec::from_iter(
            read.into_iter().filter_map(|(cut, image)| (image.over_white() != expected).then_some(cut)),
        );
        assert_eq!(wrong, [0; 0], "{name}");
    }
}

#[test]
fn one_error_lists_every_unusable_file() {
    let dir = TestDir::new();
    let data = format!(
        "images = {:?}\nprompt = 'p'\n[[data]]\nimages = 'none'",
        cached("references/images/refused")
    );
    write_job(&dir, "job", &data, "");
    let named = [
        "moving.png: it is an animation",
        "moving.webp: it is an animation",
        "moving.tiff: it is an animation",
        "moving.gif: it is an animation",
        "moving.avif: it is an animation",
        "cut.heic: it is damaged",
        "cut.avif: it is damaged",
        "hdr.heic: it is an HDR image",
        "raw.nef: it is a camera's raw",
        "cut.jpg: it is damaged",
        "cut-progressive.jpg: it is damaged",
        "image folder none",
    ];
    dir.coord("run job.toml --device cpu").failed(2, &named);
}

#[test]
fn a_dataset_in_unusual_lossless_formats_trains_like_plain_pngs() {
    let (dir, mut zip) = (TestDir::new(), zip::ZipWriter::new(Cursor::new(Vec::new())));
    let mut rows = String::new();
    for (number, (odd, plain)) in image_pairs("exact").into_iter().enumerate() {
        let caption = format!("a café circle, number {number}");
        dir.write(&format!("clean/{number:02}.png"), fs::read(&plain).unwrap());
        dir.write(&format!("clean/{number:02}.txt"), &caption);
        dir.write(&format!("listed/train/{number:02}.png"), fs::read(&plain).unwrap());
        rows += &format!("{}\n", json!({"file_name": format!("{number:02}.png"), "text": caption}));

        let marked = format!("\u{feff}{caption}\r\n");
        let saved = match number % 4 {
            0 => marked.into_bytes(),
            1 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            2 => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => caption.chars().map(|c| c as u8).collect(),
        };
        let stem = format!("мои фото/2_ 犬/{number:02}");
        let files = [
            (format!("{stem}.{}", ["JPG", "png", "Webp"][number % 3]), fs::read(odd).unwrap()),
            (format!("{stem}.{}", ["TXT", "caption"][number % 2]), saved),
            (format!("__MACOSX/{stem}.png"), b"fork".into()),
        ];
        for (name, bytes) in files {
            dir.write(&format!("odd/{name}"), &bytes);
            zip.start_file(name, SimpleFileOptions::DEFAULT).unwrap();
            zip.write_all(&bytes).unwrap();
        }
    }
    dir.write("odd set.zip", zip.finish().unwrap().into_inner());
    dir.write("listed/train/metadata.jsonl", rows);

    let train = |name, data| {
        write_job(&dir, name, data, "train = {epochs = 1, batch = 8}");
        dir.coord(&format!("run {name}.toml {ALONE}")).succeeded();
        dir.lora(name)
    };
    let clean = train("clean", "images = 'clean'\nrepeats = 2");
    assert_eq!(train("odd", "images = 'odd\\мои фото'\nencoding = 'cp1252'"), clean);
    assert_eq!(train("zipped", "images = 'odd set.zip'\nencoding = 'cp1252'"), clean);
    assert_eq!(train("listed", "images = 'listed'\nrepeats = 2"), clean);
    assert_ne!(train("garbled", "images = 'odd'\nencoding = 'cp1251'"), clean);
}

#[test]
fn a_slot_trains_on_its_randomly_augmented_image_and_prompt() {
    let (dir, wide) = (TestDir::new(), pattern(96, 64));
    let losses = |name: &str, image: &RgbImage, data: &str| {
        dir.write(&format!("{name}/a.png"), png(image));
        write_job(
            &dir,
            name,
            &format!("images = '{name}'\n{data}"),
            "train = {steps = 24, batch = 1, learning_rate = 1e-30}",
        );
        dir.coord(&format!("run {name}.toml {ALONE}")).succeeded();
        dir.report(name)["loss"].as_array().unwrap().clone()
    };
    // Counts the steps at which an augmented job's loss equals each plain job's. All use the same noise.
    let tally = |varied: Vec<_>, plain: &[&Vec<_>]| {
        let counts = plain.iter().map(|plain| plain.iter().zip(&varied).filter(|(a, b)| a == b).count());
        Vec::from_iter(counts)
    };
    let centre = losses("centre", &wide, "prompt = 'red, circle'");
    let others = [
        ("flip = true", losses("mirrored", &imageops::flip_horizontal(&wide), "prompt = 'red, circle'")),
        ("shuffle_tags = true", losses("swapped", &wide, "prompt = 'circle, red'")),
        ("caption_dropout = 0.5", losses("empty", &wide, "prompt = ''")),
        ("templates = ['[filewords]', 'a [name]']", losses("named", &wide, "prompt = 'a varied3'")),
    ];
    for (number, (key, other)) in others.iter().enumerate() {
        let counts = tally(
            losses(&format!("varied{number}"), &wide, &format!("prompt = 'red, circle'\n{key}")),
            &[&centre, other],
        );
        assert!(counts[0] > 0 && counts[1] > 0 && counts[0] + counts[1] == 24, "{key}: {counts:?}");
    }
    let left = losses("left", &imageops::crop_imm(&wide, 0, 0, 64, 64).to_image(), "prompt = 'red, circle'");
    let counts =
        tally(losses("cropped", &wide, "prompt = 'red, circle'\ncrop = 'random'"), &[&centre, &left]);
    assert!(counts[0] > 0 && counts[1] > 0 && counts[0] + counts[1] < 24, "{counts:?}");
}

#[test]
fn buckets_and_augmentation_train_alike_on_one_worker_and_two_and_are_encoded_once() {
    let cluster = Cluster::start();
    let (dir, _agents) = (&cluster.dir, ["a", "b"].map(|name| cluster.agent(name, "")));
    for (number, (width, height)) in
        [(500, 40), (90, 60), (91, 60), (50, 120), (64, 64), (7, 9)].into_iter().enumerate()
    {
        dir.write(&format!("shapes/{number}.png"), png(&pattern(width, height)));
    }
    let data = "images = 'shapes'\nprompt = 'sks, red, <b>'\nflip = true\ncrop = 'random'\nshuffle_tags = true\ntag_dropout = 0.2";
    for (name, workers) in [("one", 1), ("two", 2)] {
        write_job(
            dir,
            name,
            data,
            &format!(
                "buckets = {{step = 16, upscale = false}}\ntrain.steps = 8\ncluster.workers = {workers}"
            ),
        );
        cluster.coord(&format!("submit {name}.toml")).succeeded();
    }
    assert!(disagreement(&dir.untrained(false), &dir.lora("one"), &dir.lora("two")) < AGREEMENT);
    assert!(cluster.logs("one").contains("encoding 6 images") && !cluster.logs("two").contains("encoding"));

    // The plan must show the dataset even when the coordinator is unreachable.
    let unreachable = dir
        .coord("plan two.toml --preview --token-file server/admin.token --server 127.0.0.1:0")
        .failed(1, &["cannot reach"]);
    assert!(
        unreachable.stdout.contains("192x16") && unreachable.stdout.contains("sks, red, <b>"),
        "{}",
        unreachable.stdout
    );
    let page = fs::read_to_string(dir.path("out/two/preview.html")).unwrap();
    assert!(
        page.matches("data:image/jpeg").count() == 6 && page.contains("&lt;b&gt;") && !page.contains("<b>")
    );
    let plan = dir.coord("plan two.toml --json").json();
    assert_eq!(plan["folders"], json!([{"name": "shapes", "pictures": 6, "captions": 0, "repeats": 1}]));
    assert_eq!(plan["buckets"][0], json!({"size": [16, 16], "pictures": 1}));
}

#[test]
fn a_radeon_owners_command_line_imports_and_trains() {
    let dir = TestDir::new();
    for number in 0..12 {
        let image = fs::read(repository(&format!("docs/examples/demo/images/{number:02}.png"))).unwrap();
        dir.write(&format!("datasets/thing/20_sks circle/{number}.png"), image);
    }
    dir.write("prompt.txt", "sks circle --w 64 --h 64 --s 4\n");
    let printed = dir.coord(&format!("import {RADEON_OWNERS} --out -")).succeeded().stdout;
    assert!(printed.contains("base = \"stable-diffusion-v1-5/stable-diffusion-v1-5\""), "{printed}");

    let import =
        format!("import {RADEON_OWNERS} --base {}", repository("tests/fixtures/shapes-sd").display());
    let output = dir.coord(&import).succeeded().stderr;
    assert!(
        output.contains("no_half_vae: the VAE")
            && output.contains("mixed_precision")
            && !output.contains("Not carried"),
        "{output}"
    );
    dir.coord(&import).failed(2, &["cannot write job.toml"]);
    dir.coord(&format!("run job.toml {ALONE}")).succeeded();

    let report = dir.report("thing");
    let files = Vec::from_iter(report["files"].as_array().unwrap().iter().map(ToString::to_string)).join(" ");
    assert!(
        ["thing-step00000060.safe", "thing-step00000180.safe", "thing-step00000025-00.png"]
            .iter()
            .all(|name| files.contains(name)),
        "{files}"
    );
    let mean =
        |steps: std::ops::Range<usize>| steps.map(|step| report["loss"][step].as_f64().unwrap()).sum::<f64>();
    assert!(mean(150..200) < mean(0..50));
    let saved = fs::read(dir.path("out/thing/thing.safetensors")).unwrap();
    let labels = safetensors::SafeTensors::read_metadata(&saved).unwrap().1.metadata().clone().unwrap();
    let keys = [
        "network_dim",
        "network_alpha",
        "unet_lr",
        "text_encoder_lr",
        "lr_scheduler",
        "lr_warmup_steps",
        "total_batch_size",
        "steps",
    ];
    assert_eq!(
        keys.map(|key| labels[&format!("ss_{key}")].as_str()),
        ["96", "48.0", "0.0001", "0.00005", "cosine", "20", "4", "200"]
    );
}
