//! A function's source and instructions with their samples, so that no writer opens a file.

use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Listing {
    /// The function's own file first, then those of code inlined into it.
    pub files: Vec<SourceFile>,
    pub instructions: Vec<InstructionRow>,
    /// Why something is missing or doubtful.
    pub remarks: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SourceFile {
    pub path: String,
    /// In order, with gaps where nothing is near a sample.
    pub rows: Vec<SourceRow>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SourceRow {
    pub line: u32,
    pub samples: u64,
    /// Empty if the source is missing or withheld.
    pub text: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct InstructionRow {
    pub address: u64,
    pub text: String,
    pub samples: u64,
    /// It starts in the same bin as the instruction above, so the samples may be either's.
    pub shares_bin: bool,
    /// `file:line`, where that changes.
    pub location: Option<String>,
}
