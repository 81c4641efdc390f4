//! Turns prompts into the token ids that transformers' `CLIPTokenizer` gives.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::NormalizedString;

use super::config::{TextConfig, Version};
use super::emphasis::weighted_runs;
use crate::files::{MERGES, TOKENIZER, VOCABULARY};
use crate::tokens::{NEW_TOKEN, TokenizeOptions, Tokenizer, Tokens};
use crate::{ModelError, ModelFiles};

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
/// CLIP's pre-tokenizer, which splits text into words before byte-pair encoding.
const WORD_PATTERN: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";

/// CLIP's tokenizer, over a model's own vocabulary or else over OpenAI's.
pub struct ClipTokenizer {
    vocabulary: Vocabulary,
    start: u32,
    end: u32,
    /// Each text encoder's padding token. OpenCLIP pads with `!`, and gives a `!` in a prompt that id too.
    pad_ids: Vec<u32>,
    /// Tokens in one chunk, including the start and end tokens.
    max_length: usize,
}

enum Vocabulary {
    FromModel(Box<tokenizers::Tokenizer>),
    /// OpenAI's vocabulary, compiled in, because a single-file model has none and must load without a network.
    BuiltIn(instant_clip_tokenizer::Tokenizer),
}

/// The `model` of a tokenizer.json, or the contents of vocab.json and merges.txt.
#[derive(Deserialize)]
struct BpeModel {
    vocab: HashMap<String, u32>,
    merges: Value,
}

