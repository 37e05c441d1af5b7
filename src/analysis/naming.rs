//! Gives each row a readable name that no other row has.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use crate::elf::{Binary, Code, names};
use crate::model::{Function, FunctionId, FunctionKind, Profile};
use crate::paths::base_name;

/// How functions are named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Names {
    /// Demangled, with parameters only where two rows would look alike
    #[default]
    Short,
    /// Demangled, with parameters
    Full,
    /// As in the symbol table
    Raw,
}

/// The name of `function` by itself. One without a symbol has its name already.
pub fn plain(function: &Function, names: Names) -> Cow<'_, str> {
    match (&function.symbol, &function.stub_for) {
        (Some(symbol), _) => of_symbol(symbol, function.source_name.as_deref(), names),
        (_, Some(target)) => format!("{}@plt", of_symbol(target, None, names)).into(),
        _ => Cow::Borrowed(&function.name),
    }
}

/// A name for a note, which may speak of code that has no row.
pub fn of_code(object: &Binary, code: Code) -> String {
    match object.code_map().naming(code) {
        Some(naming) => {
            of_symbol(&String::from_utf8_lossy(naming.symbol), None, Names::Short).into()
        }
        None => format!("{}+{:#x}", object.name(), code.start),
    }
}

/// The source functions that a compiler or linker may have folded into this row. Exported aliases
/// and those with underscores are other names for one function, given on purpose.
pub fn folded_together(function: &Function) -> Vec<String> {
    let is_own_function = |stem: &&str| {
        stem.starts_with("_Z")
            || stem.starts_with("_R")
            || function.unit.is_some() && !stem.starts_with('_')
    };
    let symbols =
        function.symbol.iter().chain(&function.aliases).filter(|_| !function.aliases.is_empty());
    let mut distinct: Vec<String> = Vec::new();
    for stem in symbols.take(16).map(|symbol| names::parts(symbol).stem).filter(is_own_function) {
        let name = names::demangle(stem, false).into_owned();
        distinct.extend((!distinct.contains(&name)).then_some(name));
    }
    distinct
}

/// An alias that tells versions of one symbol apart, such as `work_v1`.
pub fn plain_alias(function: &Function) -> Option<&str> {
    function
        .aliases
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
    match parts.clone {
        Some(clone) => format!("{name} [{clone}]").into(),
        None => name,
    }
}

pub fn name_all(profile: &mut Profile, names: Names) {
    for function in &mut profile.functions {
        function.name = plain(function, names).into_owned();
    }
    let mut alike = look_alike(profile, profile.ids());
    if names == Names::Short {
        alike = tell_apart(profile, alike, |_, function| Some(plain(function, Names::Full).into()));
    }
    let qualifiers: [fn(&Profile, &Function) -> Option<String>; 7] = [
        |_, function| (function.kind == FunctionKind::Inlined).then(|| "inlined".into()),
        |profile, function| Some(profile.object_name(function).into()),
        |_, function| function.unit.as_deref().map(|unit| base_name(unit).into()),
        |_, function| plain_alias(function).map(str::to_owned),
        |_, function| match function.address {
            Some(address) => Some(format!("{address:#x}")),
            None => Some(format!("{}:{}", base_name(function.file.as_ref()?), function.line?)),
        },
        |profile, function| function.object.map(|object| profile.objects[object].path.clone()),
        |_, function| Some(format!("#{}", function.id.index())),
    ];
    for qualifier in qualifiers {
        alike = tell_apart(profile, alike, |profile, function| {
            Some(format!("{} ({})", function.name, qualifier(profile, function)?))
        });
    }
}

/// The groups among `ids` that share a name.
fn look_alike(profile: &Profile, ids: impl Iterator<Item = FunctionId>) -> Vec<Vec<FunctionId>> {
    let mut first_with_name = FxHashMap::default();
    first_with_name.reserve(ids.size_hint().0);
    let mut groups: FxHashMap<FunctionId, Vec<FunctionId>> = FxHashMap::default();
    for id in ids {
        let first = *first_with_name.entry(&profile.functions[id].name).or_insert(id);
        if first != id {
            groups.entry(first).or_insert_with(|| vec![first]).push(id);
        }
    }
    groups.into_values().collect()
}

/// Renames the groups in which `rename` makes a difference. Returns those that still look alike.
fn tell_apart(
    profile: &mut Profile,
    groups: Vec<Vec<FunctionId>>,
    rename: impl Fn(&Profile, &Function) -> Option<String>,
) -> Vec<Vec<FunctionId>> {
    for group in &groups {
        let names: Vec<_> =
            group.iter().map(|&id| rename(profile, &profile.functions[id])).collect();
        if names.iter().any(|name| *name != names[0]) {
            for (&id, name) in group.iter().zip(names) {
                name.into_iter().for_each(|name| profile.functions[id].name = name);
            }
        }
    }
    look_alike(profile, groups.into_iter().flatten())
}
