/// Why one value in job.toml is invalid. Each message says what to write instead.
#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    #[error("use a whole number")]
    Integer,
    #[error("use a whole number from {min} to {max}")]
    Count { min: u32, max: u32 },
    #[error("use a number that is zero or more, such as 0.5 or 1e-4")]
    NonNegative,
    #[error("use a probability from 0 to below 1, such as 0.1")]
    Probability,
    #[error("use an amount with its unit, such as 6GiB or 7500MiB")]
    Bytes,
    #[error("use a multiple of 8 from 16 to 4096, such as 512, or [width, height]")]
    Size,
    #[error(r#"{0}, or "auto""#)]
    Workers(Box<ValueError>),
    #[error(r#"use a number of steps, or a time such as "5m" or "90s""#)]
    Interval,
    #[error(r#"use a rate such as 1e-4, or a list with rising steps such as "0.01:100, 0.005:1000""#)]
    LearningRate,
    #[error(r#"use a number of steps, or a fraction of the job such as 0.05 or "5%""#)]
    Span,
    #[error(r#"use a number from 0.01 to 100, such as 3, or "resolution""#)]
    Shift,
    #[error("use a number from -10 to 10, such as 0")]
    Signed,
    #[error(r#"use a rate such as 1e-6, or a percentage such as "10%""#)]
    Floor,
    #[error("use 75, 150 or 225")]
    MaxTokens,
    #[error("use up to ten widths from 0.05 to 8 that begin and end with 1, such as [1, 2, 1]")]
    LayerStructure,
    #[error(r#"use "ddim", "euler", "euler_a" or "dpm++2m""#)]
    Sampler,
    #[error("in `--{option}`, {cause}")]
    PromptOption { option: String, cause: Box<ValueError> },
    #[error("a name is 1 to 200 bytes long")]
    NameLength,
    #[error(r#"a name becomes a file name, so it cannot start with a dot or contain / \ : * ? " < > |"#)]
    NameCharacters,
    #[error(r#"use a code page such as "windows-1252", "windows-1251", "shift_jis" or "gbk""#)]
    CodePage,
}
