//! Compares token ids with those of transformers, which tests/peers/write_tokens.py recorded.
#![allow(clippy::unwrap_used)]

use std::path::Path;

use coord_model::{Model, ModelFiles, TokenizeOptions, Tokenizer, read_spec};
use coord_test_servers::cached;
use serde_json::Value;

const ONE_CHUNK: TokenizeOptions = TokenizeOptions { chunks: 1, placeholder: None, is_weighted: false };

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

/// A flow-matching model's tokenizer with the real vocabularies. `qwen_files` are those that Qwen's is read from.
fn with_real_vocabularies(family: &str, qwen_files: &[&str]) -> Box<dyn Tokenizer> {
    let (mut files, real, configs) =
        (random_model(family), cached("references/vocabularies"), tempfile::tempdir().unwrap());
    for (name, path) in
        files.0.iter_mut().filter(|(name, _)| name.starts_with("text_") && name.ends_with("config.json"))
    {
        let config =
            std::fs::read_to_string(&path).unwrap().replace("vocab_size\": 512", "vocab_size\": 151936");
        *path = configs.path().join(name.replace('/', "-"));
        std::fs::write(path, config).unwrap();
    }
    files.0.extend(
        ["tokenizer_2", "t5_tokenizer"]
            .map(|t5| (format!("{t5}/tokenizer.json"), real.join("t5/tokenizer.json"))),
    );
    if family != "flux1" {
        files.0.retain(|name, _| !name.starts_with("tokenizer/"));
        files.0.extend(
            qwen_files.iter().map(|name| (format!("tokenizer/{name}"), real.join("qwen").join(name))),
        );
    }
    read_spec(&files).unwrap().tokenizer(&files).unwrap()
}

#[test]
fn each_flow_matching_family_gives_its_pipelines_ids_with_the_real_vocabularies() {
    let recorded: Value =
        serde_json::from_slice(&std::fs::read(cached("references/vocabularies/ids.json")).unwrap()).unwrap();
    let (prompts, families) = (recorded["prompts"].as_array().unwrap(), recorded["ids"].as_object().unwrap());
    assert!(prompts.len() > 5 && families.len() == 6);
    for (family, expected) in families {
        let older_files = ["vocab.json", "merges.txt", "added_tokens.json"];
        let tokenizer = with_real_vocabularies(
            family,
            if family == "qwen-image" { &older_files } else { &["tokenizer.json"] },
        );
        for (prompt, expected) in prompts.iter().zip(expected.as_array().unwrap()) {
            let tokens = tokenizer.encode(prompt.as_str().unwrap(), ONE_CHUNK).unwrap();
            assert_eq!(Value::from(tokens.ids), *expected, "{family}: {prompt}");
            assert_eq!(tokens.truncated > 0, Some(prompt) == prompts.last(), "{family}: {prompt}");
        }
    }
}
