//! A flame graph as a standalone SVG. It has no script, so it is safe to embed anywhere.
//! Callers are on top, so that a deep graph opens at its wide end.

use std::io::{self, Write};

use super::flame_tree::{self, FlameBox, Folded};
use super::{Scale, how_totals_are_known, markup, omission, shorten, title, units};
use crate::english::count;
use crate::model::{FunctionKind, Profile};

pub const XML_HEADER: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
pub const GREY: &str = "#c9ced6";
const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 12.0;
const ROW: usize = 18;
const CHARACTER: f64 = 7.25;
/// A box narrower than this could not be seen.
const NARROWEST: f64 = 0.5;
const MAX_BYTES: usize = 950_000;
const LONGEST_NAME: usize = 200;

#[derive(Clone)]
pub struct Look {
    pub name: String,
    /// For its tooltip.
    pub figures: String,
    pub fill: String,
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let shown = profile.total_samples - profile.omitted_samples;
    let amount = Scale::of(profile).show(profile.amount(shown as f64));
    let summary = match profile.recorded_samples {
        Some(_) => format!("{amount}. {}", how_totals_are_known(profile)),
        None => {
            format!("{amount} in {}. {}", count(shown, "sample"), how_totals_are_known(profile))
        }
    };
    let remarks: Vec<_> = [summary].into_iter().chain(omission(profile)).collect();
    let (boxes, _) = flame_tree::of(profile);
    let figures = |samples| {
        format!("{}, {:.2}%", units::samples(profile, samples), profile.percent(samples as f64))
    };
    let look = |index: usize| {
        use FunctionKind::{Omitted, Overhead, Unknown};
        let FlameBox { frame, samples, .. } = boxes[index];
        let (name, kind) =
            (frame.label(profile), frame.function().map(|id| profile.functions[id].kind));
        let is_plain = matches!(kind, None | Some(Unknown | Omitted | Overhead));
        Look {
            fill: if is_plain { GREY.into() } else { warm(&name) },
            name: name.into(),
            figures: figures(samples),
        }
    };
    let root = Look { name: "all".into(), figures: figures(shown), fill: "#dcdfe4".into() };
    let picture =
        Picture { title: &title(profile), remarks: &remarks, root, look: &look, figures: &figures };
    writeln!(out, "{XML_HEADER}")?;
    out.write_all(&picture.draw(&boxes)?)
}

pub struct Picture<'p> {
    pub title: &'p str,
    pub remarks: &'p [String],
    pub root: Look,
    /// By the index of a box.
    pub look: &'p dyn Fn(usize) -> Look,
    /// For boxes that are no one frame.
    pub figures: &'p dyn Fn(u64) -> String,
}

impl Picture<'_> {
    /// It folds more and more until the file is small.
    pub fn draw<F>(&self, boxes: &[FlameBox<F>]) -> io::Result<Vec<u8>> {
        let all: u64 = boxes.iter().filter(|at| at.depth == 0).map(|at| at.samples).sum();
        let scale = (WIDTH - 2.0 * MARGIN) / all.max(1) as f64;
        let mut least = (NARROWEST / scale).ceil() as u64;
        loop {
            let mut folded = flame_tree::fold(boxes, least);
            folded.retain(|flame| flame.samples as f64 * scale >= NARROWEST);
            let svg = self.draw_folded(&folded, all, scale)?;
            if svg.len() <= MAX_BYTES || least > all / 20 {
                return Ok(svg);
            }
            least += least.div_ceil(2);
        }
    }

    fn draw_folded(&self, boxes: &[FlameBox<Folded>], all: u64, scale: f64) -> io::Result<Vec<u8>> {
        let (mut out, remarks) = (Vec::new(), self.remarks);
        let rows = boxes.iter().map(|flame| flame.depth + 2).max().unwrap_or(1);
        let top = 42 + ROW * remarks.len();
        let height = top + ROW * rows + 12;
        writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="ui-monospace, DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="12">"#
        )?;
        writeln!(out, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        writeln!(
            out,
            r#"<text x="{MARGIN}" y="26" font-size="17" font-weight="bold">{}</text>"#,
            markup(&shorten(self.title, 110))
        )?;
        for (row, remark) in remarks.iter().enumerate() {
            writeln!(
                out,
                r#"<text x="{MARGIN}" y="{}" fill="dimgray">{}</text>"#,
                46 + ROW * row,
                markup(remark)
            )?;
        }
        let mut draw =
            |Look { name, figures, fill }: Look, row: usize, offset: u64, samples: u64| {
                let (x, y, width) =
                    (MARGIN + offset as f64 * scale, top + ROW * row, samples as f64 * scale);
                let tip = format!("{} ({figures})", shorten(&name, LONGEST_NAME));
                write!(out, "<g><title>{}</title>", markup(&tip))?;
                let gap = if width > 3.0 { 1.0 } else { 0.0 };
                write!(
                    out,
                    r#"<rect x="{x:.2}" y="{y}" width="{:.2}" height="{}" rx="2" fill="{fill}"/>"#,
                    width - gap,
                    ROW - 1
                )?;
                if let fitting @ 3.. = ((width - 6.0) / CHARACTER) as usize {
                    write!(
                        out,
                        r#"<text x="{:.2}" y="{}">{}</text>"#,
                        x + 3.0,
                        y + 13,
                        markup(&shorten(&name, fitting))
                    )?;
                }
                writeln!(out, "</g>")
            };
        draw(self.root.clone(), 0, 0, all)?;
        for &FlameBox { frame, depth, offset, samples } in boxes {
            let look = match frame {
                Folded::Kept(index) => (self.look)(index),
                Folded::Thin { boxes } => Look {
                    name: format!("{boxes} too thin to draw"),
                    figures: (self.figures)(samples),
                    fill: GREY.into(),
                },
            };
            draw(look, depth + 1, offset, samples)?;
        }
        writeln!(out, "</svg>")?;
        Ok(out)
    }
}

/// A colour that only tells neighbours apart, and is the same for a name in every graph.
fn warm(name: &str) -> String {
    let [a, b, ..] = crc32fast::hash(name.as_bytes()).to_le_bytes();
    format!("#{:02x}{:02x}{:02x}", 240 + a % 16, 140 + b % 75, 80 + a / 8)
}
