use std::error::Error;

/// Text from another machine or a file, made safe for one line of a terminal.
pub fn printable(text: &str) -> String {
    // The marks that reverse the direction of text could make one name pass for another.
    let is_unprintable =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unprintable(c) { ' ' } else { c }).collect()
}

/// The innermost error: transports wrap the useful words in layers of "transport error".
pub fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
