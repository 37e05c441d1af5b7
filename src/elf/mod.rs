//! What is at this address? ELF files are mapped and read as data; nothing is ever loaded.

mod architecture;
mod binary;
mod code_map;
mod compression;
mod control_flow;
mod debug_data;
mod debug_files;
mod debug_frames;
mod dependencies;
mod dwarf;
mod dynamic;
mod file;
pub mod image;
mod instructions;
mod jumps;
mod machine_code;
pub mod names;
mod plt;
mod references;
mod scan;
mod split_dwarf;
mod symbol_table;
mod symbols;
mod unwind;

pub use architecture::Architecture;
pub use binary::Binary;
pub use code_map::{Code, CodeKind};
pub use control_flow::{Called, Candidate, ControlFlow};
pub use debug_files::{Finder, Store, linked_debug_file, under};
pub use dependencies::{Dependency, dependencies, is_system_path, library_folders};
pub use dwarf::{Dwarf, SourceFrame};
pub use dynamic::Relocation;
pub use file::{ElfFile, hexadecimal, is_elf};
pub use instructions::{
    Addressing, Instruction, Isa, Target, Transfer, aarch64_addressing, aarch64_transfer, words,
};
pub use jumps::Jumps;
pub use references::References;
pub use scan::RunningScan;
