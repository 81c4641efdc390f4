use std::fs;
use std::io::{Cursor, Write};

use image::{ImageFormat, RgbImage};
use proptest::prelude::*;
use zip::write::SimpleFileOptions;

use super::*;
use crate::images::tests::{encoded, phone_file};
use crate::{JobFile, LocalPaths};

/// A placeholder that `content` replaces with a PNG.
const IMAGE: &[u8] = b"image";

fn content(bytes: &[u8]) -> Vec<u8> {
    if bytes == IMAGE { encoded(RgbImage::new(4, 4), ImageFormat::Png) } else { bytes.into() }
}

fn zipped(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        zip.start_file(*name, SimpleFileOptions::DEFAULT).unwrap();
        zip.write_all(&content(bytes)).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// Writes `files`, and scans them with `keys` as the body of `[[data]]`.
fn read(keys: &str, files: &[(&str, &[u8])]) -> Result<Scan, String> {
    let root = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content(bytes)).unwrap();
    }
    let job = JobFile::parse(
        &format!("model.base = 'b'\n[[data]]\n{keys}"),
        &root.path().join("job.toml"),
        &LocalPaths,
    )
    .unwrap()
    .remove(0);
    scan(&job.data[0], &job.auxiliary_folders(), &|_, _| ()).map_err(|error| error.to_string())
}

fn summary(scan: &Scan) -> Vec<String> {
    scan.images
        .iter()
        .map(|found| format!("{} x{}: {}", found.name, found.repeats.get(), found.caption))
        .collect()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in {text}"));
}

#[test]
fn an_extension_that_no_caption_has_leaves_the_folders_words_or_is_an_error() {
    let read_in = |folder: &str| {
        let [image, caption] = ["a.png", "a.txt"].map(|name| format!("img/{folder}/{name}"));
        read("images = 'img'\ncaption_extension = '.unused'", &[(&image, IMAGE), (&caption, b"asleep")])
    };
    let scan = read_in("2_sks dog").unwrap();
    assert_eq!(summary(&scan), ["img/2_sks dog/a.png x2: sks dog"]);
    assert_has(&scan.warnings.concat(), &["`caption_extension`", "a.txt"]);
    assert_has(&read_in("plain").err().unwrap(), &["have no caption", "`caption_extension`, so correct it"]);
}

#[test]
fn with_wildcards_a_caption_keeps_its_lines_and_each_gets_the_prefix() {
    let files = [("dog/a.png", IMAGE), ("dog/a.txt", b"\xef\xbb\xbfasleep\r\n\r\n {wet|dry}  fur\r\n")];
    let scan = read("images = 'dog'\nwildcards = true\ncaption_prefix = 'sks,'", &files).unwrap();
    assert_eq!(
        (summary(&scan), scan.warnings),
        (vec!["dog/a.png x1: sks, asleep\nsks, {wet|dry} fur".into()], vec![])
    );
}

#[test]
fn images_are_found_by_content_and_junk_is_skipped() {
    let files = [
        ("dog/a.JPG", IMAGE),
        ("dog/A.TXT", b"\xef\xbb\xbfa\xc2\xa0dog,  asleep \r\n"),
        ("dog/b", IMAGE),
        ("dog/cafe\u{301}.png", IMAGE),
        ("dog/caf\u{e9}.png.txt", b"coffee"),
        ("dog/more/c.png", IMAGE),
        ("dog/more/c.caption", b"\n"),
        ("dog/._a.JPG", b"resource fork"),
        ("dog/a.JPG:Zone.Identifier", b""),
        ("dog/a.npz", b""),
        ("dog/Thumbs.db", b""),
        ("dog/.ipynb_checkpoints/a-checkpoint.png", IMAGE),
        ("dog/out/dog/.coord/lock", b""),
        ("dog/out/dog/samples/s.png", IMAGE),
        ("dog/class/a.png", IMAGE),
        ("dog/BMW.pdf", b"BMW is a make of car"),
        ("dog/b.txt.txt", b"hidden extensions"),
    ];
    let scan = read("images = 'dog'\nprompt = 'sks'\n[prior]\nimages = 'dog/class'", &files).unwrap();
    assert_eq!(
        summary(&scan),
        [
            "dog/a.JPG x1: a dog, asleep",
            "dog/b x1: sks",
            "dog/cafe\u{301}.png x1: coffee",
            "dog/more/c.png x1: sks"
        ]
    );
    assert!(
        matches!(&scan.warnings[..], [a, b, c] if a.ends_with("BMW.pdf") && b.ends_with("c.caption") && c.ends_with("b.txt.txt")),
        "{:?}",
        scan.warnings
    );
}

