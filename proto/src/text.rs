use std::error::Error;
use std::io::{self, ErrorKind};

/// Makes text from another machine or a file safe to print on one line of a terminal.
pub fn printable(text: &str) -> String {
    // Bidirectional overrides could make one name look like another.
    let is_unprintable =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unprintable(c) { ' ' } else { c }).collect()
}

/// A count with its noun, such as "1 image" or "12 images". The noun's plural must end in a plain "s".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The innermost error's message. Transports wrap the useful text in layers of "transport error". A broken
/// connection is described in plain words, since TLS and socket libraries describe their own workings.
pub fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    match error.downcast_ref().map(io::Error::kind) {
        Some(
            ErrorKind::UnexpectedEof
            | ErrorKind::ConnectionReset
            | ErrorKind::ConnectionAborted
            | ErrorKind::BrokenPipe,
        ) => "the other end closed the connection".into(),
        Some(ErrorKind::TimedOut | ErrorKind::WouldBlock) => "the other end does not answer".into(),
        _ => error.to_string(),
    }
}

/// A duration in its two largest units, such as `1h 20m`.
pub fn duration(seconds: f64) -> String {
    let whole = std::time::Duration::from_secs(seconds.ceil().min(1e10) as u64);
    humantime::format_duration(whole).to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
}
