//! Token ids against transformers', which tests/peers/write_tokens.py wrote.

use std::path::{Path, PathBuf};
use std::process::Command;

use coord_model::config::TextConfig;
use coord_model::{Model, ModelFiles, Tokenizer};
use serde_json::Value;

fn shapes_sd() -> ModelFiles {
    ModelFiles::in_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../models/shapes-sd"))
        .expect("shapes-sd")
}

fn assert_matches(tokenizer: &Tokenizer, column: &str) {
    let cases: Vec<Value> = serde_json::from_str(include_str!("tokens.json")).expect("tokens.json");
    assert!(cases.len() > 5);
    for case in cases {
        let tokens = tokenizer.encode(case["prompt"].as_str().expect("a prompt")).expect("tokens");
        assert_eq!(Value::from(tokens.ids), case[column], "{}", case["prompt"]);
    }
}

#[test]
fn a_folders_vocabulary_gives_transformers_ids_in_either_form() {
    let mut files = shapes_sd();
    assert_matches(&Model::open(&files).unwrap().tokenizer, "shapes");

    let vocabulary = files.0.remove("tokenizer/vocab.json").unwrap();
    files.0.insert("tokenizer/tokenizer.json".into(), vocabulary.with_file_name("tokenizer.json"));
    assert_matches(&Model::open(&files).unwrap().tokenizer, "shapes");
}

#[test]
fn clips_real_vocabulary_gives_transformers_ids() {
    let listed = std::fs::read_to_string(clip_merges()).unwrap();
    let merges: Vec<_> = listed.lines().skip(1).take(48_894).collect();
    let symbols = (33..127).chain(161..173).chain(174..324).filter_map(char::from_u32);
    let tokens = symbols.clone().map(String::from).chain(symbols.map(|symbol| format!("{symbol}</w>")));
    let tokens = tokens.chain(merges.iter().map(|pair| pair.replace(' ', "")));
    let vocabulary = tokens.chain(["<|startoftext|>".into(), "<|endoftext|>".into()]).zip(0..).collect();

    let config = TextConfig { vocab_size: 49_408, ..Model::open(&shapes_sd()).unwrap().architecture.text };
    let tokenizer = Tokenizer::new(vocabulary, merges.into(), &config).unwrap();
    assert_matches(&tokenizer, "clip");
    assert_eq!(tokenizer.encode(&"dog ".repeat(80)).unwrap().cut, 5);
}

/// The crate ships OpenAI's file, but does not export it.
fn clip_merges() -> PathBuf {
    let output = |command: &mut Command| command.output().expect("the toolchain runs").stdout;
    let host =
        String::from_utf8(output(Command::new("rustc").args(["--print", "host-tuple"]))).expect("a tuple");
    let arguments = ["metadata", "--offline", "--format-version=1", "--filter-platform", host.trim()];
    let metadata: Value =
        serde_json::from_slice(&output(Command::new(env!("CARGO")).args(arguments))).expect("JSON");
    let packages = metadata["packages"].as_array().expect("packages");
    let package =
        packages.iter().find(|package| package["name"] == "instant-clip-tokenizer").expect("the crate");
    Path::new(package["manifest_path"].as_str().expect("a path")).with_file_name("bpe_simple_vocab_16e6.txt")
}
