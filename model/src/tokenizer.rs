use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::TextConfig;
use crate::files::{MERGES, TOKENIZER, VOCABULARY};
use crate::{ModelError, ModelFiles};

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
/// How CLIP cuts text into words.
const WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";

/// CLIP's tokenizer, over a model's own vocabulary.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    start: u32,
    end: u32,
    length: usize,
}

#[derive(Debug, PartialEq)]
pub struct Tokens {
    /// Always as many as the text encoder has positions.
    pub ids: Vec<u32>,
    /// How many tokens did not fit.
    pub cut: usize,
}

#[derive(Deserialize)]
struct Pieces {
    vocab: HashMap<String, u32>,
    merges: Value,
}

impl Tokenizer {
    pub(crate) fn read(files: &ModelFiles, config: &TextConfig) -> Result<Self, ModelError> {
        #[derive(Deserialize)]
        struct Whole {
            model: Pieces,
        }
        let (file, pieces) = if files.path(VOCABULARY).is_ok() {
            let merges = files.text(MERGES)?;
            let merges =
                merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
            (VOCABULARY, Pieces { vocab: files.json(VOCABULARY)?, merges })
        } else {
            (TOKENIZER, files.json::<Whole>(TOKENIZER)?.model)
        };
        Self::new(pieces.vocab, pieces.merges, config).map_err(|problem| ModelError::file(file, problem))
    }

    /// `merges` is a JSON list of pairs, each written as `"a b"` or `["a", "b"]`.
    pub fn new(vocabulary: HashMap<String, u32>, merges: Value, config: &TextConfig) -> Result<Self, String> {
        let id = |token| vocabulary.get(token).copied().ok_or_else(|| format!("it has no {token}"));
        let (start, end) = (id(START)?, id(END)?);
        if vocabulary.values().any(|&id| id >= config.vocab_size) {
            return Err("it has more tokens than the text encoder knows".into());
        }
        let special = |id, content| {
            json!({"id": id, "content": content, "special": true, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        };
        let description = json!({
            "added_tokens": [special(start, START), special(end, END)],
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Removed", "invert": true},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
            ]},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": END,
                      "end_of_word_suffix": "</w>"},
        });
        let inner = description.to_string().parse().map_err(|error| format!("{error}"))?;
        Ok(Self { inner, start, end, length: config.max_position_embeddings as usize })
    }

    pub fn encode(&self, text: &str) -> Result<Tokens, ModelError> {
        let encoding =
            self.inner.encode_fast(text, false).map_err(|error| ModelError::file("tokenizer", error))?;
        let (kept, cut) = encoding.get_ids().split_at(encoding.len().min(self.length - 2));
        let mut ids = [&[self.start], kept].concat();
        // SD 1 pads with the end token.
        ids.resize(self.length, self.end);
        Ok(Tokens { ids, cut: cut.len() })
    }
}
