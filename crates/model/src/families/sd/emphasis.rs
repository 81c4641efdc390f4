//! The syntax of weighted prompts, as A1111 and kohya's trainer read it.

/// What `(word)` multiplies a weight by, and `[word]` divides it by.
const STEP: f64 = 1.1;
/// Weights are limited to this, so that no caption overflows fp16.
const MAX_WEIGHT: f64 = 100.0;

/// The weight in `:1.3)` at the start of `text`, and the text after it.
fn explicit_weight(text: &str) -> Option<(f64, &str)> {
    let text = text.strip_prefix(':')?;
    let (number, rest) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.' | '+' | '-'))?);
    Some((number.parse().ok()?, rest.strip_prefix(')')?))
}

/// Splits a prompt into runs of one weight. A bracket that is never closed reaches to the end, one that was never opened is
/// text, and so is one after a backslash.
pub(super) fn weighted_runs(prompt: &str) -> Vec<(String, f32)> {
    // For round and for square brackets, the positions in `letters` at which they were opened.
    let (mut letters, mut open) = (Vec::<(char, f64)>::new(), [Vec::new(), Vec::new()]);
    let scale = |letters: &mut [(char, f64)], by: f64| {
        letters.iter_mut().for_each(|(_, weight)| *weight = (*weight * by).clamp(-MAX_WEIGHT, MAX_WEIGHT))
    };
    let mut rest = prompt;
    while let Some(c) = rest.chars().next() {
        let mut after = &rest[c.len_utf8()..];
        let closing = match (c, explicit_weight(rest)) {
            (_, Some((weight, after))) => Some((0, weight.clamp(-MAX_WEIGHT, MAX_WEIGHT), after)),
            (')', _) => Some((0, STEP, after)),
            (']', _) => Some((1, 1.0 / STEP, after)),
            _ => None,
        };
        match closing.and_then(|(kind, by, after)| Some((open[kind].pop()?, by, after))) {
            Some((first, by, beyond)) => {
                scale(&mut letters[first..], by);
                after = beyond;
            }
            None if c == '(' || c == '[' => open[usize::from(c == '[')].push(letters.len()),
            None if c == '\\' => {
                let escaped = after.chars().next().filter(|next| "()[]\\".contains(*next));
                letters.extend(escaped.map(|next| (next, 1.0)));
                after = &after[usize::from(escaped.is_some())..];
            }
            None => letters.push((c, 1.0)),
        }
        rest = after;
    }
    for (firsts, by) in open.into_iter().zip([STEP, 1.0 / STEP]) {
        firsts.into_iter().for_each(|first| scale(&mut letters[first..], by));
    }
    let runs = letters.chunk_by(|a, b| a.1 as f32 == b.1 as f32);
    runs.map(|run| (run.iter().map(|letter| letter.0).collect(), run[0].1 as f32)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_nest_and_stray_or_escaped_ones_are_text() {
        let cases: [(&str, &[(&str, f32)]); 6] = [
            ("a (red) [狗]", &[("a ", 1.0), ("red", 1.1), (" ", 1.0), ("狗", 1.0 / 1.1)]),
            ("((big:2) dog:0.5)!", &[("big", 1.0), (" dog", 0.5), ("!", 1.0)]),
            ("(one)(two", &[("onetwo", 1.1)]),
            (r"rex \(dog\), 16:9) :)]", &[("rex (dog), 16:9) :)]", 1.0)]),
            ("(a:b) (c:99999)", &[("a:b", 1.1), (" ", 1.0), ("c", 100.0)]),
            ("", &[]),
        ];
        for (prompt, expected) in cases {
            let runs = weighted_runs(prompt);
            assert_eq!(runs.len(), expected.len(), "{runs:?}");
            assert!(
                runs.iter().zip(expected).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-6),
                "{runs:?}"
            );
        }
    }
}
