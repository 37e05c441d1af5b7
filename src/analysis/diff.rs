//! Compares two profiles function by function, across builds.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::naming::{self, Names};
use super::narrow::Narrowing;
use super::{clones, fold, narrow};
use crate::english::percent;
use crate::error::{Error, Result};
use crate::model::{
    Change, Diff, Figures, Function, FunctionId, FunctionKind, Note, NoteKind, Presence, Profile,
    SCHEMA,
};
use crate::paths::base_name;

/// A change of fewer standard deviations than this is noise. Many rows are tested at once, so the
/// usual two would raise false alarms in every comparison.
const SIGNIFICANT: f64 = 3.0;

pub fn diff(mut old: Profile, mut new: Profile, narrowing: &Narrowing) -> Result<Diff> {
    let notes = notes(&old, &new);
    // Nothing compared with nothing would pass any threshold.
    if let Some(focus) = &narrowing.focus
        && [&old, &new].iter().all(|profile| !narrow::matching(profile, focus).contains(&true))
    {
        return Err(Error::new(format!("--focus {focus}: no function in either profile matches"))
            .advise("`soprof -p` lists a profile's functions."));
    }
    for profile in [&mut old, &mut new] {
        clones::merge(profile);
        narrow::apply(profile, &Narrowing { top: None, ..narrowing.clone() })?;
    }
    let [old_keys, new_keys] = keys([&old, &new]);
    let mut rows: BTreeMap<String, [Option<Figures>; 2]> = BTreeMap::new();
    let mut short_names = FxHashMap::default();
    for (side, (profile, keys)) in
        [(&mut old, old_keys), (&mut new, new_keys)].into_iter().enumerate()
    {
        for (function, key) in profile.functions.iter().zip(&keys) {
            if *key == naming::plain(function, Names::Full) {
                short_names.insert(key.clone(), naming::plain(function, Names::Short).into_owned());
            }
        }
        for (key, figures) in figures(profile, keys) {
            rows.entry(key).or_default()[side] = Some(figures);
        }
    }
    let mut uses: FxHashMap<&String, usize> = FxHashMap::default();
    short_names.values().for_each(|name| *uses.entry(name).or_default() += 1);

    // A count of samples has a variance as large as itself.
    let noise = |a: f64, b: f64| {
        SIGNIFICANT * (a * old.seconds_per_sample + b * new.seconds_per_sample).sqrt()
    };
    let is_noise = |a: f64, b: f64| (b - a).abs() <= noise(a, b);
    let change = |(key, sides): (String, [Option<Figures>; 2])| {
        let [a, b] = sides.map(Option::unwrap_or_default);
        let calls = sides.map(|side| side.map_or(Some(0), |figures| figures.calls));
        Change {
            name: short_names.get(&key).filter(|name| uses[name] == 1).cloned().unwrap_or(key),
            status: match sides {
                [None, _] => Presence::New,
                [_, None] => Presence::Vanished,
                _ => Presence::Both,
            },
            old: a,
            new: b,
            self_change_seconds: b.self_seconds - a.self_seconds,
            total_change_seconds: b.total_seconds - a.total_seconds,
            calls_change: calls[0].zip(calls[1]).map(|(a, b)| b.wrapping_sub(a) as i64),
            self_within_noise: is_noise(a.self_seconds, b.self_seconds),
            total_within_noise: is_noise(a.total_seconds, b.total_seconds),
        }
    };
    let mut functions: Vec<_> = rows.into_iter().map(change).collect();
    functions.sort_by(|a, b| {
        (b.self_change_seconds.abs().total_cmp(&a.self_change_seconds.abs()))
            .then(b.total_change_seconds.abs().total_cmp(&a.total_change_seconds.abs()))
            .then(b.calls_change.map(i64::unsigned_abs).cmp(&a.calls_change.map(i64::unsigned_abs)))
    });
    let omitted_functions = functions.len().saturating_sub(narrowing.top.unwrap_or(usize::MAX));
    functions.truncate(functions.len() - omitted_functions);

    let is_narrowed =
        narrowing.library.is_some() || narrowing.focus.is_some() || narrowing.hide.is_some();
    let [old_seconds, new_seconds] = [&old, &new].map(|profile| {
        let omitted = if is_narrowed { profile.omitted_samples } else { 0 };
        profile.seconds((profile.total_samples - omitted) as f64)
    });
    Ok(Diff {
        schema: SCHEMA,
        old_seconds,
        new_seconds,
        change_percent: (old_seconds > 0.0)
            .then(|| percent(new_seconds - old_seconds, old_seconds)),
        noise_seconds: noise(old_seconds, new_seconds),
        within_noise: is_noise(old_seconds, new_seconds),
        functions,
        omitted_functions,
        notes,
    })
}

