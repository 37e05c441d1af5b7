//! Fits long names into a column. They lose their template arguments first, and stay distinct.

use rustc_hash::{FxHashMap, FxHashSet};

pub struct Fitted<'n> {
    pub names: Vec<String>,
    /// The whole names behind `#1`, `#2` and so on.
    pub numbered: Vec<&'n str>,
}

/// Each name has a width of its own. Those that would look alike get a number.
pub fn fit(names: &[(String, usize)]) -> Fitted<'_> {
    let short: Vec<_> = names.iter().map(|(name, width)| shorten(name, *width)).collect();
    let mut wholes: FxHashMap<&str, FxHashSet<&str>> = FxHashMap::default();
    for ((whole, _), short) in names.iter().zip(&short) {
        wholes.entry(short).or_default().insert(whole);
    }
    let mut fitted = Fitted { names: Vec::new(), numbered: Vec::new() };
    for ((whole, width), short) in names.iter().zip(&short) {
        if wholes[&**short].len() == 1 {
            fitted.names.push(short.clone());
            continue;
        }
        // No number is used twice, since making room for it can make other names alike.
        let position = fitted.numbered.iter().position(|known| known == whole);
        let number = format!(" #{}", position.unwrap_or(fitted.numbered.len()) + 1);
        if position.is_none() {
            fitted.numbered.push(whole);
        }
        fitted.names.push(shorten(whole, width.saturating_sub(number.len())) + &number);
    }
    fitted
}

pub fn shorten(name: &str, width: usize) -> String {
    let fits = |text: &String| text.chars().count() <= width;
    let without_arguments =
        [usize::MAX, 3, 2, 1, 0].into_iter().map(|depth| elide(name, ['<', '>'], depth));
    without_arguments.clone().find(fits).unwrap_or_else(|| {
        let bare = elide(&elide(name, ['<', '>'], 0), ['(', ')'], 0);
        if fits(&bare) { bare } else { ending(&bare, width) }
    })
}

/// The end says most about a function. Half the name of a scope would read as another's.
fn ending(name: &str, width: usize) -> String {
    let excess = (name.chars().count() + 1).saturating_sub(width.max(2));
    let cut = name.char_indices().nth(excess).map_or(name.len(), |(position, _)| position);
    let scopes = name.match_indices("::").flat_map(|(position, _)| [position, position + 2]);
    format!("…{}", &name[scopes.filter(|&start| start >= cut).min().unwrap_or(cut)..])
}

/// Puts `…` for what lies more than `kept` deep in brackets that follow a name.
fn elide(name: &str, [open, close]: [char; 2], kept: usize) -> String {
    let (mut text, mut depth) = (String::new(), 0_usize);
    for (position, character) in name.char_indices() {
        let before = &name[..position];
        let follows_name = before.ends_with(|c: char| c.is_alphanumeric() || c == '_' || c == '>')
            && !before.ends_with("operator");
        if character == close && depth > 0 && !before.ends_with('-') {
            depth -= 1;
        }
        if depth <= kept {
            text.push(character);
        }
        if character == open && (depth > 0 || follows_name) {
            text.extend((depth == kept).then_some('…'));
            depth += 1;
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: &str = "std::map<std::pair<int, long>, char>::find(std::pair<int, long> const&)";

    #[test]
    fn template_arguments_go_first_and_the_innermost_before_the_others() {
        assert_eq!(shorten(LONG, 80), LONG);
        assert_eq!(
            shorten(LONG, 65),
            "std::map<std::pair<…>, char>::find(std::pair<int, long> const&)"
        );
        assert_eq!(shorten(LONG, 40), "std::map<…>::find(std::pair<…> const&)");
        assert_eq!(shorten(LONG, 20), "std::map<…>::find(…)");
        assert_eq!(shorten(LONG, 12), "…::find(…)");
        assert_eq!(shorten("(anonymous namespace)::Pass::run", 20), "…::Pass::run");
        assert_eq!(shorten("(anonymous namespace)::Pass::run", 11), "…Pass::run");
        assert_eq!(shorten("__memcpy_evex_unaligned", 11), "…_unaligned");
        assert_eq!(shorten("<T as Add<u8>>::operator<", 24), "<T as Add<…>>::operator<");
    }

    #[test]
    fn names_stay_distinct() {
        let names = ["add<unsigned long>", "add<unsigned char>", "add<unsigned long>", "sub"];
        assert_eq!(
            fit(&names.map(|name| (name.into(), 10))).names,
            ["add<…> #1", "add<…> #2", "add<…> #1", "sub"]
        );
        let names = ["f<long>(int)", "f<char>(int)", "f<long>(u8)", "f<char>(u8)"];
        assert_eq!(
            fit(&names.map(|name| (name.into(), 10))).names,
            ["f<…>(…) #1", "f<…>(…) #2", "f<…>(…) #3", "f<…>(…) #4"]
        );
    }
}
