//! JSON with one function or call to a line: small, and easy on `grep` and `diff`.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::escape::steers_terminal;

pub fn write(value: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    let mut out = io::BufWriter::new(out);
    value.serialize(&mut Serializer::with_formatter(&mut out, LinePerItem::default()))?;
    writeln!(out)?;
    out.flush()
}

/// Breaks lines in the top object and in its arrays. The text is also safe in a terminal and
/// inside an HTML `<script>`, where `for_script` is set.
#[derive(Default)]
struct LinePerItem {
    depth: usize,
    has_items: bool,
    for_script: bool,
}

pub fn for_script(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    let formatter = LinePerItem { for_script: true, ..LinePerItem::default() };
    value.serialize(&mut Serializer::with_formatter(&mut text, formatter))?;
    Ok(text)
}

impl LinePerItem {
    fn open<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth += 1;
        self.has_items = false;
        out.write_all(bracket)
    }

    fn item<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b"," })?;
        self.has_items = true;
        out.write_all(match self.depth {
            _ if self.for_script => b"",
            1 => b"\n  ",
            2 => b"\n    ",
            _ if first => b"",
            _ => b" ",
        })
    }

    fn close<W: ?Sized + Write>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        if self.has_items && self.depth <= 2 && !self.for_script {
            out.write_all(if self.depth == 1 { b"\n" } else { b"\n  " })?;
        }
        self.depth -= 1;
        self.has_items = true;
        out.write_all(bracket)
    }
}

impl Formatter for LinePerItem {
    fn begin_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }

    fn end_array<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.item(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(if self.for_script { b":" } else { b": " })
    }

    fn end_object<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let needs_escape =
            |c: char| steers_terminal(c) || self.for_script && matches!(c, '<' | '>');
        let mut written = 0;
        for (at, c) in text.char_indices().filter(|&(_, c)| needs_escape(c)) {
            write!(out, "{}\\u{:04x}", &text[written..at], c as u32)?;
            written = at + c.len_utf8();
        }
        out.write_all(&text.as_bytes()[written..])
    }
}
