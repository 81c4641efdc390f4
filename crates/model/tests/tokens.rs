//! Compares token ids with those of transformers, which tests/peers/write_tokens.py recorded.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use coord_model::{Model, ModelFiles, TokenizeOptions};
use coord_test_servers::cached;
use serde_json::Value;

const ONE_CHUNK: TokenizeOptions = TokenizeOptions { chunks: 1, placeholder: None };

fn random_model(family: &str) -> ModelFiles {
    ModelFiles::in_folder(&cached("references").join(family)).unwrap()
}

fn assert_matches(files: &ModelFiles, column: &str) {
    let tokenizer = Model::open(files).unwrap().tokenizer;
    let cases: Vec<Value> =
        serde_json::from_slice(&std::fs::read(cached("references/tokens.json")).unwrap()).unwrap();
    assert!(cases.len() > 5);
    for case in cases {
        let tokens = tokenizer.encode(case["prompt"].as_str().unwrap(), ONE_CHUNK).unwrap();
        assert_eq!(Value::from(tokens.ids), case[column], "{}", case["prompt"]);
    }
}

#[test]
fn ids_match_transformers_from_vocab_json_and_tokenizer_json() {
    let mut files =
        ModelFiles::in_folder(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/shapes-sd"))
            .unwrap();
    assert_matches(&files, "shapes");

    let vocabulary = files.0.remove("tokenizer/vocab.json").unwrap();
    files.0.insert("tokenizer/tokenizer.json".into(), vocabulary.with_file_name("tokenizer.json"));
    assert_matches(&files, "shapes");
}

#[test]
fn ids_match_transformers_with_clips_vocabulary_from_a_folder_or_built_in() {
    for (family, column) in [("sd15", "clip"), ("sd21", "open_clip")] {
        let mut files = random_model(family);
        assert_matches(&files, column);
        files.0.retain(|name, _| !name.starts_with("tokenizer/"));
        assert_matches(&files, column);
    }
}

#[test]
fn truncated_tokens_are_counted_and_a_placeholder_matches_only_whole_words() {
    let tokenizer = Model::open(&random_model("sd15")).unwrap().tokenizer;
    assert_eq!(tokenizer.encode(&"dog ".repeat(80), ONE_CHUNK).unwrap().truncated, 5);
    assert_eq!(
        tokenizer.encode(&"dog ".repeat(230), TokenizeOptions { chunks: 3, ..ONE_CHUNK }).unwrap().truncated,
        5
    );
    let ids = tokenizer
        .encode("Rex, rexes and T-rex", TokenizeOptions { placeholder: Some(("rex", 2)), ..ONE_CHUNK })
        .unwrap()
        .ids;
    let new: Vec<_> = ids.iter().filter_map(|id| id.checked_sub(coord_model::NEW_TOKEN)).collect();
    assert_eq!(new, [0, 1, 0, 1]);
}
