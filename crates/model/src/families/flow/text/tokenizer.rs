//! Turns prompts into the token ids that each family's pipeline in diffusers gives its text encoders.
//!
//! Qwen's ids are not padded. FLUX.1's are CLIP's 77 and then T5's 512. Anima's are the number of Qwen's ids, those ids,
//! and then T5's.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::TextConfig;
use crate::families::flow::Kind;
use crate::families::flow::transformer::ZImageConfig;
use crate::families::sd::{ClipTokenizer, Version};
use crate::files::{ADDED_TOKENS, MERGES, TOKENIZER, VOCABULARY};
use crate::tokens::{TokenizeOptions, Tokenizer, Tokens};
use crate::{ModelError, ModelFiles};

/// The most tokens that a transformer is given.
pub const MAX_TOKENS: usize = 512;
/// The tokens of [`SYSTEM_PROMPT`], whose hidden states are dropped.
pub const SYSTEM_PROMPT_TOKENS: usize = 34;

/// Qwen-Image and Krea 2 were trained with this before every caption.
const SYSTEM_PROMPT: &str = "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, \
    quantity, text, spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n";
const USER: &str = "<|im_start|>user\n";
const ASSISTANT: &str = "<|im_end|>\n<|im_start|>assistant\n";
const ASSISTANT_TOKENS: usize = 5;
const QWEN_PADDING: &str = "<|endoftext|>";
/// Qwen's pre-tokenizer, which splits text into words before byte-pair encoding.
const QWEN_WORD_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const T5_PADDING: u32 = 0;

struct Vocabulary {
    inner: tokenizers::Tokenizer,
    /// T5's end of text, and Qwen's padding.
    end: u32,
}

impl Vocabulary {
    /// `required` are tokens that the vocabulary must have, beginning with the end token.
    fn new(config: &str, file: &str, required: &[&str], vocab_size: u32) -> Result<Self, ModelError> {
        let fail = |problem: String| ModelError::file(file, problem);
        let mut inner: tokenizers::Tokenizer = serde_json::from_str(config.trim_start_matches('\u{feff}'))
            .map_err(|error| fail(error.to_string()))?;
        // A file keeps the settings of the last call before it was saved.
        inner.with_padding(None).with_truncation(None).map_err(|error| fail(error.to_string()))?;
        let id = |token: &&str| {
            inner
                .token_to_id(token)
                .ok_or_else(|| fail(format!("it has no {token}, so it is another model's")))
        };
        let end = required.iter().map(id).collect::<Result<Vec<_>, _>>()?[0];
        if inner.get_vocab(true).into_values().any(|id| id >= vocab_size) {
            return Err(fail("it has more tokens than the text encoder knows".into()));
        }
        Ok(Self { inner, end })
    }

    fn qwen(files: &ModelFiles, kind: Kind, vocab_size: u32) -> Result<Self, ModelError> {
        let required: &[_] = match kind {
            Kind::Anima => &[QWEN_PADDING],
            Kind::Klein => &[QWEN_PADDING, "<|im_start|>", "<|im_end|>", "<think>", "</think>"],
            _ => &[QWEN_PADDING, "<|im_start|>", "<|im_end|>"],
        };
        if files.path(TOKENIZER).is_ok() || files.path(VOCABULARY).is_err() {
            return Self::new(&files.text(TOKENIZER)?, TOKENIZER, required, vocab_size);
        }
        let mut added = Vec::from_iter(files.json::<HashMap<String, u32>>(ADDED_TOKENS)?);
        added.sort_by_key(|&(_, id)| id);
        let added = added.into_iter().map(|(content, id)| {
            json!({"id": id, "content": content, "special": true, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        });
        let merges = files.text(MERGES)?;
        let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
        let config = json!({
            "added_tokens": Vec::from_iter(added),
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": QWEN_WORD_PATTERN}, "behavior": "Isolated", "invert": false},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
            ]},
            "model": {"type": "BPE", "vocab": files.json::<Value>(VOCABULARY)?, "merges": Vec::from_iter(merges)},
        });
        Self::new(&config.to_string(), VOCABULARY, required, vocab_size)
    }

    fn t5(files: &ModelFiles, kind: Kind, vocab_size: u32) -> Result<Self, ModelError> {
        let file = format!("{}/tokenizer.json", kind.t5_tokenizer_folder().unwrap_or_default());
        Self::new(&files.text(&file)?, &file, &["</s>"], vocab_size)
    }

    /// At most `limit` ids, without any that the tokenizer would add itself.
    fn ids(&self, text: &str, limit: usize) -> Result<Tokens, ModelError> {
        let encoded =
            self.inner.encode_fast(text, false).map_err(|error| ModelError::file("tokenizer", error))?;
        let all = encoded.get_ids();
        Ok(Tokens { ids: all[..all.len().min(limit)].into(), truncated: all.len().saturating_sub(limit) })
    }

