//! What is at this address? ELF files are mapped and read as data; nothing is ever loaded.

mod code;
mod compression;
mod debug_files;
mod dependencies;
mod dwarf;
mod dynamic;
mod file;
pub mod names;
mod object;
mod plt;
mod references;
mod scan;
mod symbols;
mod unwind;

pub use code::{Flow, Instruction, Target};
pub use debug_files::{Finder, Store, linked_debug_file, under};
pub use dependencies::{Dependency, dependencies, is_system_path, library_folders};
pub use dwarf::{Dwarf, SourceFrame};
pub use file::{ElfFile, hexadecimal, is_elf};
pub use object::{Code, CodeKind, Object};