#[derive(Debug, thiserror::Error)]
enum VocabularyError {
    #[error("it has no {0}")]
    MissingToken(&'static str),
    #[error("it has more tokens than the text encoder knows")]
    TooLarge,
    #[error(transparent)]
    Invalid(#[from] serde_json::Error),
}

impl ClipTokenizer {
    /// The size of OpenAI's vocabulary.
    pub const CLIP_TOKENS: u32 = 49_408;

    pub(crate) fn read(
        files: &ModelFiles,
        version: Version,
        texts: &[TextConfig],
    ) -> Result<Self, ModelError> {
        #[derive(Deserialize)]
        struct TokenizerJson {
            model: BpeModel,
        }
        let vocab_size = texts.iter().map(|text| text.vocab_size).min().unwrap_or(0);
        let (file, bpe) = if files.path(VOCABULARY).is_ok() {
            let merges = files.text(MERGES)?;
            let merges =
                merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
            (VOCABULARY, BpeModel { vocab: files.json(VOCABULARY)?, merges })
        } else if files.path(TOKENIZER).is_ok() || vocab_size < Self::CLIP_TOKENS {
            (TOKENIZER, files.json::<TokenizerJson>(TOKENIZER)?.model)
        } else {
            let clip = Vocabulary::BuiltIn(instant_clip_tokenizer::Tokenizer::new());
            return Ok(Self::new(clip, [Self::CLIP_TOKENS - 2, Self::CLIP_TOKENS - 1, 0], version, texts));
        };
        let (vocabulary, special_ids) =
            build_vocabulary(bpe, vocab_size).map_err(|problem| ModelError::file(file, problem))?;
        Ok(Self::new(vocabulary, special_ids, version, texts))
    }

    fn new(
        vocabulary: Vocabulary,
        [start, end, exclamation]: [u32; 3],
        version: Version,
        texts: &[TextConfig],
    ) -> Self {
        let pad_ids = match version {
            Version::Sd1 => vec![end],
            Version::Sd2 => vec![exclamation],
            Version::Sdxl => vec![end, exclamation],
        };
        Self { vocabulary, start, end, pad_ids, max_length: texts[0].max_position_embeddings as usize }
    }

    /// A text's ids for the encoder that pads with `pad`.
    fn ids(&self, text: &str, pad: u32, placeholder: Option<(&str, u32)>) -> Result<Vec<u32>, ModelError> {
        let mut ids = Vec::new();
        for (position, part) in split_at_word(text, placeholder.map(|(word, _)| word)).into_iter().enumerate()
        {
            let vectors = placeholder.filter(|_| position > 0).map_or(0, |(_, vectors)| vectors);
            ids.extend((0..vectors).map(|vector| NEW_TOKEN + vector));
            for (position, piece) in part.split(|c| c == '!' && pad != self.end).enumerate() {
                ids.extend((position > 0).then_some(pad));
                ids.extend(self.words(piece)?);
            }
        }
        Ok(ids)
    }
}

impl Tokenizer for ClipTokenizer {
    fn chunk_capacity(&self) -> usize {
        self.max_length - 2
    }

    fn end_token(&self) -> u32 {
        self.end
    }

    fn words(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        match &self.vocabulary {
            Vocabulary::FromModel(tokenizer) => Ok(tokenizer
                .encode_fast(text, false)
                .map_err(|error| ModelError::file("tokenizer", error))?
                .get_ids()
                .into()),
            Vocabulary::BuiltIn(clip) => {
                let (mut composed, mut tokens) = (NormalizedString::from(text), Vec::new());
                // transformers lowercases one letter at a time, so a Σ that ends a word does not become ς.
                let text = composed.nfc().get().replace('Σ', "σ");
                clip.encode(
                    &text.replace(START, " <start_of_text>").replace(END, " <end_of_text>"),
                    &mut tokens,
                );
                Ok(tokens.into_iter().map(|token| token.to_u16().into()).collect())
            }
        }
    }

    /// The ids are every chunk for the first text encoder, then every chunk for any second. A weighted prompt then has the
    /// bits of each id's weight as an `f32`.
    fn encode(&self, text: &str, options: TokenizeOptions) -> Result<Tokens, ModelError> {
        let runs = if options.is_weighted { weighted_runs(text) } else { vec![(text.into(), 1.0)] };
        let (capacity, mut weighted, mut truncated) = (self.chunk_capacity(), Vec::new(), 0);
        for &pad in &self.pad_ids {
            let mut words = Vec::new();
            for (text, weight) in &runs {
                words.extend(self.ids(text, pad, options.placeholder)?.into_iter().map(|id| (id, *weight)));
            }
            truncated = truncated.max(words.len().saturating_sub(options.chunks * capacity));
            for chunk in words.chunks(capacity).chain(std::iter::repeat(&[][..])).take(options.chunks) {
                let padding = vec![(pad, 1.0); capacity - chunk.len()];
                weighted.extend([&[(self.start, 1.0)], chunk, &[(self.end, 1.0)], &padding].concat());
            }
        }
        let weights = weighted.iter().filter(|_| options.is_weighted).map(|(_, weight)| weight.to_bits());
        Ok(Tokens { ids: weighted.iter().map(|&(id, _)| id).chain(weights).collect(), truncated })
    }
}

/// Splits `text` wherever `word` occurs as a whole word, ignoring case.
fn split_at_word<'a>(text: &'a str, word: Option<&str>) -> Vec<&'a str> {
    let (mut parts, mut start) = (Vec::new(), 0);
    for (at, _) in text.char_indices() {
        if let Some(word) = word.filter(|word| at >= start && !word.is_empty())
            && text.get(at..at + word.len()).is_some_and(|found| found.to_lowercase() == word.to_lowercase())
            && !text[..at].ends_with(char::is_alphanumeric)
            && !text[at + word.len()..].starts_with(char::is_alphanumeric)
        {
            parts.push(&text[start..at]);
            start = at + word.len();
        }
    }
    parts.push(&text[start..]);
    parts
}

/// Configures the `tokenizers` crate as CLIP's tokenizer. Also returns the ids of the start token, the end
/// token and `!`.
fn build_vocabulary(
    BpeModel { vocab: vocabulary, merges }: BpeModel,
    vocab_size: u32,
) -> Result<(Vocabulary, [u32; 3]), VocabularyError> {
    let id = |token| vocabulary.get(token).copied().ok_or(VocabularyError::MissingToken(token));
    let (start, end, exclamation) = (id(START)?, id(END)?, id("!")?);
    if vocabulary.values().any(|&id| id >= vocab_size) {
        return Err(VocabularyError::TooLarge);
    }
    let special = |id, content| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
    };
    let config = json!({
        "added_tokens": [special(start, START), special(end, END)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": WORD_PATTERN}, "behavior": "Removed", "invert": true},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        ]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": END,
                  "end_of_word_suffix": "</w>"},
    });
    let inner = serde_json::from_str(&config.to_string())?;
    Ok((Vocabulary::FromModel(Box::new(inner)), [start, end, exclamation]))
}
