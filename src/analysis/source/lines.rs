//! Breaks a function's own samples down by the line of the innermost inlined frame.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::analysis::evidence::Place;
use crate::analysis::{Options, SourceMap};
use crate::elf::{Binary, SourceFrame};
use crate::model::{Bin, Function, FunctionKind, Line, LineSamples, is_standard_header};

/// Finds the instruction behind a sample.
#[derive(Default)]
pub struct InstructionFinder {
    /// The function last asked about, because samples come in the order of their addresses.
    function: Option<u64>,
    starts: Vec<u64>,
}

impl InstructionFinder {
    /// The first instruction that starts in `bin`. A bin may begin with the tail of another,
    /// which cannot have been the sampled one and may be from another line.
    pub fn first_in(&mut self, binary: &Binary, bin: Bin) -> u64 {
        if bin.width == 1 {
            return bin.address;
        }
        let Some((machine, code)) = binary.machine_code().zip(binary.code_map().at(bin.address))
        else {
            return bin.address;
        };
        if self.function != Some(code.start) {
            self.function = Some(code.start);
            self.starts.clear();
            machine.decode(code.addresses(), |instruction| self.starts.push(instruction.address));
        }
        let next = self.starts.get(self.starts.partition_point(|&start| start < bin.address));
        next.copied().filter(|start| bin.addresses().contains(start)).unwrap_or(bin.address)
    }
}

/// A function's own samples at each place.
pub type Places = Vec<(Place, u64)>;

/// A file and a line in it, where they are known.
type SourceLine = (Option<String>, Option<u32>);

#[derive(Default)]
pub struct LineTable {
    /// Most samples first.
    pub lines: Vec<LineSamples>,
    /// The index in `lines` of each place that is on a single one.
    pub indices: FxHashMap<Place, u32>,
}

pub fn break_down(
    places: &Places,
    function: &Function,
    binary: Option<&Binary>,
    saved_lines: &[Box<[LineSamples]>],
    options: &Options,
) -> LineTable {
    let source_map = &options.source_map;
    let mut by_line: BTreeMap<SourceLine, (u64, Vec<Place>)> = BTreeMap::new();
    let mut instructions = InstructionFinder::default();
    for &(place, samples) in places {
        let mut line = (None, None);
        match place {
            Place::Sampled(bin) => {
                if let Some(binary) = binary
                    && let Some(dwarf) = binary.dwarf()
                    && let Some((file, number)) = dwarf.line(instructions.first_in(binary, bin))
                {
                    line = (Some(source_map.apply(file)), Some(number));
                }
            }
            Place::Saved(index) => match &*saved_lines[index as usize] {
                [only] => line = (only.file.clone(), only.line),
                // The report does not say which sample is on which, so they hold only together.
                several if several.iter().map(|part| part.samples).sum::<u64>() == samples => {
                    for part in several {
                        by_line.entry((part.file.clone(), part.line)).or_default().0 +=
                            part.samples;
                    }
                    continue;
                }
                _ => {}
            },
            // What it called there is hidden. With `--inlines`, that may be what it inlined.
            Place::Call(address) => {
                let chain = binary
                    .map(|binary| inline_chain(function, binary, address, source_map))
                    .unwrap_or_default();
                line = if options.inlines { chain.last() } else { chain.first() }.cloned().unzip();
            }
            Place::Unknown => {}
        }
        let (sum, on_line) = by_line.entry(line).or_default();
        *sum += samples;
        on_line.push(place);
    }
    let mut sorted = Vec::from_iter(by_line);
    sorted.sort_by_key(|&(_, (samples, _))| Reverse(samples));
    let mut table = LineTable::default();
    for (index, ((file, line), (samples, places))) in (0..).zip(sorted) {
        table.indices.extend(places.into_iter().map(|place| (place, index)));
        table.lines.push(LineSamples { file, line, samples });
    }
    table
}

/// Returns the lines at `address`: the innermost first, then those that it is inlined at, and that of
/// `function` itself last. There are none if the last is not known.
pub fn inline_chain(
    function: &Function,
    binary: &Binary,
    address: u64,
    source_map: &SourceMap,
) -> Vec<Line> {
    let frames = binary.dwarf().map(|dwarf| dwarf.frames(address)).unwrap_or_default();
    let own = match function.kind {
        FunctionKind::Inlined => {
            let symbol = function.symbol.as_ref().map(String::as_bytes);
            frames.iter().position(|frame| frame.name == symbol)
        }
        FunctionKind::Function | FunctionKind::Unnamed => frames.len().checked_sub(1),
        _ => None,
    };
    let line = |frame: &SourceFrame| Some((source_map.apply(frame.file.as_ref()?), frame.line?));
    let own = own.filter(|&own| frames[own].file.is_some() && frames[own].line.is_some());
    frames[..own.map_or(0, |own| own + 1)].iter().filter_map(line).collect()
}

/// The innermost line of an inline `chain` that is not in a standard header, or else the innermost.
pub fn users_line(chain: &[Line]) -> Option<&Line> {
    chain.iter().find(|(file, _)| !is_standard_header(file)).or(chain.first())
}

/// Where the hottest line of `function` is in a standard header, returns the hottest of the user's
/// lines instead, with all the standard code that each inlines.
pub fn hottest_users_line(
    places: &Places,
    function: &Function,
    binary: &Binary,
    source_map: &SourceMap,
) -> Option<Line> {
    function.hottest_line().filter(|(file, _)| is_standard_header(file))?;
    let mut by_line: BTreeMap<Line, u64> = BTreeMap::new();
    let mut instructions = InstructionFinder::default();
    for &(place, samples) in places {
        let address = match place {
            Place::Sampled(bin) => instructions.first_in(binary, bin),
            Place::Call(address) => address,
            Place::Saved(_) | Place::Unknown => continue,
        };
        if let Some(line) = users_line(&inline_chain(function, binary, address, source_map)) {
            *by_line.entry(line.clone()).or_default() += samples;
        }
    }
    by_line.into_iter().min_by_key(|&(_, samples)| Reverse(samples)).map(|(line, _)| line)
}
