//! The name that a row or a piece of code has by itself.

use std::borrow::Cow;

use super::Names;
use super::evidence::Row;
use crate::elf::{Binary, Code, CodeKind, Dwarf, SourceFrame, names};

/// The name of `row` by itself. One without a symbol has its name already.
pub fn plain(row: &Row, names: Names) -> Cow<'_, str> {
    match (&row.symbol, &row.stub_for) {
        (Some(symbol), _) => of_symbol(symbol, row.source_name.as_deref(), names),
        (_, Some(target)) => format!("{}@plt", of_symbol(target, None, names)).into(),
        _ => Cow::Borrowed(&row.name),
    }
}

/// A name for a note, which may speak of code that has no row.
pub fn of_code(binary: &Binary, code: Code) -> String {
    match binary.code_map().naming(code) {
        Some(naming) => {
            of_symbol(&String::from_utf8_lossy(naming.symbol), None, Names::Short).into()
        }
        None => format!("{}+{:#x}", binary.name(), code.start),
    }
}

/// A name for a note, of a function that is inlined at `address`.
pub fn of_frame(dwarf: &Dwarf, address: u64, frame: &SourceFrame) -> Option<String> {
    let symbol = String::from_utf8_lossy(frame.name?);
    Some(of_symbol(&symbol, source_name(dwarf, address, frame).as_deref(), Names::Short).into())
}

/// The scoped name of an inlined function that has no mangled one, as with g++'s lambdas and Fortran.
pub fn source_name(dwarf: &Dwarf, address: u64, frame: &SourceFrame) -> Option<String> {
    let is_mangled =
        frame.name.is_some_and(|name| name.starts_with(b"_Z") || name.starts_with(b"_R"));
    if is_mangled { None } else { dwarf.scoped_name(address, frame) }
}

/// The source functions that a compiler or linker may have folded into this row. Exported aliases
/// and those with underscores are other names for one function, given on purpose.
pub fn folded_together(row: &Row) -> Vec<String> {
    let is_own_function = |stem: &&str| {
        stem.starts_with("_Z")
            || stem.starts_with("_R")
            || row.unit.is_some() && !stem.starts_with('_')
    };
    let symbols = row.symbol.iter().chain(&row.aliases).filter(|_| !row.aliases.is_empty());
    let mut distinct: Vec<String> = Vec::new();
    for stem in symbols.take(16).map(|symbol| names::parts(symbol).stem).filter(is_own_function) {
        let name = names::demangle(stem, false).into_owned();
        if !distinct.contains(&name) {
            distinct.push(name);
        }
    }
    distinct
}

/// The exported names of this row that look like those of different functions. An alias is usually
/// weak, an old version, or the same name with a prefix, a suffix or in other letters.
pub fn unrelated_exports(row: &Row, binary: &Binary) -> Vec<String> {
    let code =
        row.address.filter(|_| !row.aliases.is_empty()).and_then(|at| binary.code_map().at(at));
    let Some(Code { kind: CodeKind::Symbol(id), .. }) = code else { return Vec::new() };
    let core = |name: &str| name.trim_matches('_').to_lowercase();
    let mut names: Vec<_> =
        binary.symbols().strong_exports(id).map(String::from_utf8_lossy).collect();
    names.sort_by_key(|name| (name.len(), name.clone()));
    let mut distinct: Vec<String> = Vec::new();
    for name in names.iter().filter(|name| !name.starts_with('_')).take(16) {
        if distinct.iter().all(|shorter| !core(name).contains(&core(shorter))) {
            distinct.push(name.to_string());
        }
    }
    distinct
}

/// An alias that tells versions of one symbol apart, such as `work_v1`.
pub fn plain_alias(row: &Row) -> Option<&str> {
    row.aliases
        .iter()
        .map(String::as_str)
        .find(|alias| !alias.starts_with("_Z") && !alias.contains('.'))
}

fn of_symbol<'s>(symbol: &'s str, source_name: Option<&'s str>, names: Names) -> Cow<'s, str> {
    if names == Names::Raw {
        return symbol.into();
    }
    let parts = names::parts(symbol);
    let name =
        source_name.map_or_else(|| names::demangle(parts.stem, names == Names::Full), Cow::from);
    // DWARF's name of an OpenMP region has the suffix already.
    match parts.clone.filter(|clone| !name.ends_with(&format!(".{clone}"))) {
        Some(clone) => format!("{name} [{clone}]").into(),
        None => name,
    }
}