#[test]
fn kohyas_folders_give_repeats_and_captions_from_the_parent_or_the_leaf() {
    let files = ["img/10_sks dog/a.png", "img/2_cat_toy/a.png", "img/0_off/a.png"].map(|name| (name, IMAGE));
    let found = |keys| summary(&read(keys, &files).unwrap());
    assert_eq!(
        found("images = 'img'"),
        ["img/10_sks dog/a.png x10: sks dog", "img/2_cat_toy/a.png x2: cat_toy"]
    );
    assert_eq!(found("images = 'img\\10_sks dog\\'"), ["10_sks dog/a.png x10: sks dog"]);
    assert_eq!(
        found("images = 'img/10_sks dog'\nrepeats = 3\nprompt = 'rex'\ncaption_suffix = 'outside'"),
        ["10_sks dog/a.png x3: rex outside"]
    );
    assert!(["2024_trip", "01_beach", "+1_x", "dog"].into_iter().all(|name| Concept::of(name).is_none()));
}

#[test]
fn every_unusable_file_is_named_at_once() {
    let files = [
        ("d/a.png", &content(IMAGE)[..40]),
        ("d/b.jpg", b"\0\0\0\x0cJXL \r\n\x87\n"),
        ("d/c.png", IMAGE),
        ("d/c.txt", b"caf\xe9"),
        ("d/d.png", IMAGE),
        ("d/d.txt", b"one"),
        ("d/d.caption", b"another"),
        ("d/e.webp", b""),
        ("d/f.png", IMAGE),
        ("d/f.txt", &[b'a'; 70_000]),
        ("d/g.png", IMAGE),
    ];
    let expected = [
        "a.png: it is damaged",
        "b.jpg: it is a JPEG XL image",
        "c.txt: it is not UTF-8",
        "d.caption has another caption",
        "e.webp: it is empty",
        "f.txt: it is larger than 64",
        "g.png, have no caption",
    ];
    assert_has(&read("images = 'd'", &files).unwrap_err(), &expected);
}

#[test]
fn a_code_page_is_decoded_on_request_beside_unicode() {
    let files =
        [("d/a.png", IMAGE), ("d/a.txt", b"\x8c\xa2"), ("d/b.png", IMAGE), ("d/b.txt", "猫".as_bytes())];
    assert_eq!(
        summary(&read("images = 'd'\nencoding = 'cp932'", &files).unwrap()),
        ["d/a.png x1: 犬", "d/b.png x1: 猫"]
    );
    assert_has(
        &read("images = 'd'\nencoding = 'iso-8859-2'", &files).unwrap_err(),
        &["a.txt: it is neither UTF-8 nor ISO-8859-2"],
    );
}