/// What each row is matched by: its full name, with its object and file only where that is needed.
fn keys(profiles: [&Profile; 2]) -> [Vec<String>; 2] {
    let build_ids = profiles.map(|profile| {
        profile
            .objects
            .iter()
            .filter_map(|object| object.build_id.as_ref())
            .collect::<FxHashSet<_>>()
    });
    let is_one_object = profiles.iter().all(|profile| profile.objects.len() == 1);
    let object_name = |profile: &'_ Profile, function: &Function| match is_one_object {
        // It may have been copied under another name to keep it.
        true => base_name(&profiles[1].objects[0].path).to_owned(),
        false => profile.object_name(function).to_owned(),
    };
    let key = |profile: &Profile, function: &Function| {
        let build_id = function.object.and_then(|object| profile.objects[object].build_id.as_ref());
        let is_same_build = build_id.is_some_and(|id| build_ids.iter().all(|ids| ids.contains(id)));
        let object = object_name(profile, function);
        match (function.kind, function.address) {
            (FunctionKind::Unnamed, Some(address)) if is_same_build => {
                format!("{object}+{address:#x}")
            }
            (FunctionKind::Unnamed | FunctionKind::Unknown, _) if !object.starts_with('[') => {
                format!("<unnamed in {object}>")
            }
            (FunctionKind::Inlined, _) => {
                format!("{} (inlined)", naming::plain(function, Names::Full))
            }
            _ => naming::plain(function, Names::Full).into_owned(),
        }
    };
    let mut keys = profiles.map(|p| p.functions.iter().map(|f| key(p, f)).collect::<Vec<_>>());
    let by_unit = |_: &Profile, f: &Function| {
        f.unit.as_deref().map(base_name).or(naming::plain_alias(f)).unwrap_or_default().to_owned()
    };
    for qualifier in [&object_name as &dyn Fn(&Profile, &Function) -> String, &by_unit] {
        let mut ambiguous = FxHashSet::default();
        for (profile, keys) in profiles.iter().zip(&keys) {
            let mut first = FxHashMap::default();
            for (function, key) in profile.functions.iter().zip(keys) {
                let qualifier = qualifier(profile, function);
                if *first.entry(key).or_insert_with(|| qualifier.clone()) != qualifier {
                    ambiguous.insert(key.clone());
                }
            }
        }
        for (profile, keys) in profiles.iter().zip(&mut keys) {
            for (function, key) in
                profile.functions.iter().zip(keys).filter(|(_, key)| ambiguous.contains(*key))
            {
                *key += &format!(" ({})", qualifier(profile, function)).replace(" ()", "");
            }
        }
    }
    keys
}

/// The figures under each key. Rows that share one are merged, so that no time counts twice.
fn figures(profile: &mut Profile, keys: Vec<String>) -> Vec<(String, Figures)> {
    let mut heads: FxHashMap<&String, FunctionId> = FxHashMap::default();
    let into: Vec<_> = profile.ids().map(|id| *heads.entry(&keys[id]).or_insert(id)).collect();
    // Merging unrelated code makes cycles that are not real, so other rows keep their totals.
    let mut totals: Vec<_> = profile.functions.iter().map(|f| Some(f.total_samples)).collect();
    profile.ids().filter(|&id| into[id] != id).for_each(|id| totals[into[id]] = None);
    let kept = profile.ids().filter(|&id| into[id] == id).collect::<Vec<_>>();
    fold::merge(profile, &into);
    let describe = |(function, id): (&Function, FunctionId)| {
        let figures = Figures {
            self_seconds: profile.seconds(function.self_samples as f64),
            total_seconds: profile.seconds(totals[id].unwrap_or(function.total_samples)),
            calls: function.calls,
        };
        (keys[id].clone(), figures)
    };
    profile.functions.iter().zip(kept).map(describe).collect()
}

/// One note of each kind from either side, and what makes the two hard to compare.
fn notes(old: &Profile, new: &Profile) -> Vec<Note> {
    let mut notes: Vec<Note> = Vec::new();
    for (side, profile) in [("New", new), ("Old", old)] {
        for note in &profile.notes {
            if notes.iter().all(|known| known.kind != note.kind) {
                let message = format!("{side} profile: {}", note.message);
                notes.push(Note { kind: note.kind.clone(), message, functions: Vec::new() });
            }
        }
    }
    let has_inlined =
        |profile: &Profile| profile.functions.iter().any(|f| f.kind == FunctionKind::Inlined);
    let cause = if old.source != new.source {
        format!(
            "The old profile is {} and the new one {}, which see different time.",
            old.source.description(),
            new.source.description()
        )
    } else if has_inlined(old) != has_inlined(new) {
        "Only one report has rows for inlined functions, which takes self time from the real ones."
            .into()
    } else if old.omitted_functions > 0 || new.omitted_functions > 0 {
        "A report was narrowed when it was saved, so a function that seems new or vanished may \
         only have been left out."
            .into()
    } else {
        return notes;
    };
    notes.push(Note::new(NoteKind::UnlikeProfiles, cause + " Make both the same way."));
    notes
}
