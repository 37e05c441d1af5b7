//! Columns of text and numbers. It forms digits itself, because with `write!` the benchmark on
//! 50,000 functions takes 20% longer.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

const BUFFER: usize = 1 << 16;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default().bold();
pub const GREEN: Style = AnsiColor::Green.on_default();

/// Most rows stay plain, so that the hot ones stand out.
pub fn heat(percent: f64) -> Style {
    match percent {
        20.0.. => RED,
        5.0.. => AnsiColor::Yellow.on_default(),
        _ => Style::new(),
    }
}

pub struct Columns<'w> {
    buffer: Vec<u8>,
    out: &'w mut dyn Write,
    colour: bool,
    style: Style,
}

impl<'w> Columns<'w> {
    pub fn new(out: &'w mut dyn Write, colour: bool) -> Self {
        Self { buffer: Vec::with_capacity(BUFFER + 4096), out, colour, style: Style::new() }
    }

    /// Applies until the next style or the end of the line.
    #[inline]
    pub fn style(&mut self, style: Style) -> &mut Self {
        if self.colour && self.style != style {
            let codes = format!("{}{}", self.style.render_reset(), style.render());
            self.text(&codes).style = style;
        }
        self
    }

    #[inline]
    pub fn text(&mut self, text: &str) -> &mut Self {
        self.buffer.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    pub fn spaces(&mut self, count: usize) -> &mut Self {
        self.buffer.resize(self.buffer.len() + count, b' ');
        self
    }

    /// Like all columns, this one grows rather than cuts.
    pub fn left(&mut self, text: &str, width: usize) -> &mut Self {
        self.text(text).spaces(width.saturating_sub(text.chars().count()))
    }

    #[inline]
    pub fn number(&mut self, value: u64, width: usize) -> &mut Self {
        self.digits(value, width, 0)
    }

    #[inline]
    pub fn number_left(&mut self, value: u64, width: usize) -> &mut Self {
        let end = self.buffer.len() + width;
        self.number(value, 0);
        self.spaces(end.saturating_sub(self.buffer.len()))
    }

    /// `value` must not be negative.
    #[inline]
    pub fn fixed(&mut self, value: f64, width: usize, decimals: usize) -> &mut Self {
        // Most figures in a large call graph are zero.
        if value == 0.0 && width >= decimals + 2 && decimals > 0 {
            return self.spaces(width - decimals - 2).text(&"0.000000"[..decimals + 2]);
        }
        let scaled = value * [1.0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6][decimals] + 0.5;
        if scaled >= 1e18 {
            return self.text(&format!("{value:width$.decimals$}"));
        }
        self.digits(scaled as u64, width, decimals)
    }

    #[inline]
    fn digits(&mut self, mut value: u64, width: usize, decimals: usize) -> &mut Self {
        const FIELD: usize = 24;
        // The second half lets the copy below have a fixed size, which is much faster.
        let mut field = [b' '; 2 * FIELD];
        let mut start = FIELD;
        for place in 0.. {
            if place == decimals && decimals > 0 {
                start -= 1;
                field[start] = b'.';
            }
            start -= 1;
            field[start] = b'0' + (value % 10) as u8;
            value /= 10;
            if value == 0 && place >= decimals {
                break;
            }
        }
        let start = start.min(FIELD.saturating_sub(width));
        let length = self.buffer.len() + FIELD - start;
        self.buffer.extend_from_slice(&field[start..start + FIELD]);
        self.buffer.truncate(length);
        self
    }

    #[inline]
    pub fn end(&mut self) -> io::Result<()> {
        self.style(Style::new()).buffer.push(b'\n');
        if self.buffer.len() >= BUFFER { self.flush() } else { Ok(()) }
    }

    pub fn line(&mut self, text: &str) -> io::Result<()> {
        self.text(text).end()
    }

    pub fn heading(&mut self, text: &str) -> io::Result<()> {
        self.style(BOLD).line(text)?;
        self.end()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn numbers_look_as_printf_prints_them(whole: u64, shift in 0..64, width in 0..12usize) {
            let (whole, mut text) = (whole >> shift, Vec::new());
            let fraction = (whole % 1_000_000_000) as f64 / 100.0;
            let mut out = super::Columns::new(&mut text, false);
            out.number(whole, width).fixed(fraction, width, 2).number_left(whole, width).flush()?;
            prop_assert_eq!(String::from_utf8(text)?, format!("{whole:width$}{fraction:width$.2}{whole:<width$}"));
        }
    }
}
