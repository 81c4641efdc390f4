//! What a vision model is asked, and how its answer becomes a caption.

use std::collections::HashSet;

use serde::Deserialize;

use crate::dataset::normalize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Style {
    #[default]
    Sentences,
    Tags,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Instructions {
    pub style: Style,
    /// Starts every caption, unless it is empty.
    pub trigger: String,
    /// Replaces the style's instruction, unless it is empty.
    pub instruction: String,
}

impl Instructions {
    pub(super) fn prompt(&self) -> &str {
        match (self.instruction.trim(), self.style) {
            ("", Style::Sentences) => {
                "Describe this image in one or two plain sentences: its subject, pose, clothing, setting, lighting and \
                 medium. Begin with the subject, and answer with the description only."
            }
            ("", Style::Tags) => {
                "List 10 to 25 short booru-style tags for this image: its subject, pose, clothing, setting, lighting \
                 and medium. Answer with the tags only, in lower case and separated by commas."
            }
            (own, _) => own,
        }
    }

    /// One line, or `None` if the answer has no words.
    pub(super) fn caption(&self, answer: &str) -> Option<String> {
        // Some servers leave a reasoning model's thoughts in its answer.
        let answer = answer.rsplit("</think>").next().unwrap_or(answer).replace("**", "");
        let lines = answer.split(['\r', '\n']).map(str::trim).filter(|line| !line.starts_with("```"));
        let mut lines = Vec::from_iter(lines.map(without_list_mark).filter(|line| !line.is_empty()));
        // Such a line introduces the answer, as "Here are the tags:" does.
        if lines.len() > 1 && lines[0].ends_with(':') {
            lines.remove(0);
        }
        let caption = match self.style {
            Style::Sentences => clean(&lines.join(" ")),
            Style::Tags => {
                let (mut seen, tags) =
                    (HashSet::new(), lines.iter().flat_map(|line| line.split([',', '，', '、'])));
                let tags = tags.map(|tag| clean(tag.trim().trim_end_matches('.')));
                Vec::from_iter(tags.filter(|tag| !tag.is_empty() && seen.insert(tag.to_lowercase())))
                    .join(", ")
            }
        };
        let trigger = clean(self.trigger.trim().trim_end_matches(','));
        let has_trigger =
            caption.strip_prefix(&trigger).is_some_and(|rest| !rest.starts_with(char::is_alphanumeric));
        let is_whole = trigger.is_empty() || has_trigger;
        (!caption.is_empty()).then(|| if is_whole { caption } else { format!("{trigger}, {caption}") })
    }
}

fn without_list_mark(line: &str) -> &str {
    let is_mark = |word: &str| {
        ["-", "*", "•"].contains(&word)
            || word.strip_suffix(['.', ')']).is_some_and(|digits| digits.parse::<u8>().is_ok())
    };
    line.split_once(' ').filter(|(first, _)| is_mark(first)).map_or(line, |(_, rest)| rest.trim())
}

/// Removes control characters, and a pair of quotes around the whole text.
fn clean(text: &str) -> String {
    let text = normalize(&text.replace(char::is_control, " "));
    let unquoted = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    unquoted.filter(|inner| !inner.contains('"')).unwrap_or(&text).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_becomes_one_whole_line() {
        let cases = [
            (
                Style::Sentences,
                "",
                " A dog.\r\n\nIt sits\u{2028}in\0 snow. ",
                Some("A dog. It sits in snow."),
            ),
            (Style::Sentences, "", "<think>Hm,\na dog?</think>\n\"A **red** dog.\"", Some("A red dog.")),
            (Style::Sentences, "", "\"Stop\" beside \"Go\"", Some("\"Stop\" beside \"Go\"")),
            (Style::Sentences, "sks", "A dog.", Some("sks, A dog.")),
            (Style::Sentences, "sks", "sks dog in snow", Some("sks dog in snow")),
            (Style::Sentences, "a", "an apple", Some("a, an apple")),
            (
                Style::Tags,
                "sks dog,",
                "Here are tags:\n- dog\n- Dog, 1girl.\n2. 3d",
                Some("sks dog, dog, 1girl, 3d"),
            ),
            (Style::Tags, "", "```\n犬、雪\n```", Some("犬, 雪")),
            (Style::Tags, "sks", " ,\n", None),
        ];
        for (style, trigger, answer, expected) in cases {
            let instructions = Instructions { style, trigger: trigger.into(), ..Default::default() };
            assert_eq!(instructions.caption(answer).as_deref(), expected);
        }
    }
}
