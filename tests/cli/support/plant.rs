//! Writes profiles whose every sample is known.

use super::{Dir, hex};

/// An LD_PROFILE file for a little-endian library.
#[derive(Clone)]
pub struct Plant {
    low: u64,
    high: u64,
    word: usize,
    bins: Vec<u16>,
    arcs: Vec<(u64, u64, u32)>,
}

impl Plant {
    pub fn new(dir: &Dir, library: &str) -> Self {
        let headers = dir.sh(&format!("readelf -Whl {library}"));
        let code =
            headers.lines().find(|line| line.contains("LOAD") && line.contains("R E")).unwrap();
        let fields: Vec<_> = code.split_whitespace().collect();
        let (low, high) =
            (hex(fields[2]) & !0xfff, (hex(fields[2]) + hex(fields[5])).next_multiple_of(0x1000));
        let word = if headers.contains("ELF64") { 8 } else { 4 };
        Self { low, high, word, bins: vec![0; (high - low) as usize / 4], arcs: Vec::new() }
    }

    pub fn samples(&mut self, address: u64, samples: u16) -> &mut Self {
        self.bins[(address - self.low) as usize / 4] += samples;
        self
    }

    pub fn arc(&mut self, from: Option<u64>, to: u64, count: u32) -> &mut Self {
        self.arcs.push((from.map_or(0, |from| from - self.low), to - self.low, count));
        self
    }

    pub fn save(&self, dir: &Dir, name: &str) {
        let word = |value: u64| value.to_le_bytes()[..self.word].to_vec();
        let int = |value: usize| (value as u32).to_le_bytes().to_vec();
        let mut file =
            [b"gmon".into(), int(0x1ffff), vec![0; 16], word(self.low), word(self.high)].concat();
        file.extend([int(self.bins.len()), int(100), b"seconds\0\0\0\0\0\0\0\0s".into()].concat());
        file.extend(self.bins.iter().flat_map(|bin| bin.to_le_bytes()));
        file.extend([int(1), int(self.arcs.len())].concat());
        file.extend(
            self.arcs.iter().flat_map(|&(from, to, count)| {
                [word(from), word(to), int(count as usize)].concat()
            }),
        );
        file.extend([0; 64]);
        dir.write(name, file);
    }
}

/// Builds `libx.so` with the exported functions `f0`, `f1` and so on, 64 bytes apart and free of
/// calls, for planting any call graph. Returns the address of `f0`.
pub fn blank_functions(dir: &Dir, count: usize) -> u64 {
    let function =
        |n| format!(".globl f{n}\n.type f{n}, %function\nf{n}: .skip 64\n.size f{n}, 64\n");
    dir.write(
        "blank.s",
        format!(".text\n.balign 64\n{}", (0..count).map(function).collect::<String>()),
    );
    dir.sh("cc -shared -nostdlib blank.s -o libx.so");
    dir.symbol("libx.so", "f0").start
}

/// A profile of [`blank_functions`], from samples by function and from (caller, callee, count).
pub fn graph(
    empty: &Plant,
    first: u64,
    samples: &[u16],
    arcs: &[(Option<usize>, usize, u32)],
) -> Plant {
    let at = |function: usize| first + 64 * function as u64;
    let mut plant = empty.clone();
    for (function, &samples) in samples.iter().enumerate() {
        plant.samples(at(function), samples);
    }
    for &(caller, callee, count) in arcs {
        plant.arc(caller.map(|caller| at(caller) + 8), at(callee), count);
    }
    plant
}

/// A gperftools profile with the given words after its header, and then `maps`.
pub fn gperftools(
    word_size: usize,
    big_endian: bool,
    stacks: &[(u64, Vec<u64>)],
    maps: &str,
) -> Vec<u8> {
    let records = stacks
        .iter()
        .flat_map(|(samples, frames)| [&[*samples, frames.len() as u64], &frames[..]].concat());
    let words = [0, 3, 0, 10_000, 0].into_iter().chain(records).chain([0, 1, 0]);
    let bytes = |word: u64| match big_endian {
        true => word.to_be_bytes()[8 - word_size..].to_vec(),
        false => word.to_le_bytes()[..word_size].to_vec(),
    };
    words.flat_map(bytes).chain(maps.bytes()).collect()
}