#[test]
fn the_three_kinds_of_metadata_say_the_same() {
    let tables: [(_, _, &[u8]); 3] = [
        ("", "d/train/metadata.jsonl", b"{\"file_name\": \"a.png\", \"text\": \"a dog, sks\"}\r\n\r\n{\"file_name\": \"gone.png\", \"text\": \"\"}"),
        ("metadata = 'm.jsonl'", "m.jsonl", br#"{"image_path": "train/a.png", "caption": "a dog", "tags": "sks"}"#),
        ("metadata = 'd/m.json'", "d/m.json", br#"{"D:\\old\\train\\a": {"caption": "a dog", "tags": ["sks"]}}"#),
    ];
    for (key, name, table) in tables {
        let scan = read(
            &format!("images = 'd'\nprompt = 'p'\n{key}"),
            &[("d/train/a.png", IMAGE), ("d/z/a.png", IMAGE), (name, table)],
        )
        .unwrap();
        assert_eq!(summary(&scan), ["d/train/a.png x1: a dog, sks", "d/z/a.png x1: p"], "{name}");
        assert_eq!(scan.warnings.len(), usize::from(key.is_empty()));
    }
    let rows = b"{\"file_name\": \"a.png\", \"text\": \"x\", \"prompt\": \"y\"}\nnot json";
    let error = read("images = 'd'", &[("d/a.png", IMAGE), ("d/metadata.jsonl", rows)]).unwrap_err();
    assert_has(&error, &["metadata.jsonl:1: set `caption_column`", "metadata.jsonl:2: it is no JSON"]);
}

#[test]
fn a_zip_reads_like_its_folder_and_stays_within_bounds() {
    let unzip = |zip: &[u8]| read("images = 'p.zip'", &[("p.zip", zip)]);
    let scan = unzip(&zipped(&[("5_犬\\a.png", IMAGE), ("__MACOSX/5_犬/._a.png", b"fork")])).unwrap();
    assert_eq!((summary(&scan), scan.images[0].path.exists()), (vec!["p/5_犬/a.png x5: 犬".into()], true));

    assert_has(&unzip(&zipped(&[("a.png", b"?")])).unwrap_err(), &["p.zip/a.png: it is not a JPEG"]);
    assert_has(&unzip(&zipped(&[("../a.png", IMAGE)])).unwrap_err(), &["points outside"]);
    let mut zip = zipped(&[("a.png", IMAGE)]);
    assert_has(&unzip(&zip[..60]).unwrap_err(), &["nor a whole zip"]);
    let directory = zip.windows(4).position(|mark| mark == b"PK\x01\x02").unwrap();
    zip[directory + 27] = 0x7f;
    assert_has(&unzip(&zip).unwrap_err(), &["would grow over 100 times"]);
}

#[test]
fn a_mask_must_be_there_and_have_its_images_shape() {
    let wide = encoded(RgbImage::new(8, 4), ImageFormat::Png);
    let files = [
        ("d/a.jpg", IMAGE),
        ("d/b.jpg", IMAGE),
        ("d/c.jpg", IMAGE),
        ("d/masks/A.PNG", IMAGE),
        ("d/masks/b.png", &wide),
    ];
    let error = read("images = 'd'\nprompt = 'p'\nmask = 'd/masks'", &files).unwrap_err();
    assert_has(&error, &["b.png: it is 8x4", "c.jpg: it has no mask"]);
    assert_eq!(error.lines().count(), 3);
}

#[cfg(unix)]
#[test]
fn links_are_followed_once() {
    let root = tempfile::tempdir().unwrap();
    let [folder, elsewhere] = ["d", "elsewhere"].map(|name| root.path().join(name));
    [&folder, &elsewhere].iter().for_each(|path| fs::create_dir(path).unwrap());
    fs::write(elsewhere.join("a.png"), content(IMAGE)).unwrap();
    std::os::unix::fs::symlink(&elsewhere, folder.join("linked")).unwrap();
    std::os::unix::fs::symlink(&folder, elsewhere.join("back")).unwrap();
    let source = DataSource::plain(folder.clone(), Some("p".into()));
    assert_eq!(summary(&scan(&source, &[], &|_, _| ()).unwrap()), ["d/linked/a.png x1: p"]);
    std::os::unix::fs::symlink("nothing", folder.join("b.png")).unwrap();
    assert_has(&scan(&source, &[], &|_, _| ()).unwrap_err().to_string(), &["b.png: it is a link to nothing"]);
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn a_caption_reads_the_same_however_it_was_saved(
        words in prop::collection::vec("[a-zA-Z,()éß犬😀]{1,8}", 1..10),
        space in " |  |\t|\u{a0}",
        end in "|\n|\r\n|\r| \r\n\r\n",
        encoding in 0..4,
    ) {
        let text = format!("\u{feff}{}{end}", words.join(&space));
        let bytes: Vec<u8> = match encoding {
            0 => text[3..].into(),
            1 => text.into(),
            2 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        let scan = read("images = 'd'", &[("d/a.png", IMAGE), ("d/a.txt", &bytes)]).unwrap();
        prop_assert_eq!((&scan.images[0].caption, scan.warnings), (&words.join(" "), vec![]));
    }
}

#[test]
fn a_metadata_row_without_text_is_named_by_its_line() {
    let rows = br#"{"file_name": "a.png", "text": "a"}

{"file_name": "b.png", "text": " "}"#;
    let files = [("d/a.png", IMAGE), ("d/b.png", IMAGE), ("d/metadata.jsonl", &rows[..])];
    assert_has(&read("images = 'd'", &files).unwrap_err(), &["b.png", "metadata.jsonl:3 is empty"]);
    assert_has(
        &read("images = 'd'\nprompt = 'p'", &files).unwrap().warnings[0],
        &["metadata.jsonl:3 (b.png)"],
    );
}

#[test]
fn metadata_csv_is_read_as_spreadsheets_save_it() {
    let scan = |table: &[u8]| {
        read("images = 'd'", &[("d/0.png", IMAGE), ("d/1.png", IMAGE), ("d/metadata.csv", table)])
    };
    let wide = "\u{feff}file_name\ttext\r\n0.png\ta red ball, on grey\r\n1.png\ta \"blue\" ball\r\n";
    let tables = [
        b"file_name,text\n0.png,\"a red ball, on grey\"\n1.png,\"a \"\"blue\"\" ball\"".to_vec(),
        "\u{feff}Table 1\r\nFile Name;Text;;\r\n0.png;a red ball, on grey;;\r\n1.png;\"a \"\"blue\"\"\nball\";;\r\n;;;\r\n".into(),
        b"sep=;\rtext ; file_name\ra red ball, on grey; 0.png\r\ra \"blue\" ball;1.png\r".to_vec(),
        wide.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for table in tables {
        let scan = scan(&table).unwrap();
        assert_eq!(summary(&scan), ["d/0.png x1: a red ball, on grey", "d/1.png x1: a \"blue\" ball"]);
        assert_eq!(scan.warnings, [""; 0]);
    }
    assert_has(
        &scan(b"file_name,text\r\n0.png,a\r\n\r\n1.png,red, round").unwrap_err(),
        &["metadata.csv:4", "quotes"],
    );
    assert_has(&scan(b"0.png,a\n1.png,b").unwrap_err(), &["metadata.csv:1", "file_name"]);
}

#[test]
fn a_name_in_a_code_page_becomes_a_caption_only_with_its_encoding() {
    // The placeholder has as many bytes as the GBK for 小狗, so the zip's offsets stay right.
    let mut zip = zipped(&[("5_QQQQ/a.png", IMAGE)]);
    while let Some(at) = zip.windows(4).position(|bytes| bytes == b"QQQQ") {
        zip[at..at + 4].copy_from_slice(b"\xd0\xa1\xb9\xb7");
    }
    let scan = |keys: &str| read(&format!("images = 'd.zip'\n{keys}"), &[("d.zip", &zip)]);
    assert_has(&scan("").unwrap_err(), &["a.png", "encoding ="]);
    assert_eq!(summary(&scan("encoding = 'gbk'").unwrap()), ["d/5_小狗/a.png x5: 小狗"]);
    assert_eq!(scan("prompt = 'a dog'").unwrap().images[0].caption, "a dog");
}

#[test]
fn a_phones_files_are_read_and_a_jpeg_copy_is_left_out() {
    let [heic, avif, gif, unended] =
        ["IMG_1.HEIC", "web.avif", "still.gif", "no-end-marker.jpg"].map(phone_file);
    let mut photo = crate::images::decode(&heic).unwrap().over_white();
    let copy = encoded(photo.clone(), ImageFormat::Jpeg);
    image::imageops::invert(&mut photo);
    let other = encoded(photo, ImageFormat::Jpeg);
    let files = [
        ("d/1.HEIC", &heic),
        ("d/1.JPG", &copy),
        ("d/2.heic", &heic),
        ("d/2.jpg", &other),
        ("d/3.avif", &avif),
        ("d/4.gif", &gif),
        ("d/5.jpg", &unended),
    ];
    let scan = read("images = 'd'\nprompt = 'p'", &files.map(|(name, bytes)| (name, &bytes[..]))).unwrap();
    assert_eq!(
        Vec::from_iter(scan.images.iter().map(|image| &image.name[2..])),
        ["1.HEIC", "2.heic", "2.jpg", "3.avif", "4.gif", "5.jpg"]
    );
    assert_has(&scan.warnings[0], &["the same photo", "1.JPG"]);
    assert_has(&scan.warnings[1], &["end marker", "5.jpg"]);
}
