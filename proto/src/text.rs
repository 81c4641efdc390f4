use std::error::Error;

/// Makes text from another machine or a file safe to print on one line of a terminal.
pub fn printable(text: &str) -> String {
    // Bidirectional overrides could make one name look like another.
    let is_unprintable =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unprintable(c) { ' ' } else { c }).collect()
}

/// The innermost error's message. Transports wrap the useful text in layers of "transport error".
pub fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
