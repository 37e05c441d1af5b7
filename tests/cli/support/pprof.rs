//! The fields of `profile.proto` that the tests look at.

use std::fmt::Write;
use std::io::Read;

use prost::Message;

#[derive(Message)]
pub struct Pprof {
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
}

#[derive(Message)]
pub struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    pub values: Vec<u64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, required, tag = "4")]
    line: Line,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(uint64, tag = "2")]
    line: u64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
}

impl Pprof {
    pub fn read(gzipped: &[u8]) -> Self {
        let mut bytes = Vec::new();
        flate2::read::GzDecoder::new(gzipped).read_to_end(&mut bytes).unwrap();
        Self::decode(&bytes[..]).unwrap()
    }

    /// The comments, and each sample with its frames from the innermost outward.
    pub fn to_text(&self) -> String {
        let string = |index: u64| &self.strings[index as usize];
        let frame = |id: &u64| {
            let line = &self.locations.iter().find(|location| location.id == *id).unwrap().line;
            let function = self.functions.iter().find(|f| f.id == line.function).unwrap();
            format!("{} {}:{}", string(function.name), string(function.file), line.line)
        };
        let mut text = String::new();
        for &comment in &self.comments {
            writeln!(text, "# {}", string(comment)).unwrap();
        }
        for sample in &self.samples {
            let frames: Vec<_> = sample.locations.iter().map(frame).collect();
            writeln!(text, "{:?} {}", sample.values, frames.join(" < ")).unwrap();
        }
        text
    }
}
