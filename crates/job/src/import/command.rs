//! Parses command lines that are pasted from bash, cmd.exe, PowerShell, a notebook or a forum.

use super::ImportError;

/// Splits a command line into words. A backslash is kept, as in a Windows path, unless it continues a line or
/// escapes a space.
pub fn split_words(text: &str) -> Result<Vec<String>, ImportError> {
    let is_comment = |line: &&str| line.starts_with('#') || line.starts_with("::") || line.starts_with("```");
    let lines = crate::text::lines(text)
        .filter(|line| !is_comment(line))
        .map(|line| line.trim_end_matches(['^', '`']));
    let line = Vec::from_iter(lines.map(|line| line.strip_suffix(" \\").unwrap_or(line))).join(" ");

    let (mut words, mut word, mut closing) = (Vec::new(), None::<String>, None);
    let mut rest = line.chars();
    while let Some(c) = rest.next() {
        let starts_value = word.as_ref().is_none_or(|word| word.ends_with('='));
        match (closing, c) {
            (Some(quote), _) if c == quote => closing = None,
            (None, '"' | '“') => {
                (closing, word) = (Some(if c == '"' { c } else { '”' }), word.or(Some(String::new())))
            }
            // Within a word, a single quote is an apostrophe.
            (None, '\'' | '‘') if starts_value => {
                (closing, word) = (Some(if c == '\'' { c } else { '’' }), word.or(Some(String::new())))
            }
            (None, '\\')
                if word.is_some()
                    && rest.as_str().starts_with(' ')
                    && !rest.as_str().trim_start().starts_with("--") =>
            {
                word.get_or_insert_default().extend(rest.next());
            }
            (None, _) if c.is_whitespace() => {
                words.extend(word.take().filter(|word| !["\\", "^", "`"].contains(&word.as_str())))
            }
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    match closing {
        Some(quote) => Err(ImportError::UnclosedQuote(quote)),
        None => Ok(words),
    }
}

pub(super) struct Command {
    pub script: Option<String>,
    /// Each option with its values, including the options of `accelerate launch`.
    pub options: Vec<(String, Vec<String>)>,
}

pub(super) fn parse(words: Vec<String>) -> Command {
    let (mut script, mut options, mut is_open) = (None, Vec::<(String, Vec<String>)>::new(), false);
    for word in words {
        // Forums turn two hyphens into a dash.
        if let Some(option) = ["--", "–", "—"].iter().find_map(|dashes| word.strip_prefix(dashes)) {
            let (name, value) =
                option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value.to_owned())));
            is_open = value.is_none();
            options.push((name.replace('-', "_"), Vec::from_iter(value)));
        } else if word.ends_with(".py") {
            (script, is_open) = (word.rsplit(['/', '\\']).next().map(Into::into), false);
        } else if ["&&", ";", "|", ">", "2>&1", "pause"].contains(&word.as_str()) {
            is_open = false;
        } else if let Some((_, values)) =
            options.last_mut().filter(|(name, _)| is_open || name.ends_with("_args") && word.contains('='))
        {
            values.push(word);
        }
    }
    Command { script, options }
}
