//! Turns captions into token ids.

use crate::ModelError;

/// The id of a trained embedding's first vector. It lies beyond any vocabulary.
pub const NEW_TOKEN: u32 = 1 << 24;

/// How a job tokenizes its captions and prompts.
#[derive(Clone, Copy, Debug)]
pub struct TokenizeOptions<'a> {
    /// A long caption is split into this many chunks, which are encoded separately.
    pub chunks: usize,
    /// A textual inversion's placeholder token, and its number of vectors.
    pub placeholder: Option<(&'a str, u32)>,
    /// Whether brackets give words weights, for a family that has those.
    pub is_weighted: bool,
}

#[derive(Debug, PartialEq)]
pub struct Tokens {
    /// The ids for all of the model's text encoders, in a layout that only its family needs to know.
    pub ids: Vec<u32>,
    /// How many tokens were truncated.
    pub truncated: usize,
}

pub trait Tokenizer: Send + Sync {
    fn encode(&self, text: &str, options: TokenizeOptions) -> Result<Tokens, ModelError>;

    /// The ids of a text's words, without special tokens or padding.
    fn words(&self, text: &str) -> Result<Vec<u32>, ModelError>;

    /// How many of a caption's tokens fit in one chunk.
    fn chunk_capacity(&self) -> usize;

    fn end_token(&self) -> u32;

    /// How many tokens the denoiser gets for a prompt with these ids. Only prompts with equally many share a pass.
    fn context_length(&self, ids: &[u32]) -> usize {
        ids.len()
    }
}
