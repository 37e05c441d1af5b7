//! Untrusted text, made safe for a terminal or a shell.

use std::borrow::Cow;
use std::path::Path;

/// One word of a command that the user may paste into a shell.
pub fn shell_word(word: impl AsRef<Path>) -> String {
    let word = word.as_ref().to_string_lossy().replace('\0', "");
    shlex::try_quote(&word).map(Cow::into_owned).unwrap_or_default()
}

/// A whole command that the user may paste into a shell.
pub fn shell_command(words: &[String]) -> String {
    words.iter().map(shell_word).collect::<Vec<_>>().join(" ")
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
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}\u{202e}é"), "a\\x1b[2J\\x0a\\u{9b}\\u{202e}é");
    }
}
