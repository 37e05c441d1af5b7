//! Small pieces of English and of shell, shared by notes, errors and reports.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;

/// "1 sample", "2 samples".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "a", "a and b", or past `most` items "a, b and 3 more".
pub fn list<T: Display>(items: impl ExactSizeIterator<Item = T>, most: usize) -> String {
    let hidden = items.len().saturating_sub(most);
    let mut shown: Vec<String> = items.take(most).map(|item| item.to_string()).collect();
    if hidden > 0 {
        shown.push(format!("{hidden} more"));
    }
    match shown.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => shown.concat(),
    }
}

/// `part` as a percentage of `whole`, and 0 of nothing.
pub fn percent(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { 100.0 * part / whole } else { 0.0 }
}

/// "0x1000-0x2000".
pub fn span(addresses: &Range<u64>) -> String {
    format!("{:#x}-{:#x}", addresses.start, addresses.end)
}

/// The last component of a path.
pub fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The last component of a path, for showing.
pub fn file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy()
}

/// Whether a user who types `name` may mean this file: `libz.so.1.3` answers to `libz.so.1`,
/// `libz.so`, `libz` and `z`.
pub fn is_library_name(file_name: &str, name: &str) -> bool {
    let is_start_of = |whole: &str, start: &str| {
        whole.strip_prefix(start).is_some_and(|rest| {
            rest.is_empty()
                || rest.starts_with('.')
                || rest
                    .strip_prefix('-')
                    .is_some_and(|version| version.starts_with(|c: char| c.is_ascii_digit()))
        })
    };
    is_start_of(file_name, name)
        || file_name.strip_prefix("lib").is_some_and(|rest| is_start_of(rest, name))
        || file_name.contains(".so") && is_start_of(name, file_name)
}

/// One word of a command that the user may paste into a shell.
pub fn shell_word(word: impl AsRef<Path>) -> String {
    let word = word.as_ref().to_string_lossy().replace('\0', "");
    shlex::try_quote(&word).map(Cow::into_owned).unwrap_or_default()
}

/// Control characters, line separators, marks that reorder text, and what XML forbids.
pub fn steers_terminal(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Untrusted text with everything that could steer a terminal, or break a line, spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    let plain_ascii = text.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte));
    if plain_ascii || !text.contains(steers_terminal) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::new();
    for c in text.chars() {
        match c {
            c if !steers_terminal(c) => safe.push(c),
            '\0'..='\x7f' => safe += &format!("\\x{:02x}", c as u32),
            _ => safe.extend(c.escape_unicode()),
        }
    }
    Cow::Owned(safe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_say_what_they_leave_out() {
        assert_eq!(list(["a"].iter(), 2), "a");
        assert_eq!(list(["a", "b"].iter(), 2), "a and b");
        assert_eq!(list(["a", "b", "c", "d"].iter(), 2), "a, b and 2 more");
    }

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}é"), "a\\x1b[2J\\x0a\\u{9b}\\u{202e}é");
    }
}