    fn t5_ids(&self, text: &str) -> Result<Tokens, ModelError> {
        // Whitespace at the ends, and runs of it, make no token in SentencePiece. Saved pipelines differ in that.
        let mut tokens = self.ids(&Vec::from_iter(text.split_whitespace()).join(" "), MAX_TOKENS - 1)?;
        tokens.ids.push(self.end);
        Ok(tokens)
    }
}

struct QwenTokenizer {
    kind: Kind,
    qwen: Vocabulary,
    t5: Option<Vocabulary>,
}

struct FluxTokenizer {
    clip: ClipTokenizer,
    t5: Vocabulary,
}

pub fn read(files: &ModelFiles, kind: Kind, config: &TextConfig) -> Result<Box<dyn Tokenizer>, ModelError> {
    Ok(match config {
        TextConfig::Qwen { model, conditioner, .. } => Box::new(QwenTokenizer {
            kind,
            qwen: Vocabulary::qwen(files, kind, model.vocab_size)?,
            t5: conditioner
                .as_ref()
                .map(|own| Vocabulary::t5(files, kind, own.target_vocab_size))
                .transpose()?,
        }),
        TextConfig::ClipAndT5 { clip, t5 } => Box::new(FluxTokenizer {
            clip: ClipTokenizer::read(files, Version::Sd1, std::slice::from_ref(clip))?,
            t5: Vocabulary::t5(files, kind, t5.vocab_size)?,
        }),
    })
}

impl Tokenizer for QwenTokenizer {
    fn encode(&self, text: &str, _: TokenizeOptions) -> Result<Tokens, ModelError> {
        let (qwen, with_system_prompt) = (&self.qwen, MAX_TOKENS + SYSTEM_PROMPT_TOKENS);
        match (self.kind, &self.t5) {
            (_, Some(t5)) => {
                let (first, second) = (qwen.ids(text, MAX_TOKENS)?, t5.t5_ids(text)?);
                let ids = [vec![first.ids.len() as u32], first.ids, second.ids].concat();
                Ok(Tokens { ids, truncated: first.truncated.max(second.truncated) })
            }
            (Kind::Klein, _) => {
                qwen.ids(&format!("{USER}{text}{ASSISTANT}<think>\n\n</think>\n\n"), MAX_TOKENS)
            }
            (Kind::QwenImage, _) => {
                qwen.ids(&format!("{SYSTEM_PROMPT}{text}{ASSISTANT}"), with_system_prompt)
            }
            (Kind::Krea2, _) => {
                let mut tokens =
                    qwen.ids(&format!("{SYSTEM_PROMPT}{text}"), with_system_prompt - ASSISTANT_TOKENS)?;
                tokens.ids.extend(qwen.ids(ASSISTANT, usize::MAX)?.ids);
                Ok(tokens)
            }
            _ => qwen.ids(&format!("{USER}{text}{ASSISTANT}"), MAX_TOKENS),
        }
    }

    fn words(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        Ok(self.qwen.ids(text, usize::MAX)?.ids)
    }

    fn chunk_capacity(&self) -> usize {
        MAX_TOKENS
    }

    fn end_token(&self) -> u32 {
        self.qwen.end
    }

    fn context_length(&self, ids: &[u32]) -> usize {
        match self.kind {
            Kind::ZImage => ids.len().next_multiple_of(ZImageConfig::TOKEN_MULTIPLE),
            Kind::QwenImage | Kind::Krea2 => ids.len().saturating_sub(SYSTEM_PROMPT_TOKENS),
            _ => MAX_TOKENS,
        }
    }
}

impl Tokenizer for FluxTokenizer {
    /// CLIP gives only a pooled vector, so a caption that it truncates still reaches the transformer whole.
    fn encode(&self, text: &str, _: TokenizeOptions) -> Result<Tokens, ModelError> {
        let clip =
            self.clip.encode(text, TokenizeOptions { chunks: 1, placeholder: None, is_weighted: false })?;
        let Tokens { mut ids, truncated } = self.t5.t5_ids(text)?;
        ids.resize(MAX_TOKENS, T5_PADDING);
        Ok(Tokens { ids: [clip.ids, ids].concat(), truncated })
    }

    fn words(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        self.clip.words(text)
    }

    fn chunk_capacity(&self) -> usize {
        MAX_TOKENS
    }

    fn end_token(&self) -> u32 {
        self.clip.end_token()
    }

    fn context_length(&self, _: &[u32]) -> usize {
        MAX_TOKENS
    }
}
