//! Breaks a function's own samples down by the line of the innermost inlined frame.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::analysis::SourceMap;
use crate::analysis::evidence::Place;
use crate::elf::Binary;
use crate::model::{Bin, Function, FunctionKind, LineSamples};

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
    source_map: &SourceMap,
) -> LineTable {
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
            // What it called there is hidden.
            Place::Call(address) => {
                if let Some((file, number)) =
                    binary.and_then(|binary| own_line(function, binary, address))
                {
                    line = (Some(source_map.apply(&file)), Some(number));
                }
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

/// The line of `function` itself at `address`, and not of anything that is inlined into it.
pub fn own_line(function: &Function, binary: &Binary, address: u64) -> Option<(String, u32)> {
    let mut frames = binary.dwarf()?.frames(address);
    let frame = match function.kind {
        FunctionKind::Inlined => {
            let symbol = function.symbol.as_ref().map(String::as_bytes);
            frames.into_iter().find(|frame| frame.name == symbol)?
        }
        FunctionKind::Function | FunctionKind::Unnamed => frames.pop()?,
        _ => return None,
    };
    frame.file.zip(frame.line)
}
