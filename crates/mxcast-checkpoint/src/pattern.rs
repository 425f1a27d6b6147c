//! Patterns that select modules by name.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use fancy_regex::{Expr, Regex, escape};

use crate::error::refuse;
use crate::{Error, Result};

/// A regular expression that, as with Python's `re.match`, need only match the start of a name.
pub struct Pattern {
    pub text: String,
    regex: Regex,
}

impl Pattern {
    /// Reads `re:EXPRESSION`, or a glob that stands for whole parts of a name.
    pub fn new(text: &str) -> Result<Self> {
        match text.strip_prefix("re:") {
            Some(expression) => Self::compile(text, expression),
            None => Self::compile(text, &within_name(&from_glob(text))),
        }
    }

    fn compile(text: &str, expression: &str) -> Result<Self> {
        match Regex::new(&format!("^(?:{expression})")) {
            Ok(regex) => Ok(Self { text: text.to_owned(), regex }),
            Err(error) => refuse!("the pattern {text:?} is not a regular expression: {error}"),
        }
    }

    pub fn matches(&self, name: &str) -> Result<bool> {
        match self.regex.is_match(name) {
            Ok(matches) => Ok(matches),
            Err(error) => {
                refuse!(
                    "the pattern {:?} cannot be tried on {name}: {error}; simplify it",
                    self.text
                )
            }
        }
    }
}

/// An expression for whole parts of a name, under any parent and with anything below them.
pub fn within_name(expression: &str) -> String {
    format!(r"(.*\.)?{expression}(\..*)?$")
}

fn from_glob(glob: &str) -> String {
    escape(glob).replace(r"\*", ".*").replace(r"\?", ".")
}

/// A glob of Python's `fnmatch`, which also has sets of characters, as an expression.
fn from_fnmatch(glob: &str) -> String {
    let (mut expression, mut rest) = (String::new(), glob);
    while let Some((before, after)) = rest.split_once('[')
        && let Some((set, after)) = after.split_once(']').filter(|(set, _)| !set.is_empty())
    {
        let (not, set) = set.strip_prefix('!').map_or(("", set), |set| ("^", set));
        expression += &format!("{}[{not}{}]", from_glob(before), escape(set));
        rest = after;
    }
    expression + &from_glob(rest) + "$"
}

/// The longest text that every match of an expression contains.
fn required_text(expression: &str) -> String {
    let Ok(Expr::Concat(items)) = Expr::parse_tree(expression).map(|tree| tree.expr) else {
        return String::new();
    };
    let text = |item: &Expr| match item {
        Expr::Literal { val, casei: false } => Some(val.clone()),
        _ => None,
    };
    let runs = items.split(|item| text(item).is_none());
    let runs = runs.map(|run| run.iter().filter_map(text).collect::<String>());
    runs.max_by_key(String::len).unwrap_or_default()
}

/// A config's list of modules. Matching stays quick with thousands of entries, since a pattern is
/// tried only on names that contain its literal text.
pub struct Selection {
    names: HashSet<String>,
    patterns: Vec<Pattern>,
    /// Finds the required text of each pattern.
    finder: AhoCorasick,
}

impl Selection {
    /// Reads compressed-tensors' entries: names of modules or classes, and `re:` patterns.
    pub fn new(entries: &[String]) -> Result<Self> {
        Self::with(entries, |entry| entry.strip_prefix("re:").map(str::to_owned))
    }

    /// Reads ModelOpt's entries: globs, and texts that vLLM looks for anywhere in a name.
    pub fn of_globs(entries: &[String]) -> Result<Self> {
        Self::with(entries, |entry| match entry.contains(['*', '?', '[']) {
            true => Some(from_fnmatch(entry)),
            false => Some(format!(".*{}", escape(entry))),
        })
    }

    /// Reads transformers' `modules_to_not_convert`: the starts or the ends of names.
    pub fn of_affixes(entries: &[String]) -> Result<Self> {
        Self::with(entries, |entry| Some(format!(r"(?:{entry})(\..*)?$|.*{}$", escape(entry))))
    }

    fn with(entries: &[String], expression: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let (mut names, mut patterns, mut texts) = (HashSet::new(), Vec::new(), Vec::new());
        for entry in entries {
            if let Some(expression) = expression(entry) {
                patterns.push(Pattern::compile(entry, &expression)?);
                texts.push(required_text(&expression));
            } else {
                names.insert(entry.clone());
            }
        }
        let finder = AhoCorasick::new(texts).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(Self { names, patterns, finder })
    }

    /// Whether a module or a class is listed as such.
    pub fn lists(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn selects(&self, module: &str) -> Result<bool> {
        if self.lists(module) {
            return Ok(true);
        }
        let mut tried = HashSet::new();
        for index in self.finder.find_overlapping_iter(module).map(|found| found.pattern()) {
            if tried.insert(index) && self.patterns[index].matches(module)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "model.layers.10.mlp.down_proj";

    #[test]
    fn globs_match_whole_parts_and_expressions_match_the_start() {
        let matches = |text| Pattern::new(text).unwrap().matches(NAME).unwrap();
        for text in ["down_proj", "layers.10", "*.mlp.*", "layers.1?", "re:model", "re:(?!lm).*j$"]
        {
            assert!(matches(text), "{text}");
        }
        for text in ["proj", "layers.1", "layers_10", "re:layers", "re:x|mlp", ""] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_selection_finds_patterns_with_and_without_literal_text() {
        let selects = |selection: Result<Selection>| selection.unwrap().selects(NAME).unwrap();
        for entry in ["re:.*", "re:x|model", "re:(?i)MODEL", "re:models?", r"re:.*\.mlp\.", NAME] {
            assert!(selects(Selection::new(&["re:.*up".into(), entry.into()])), "{entry}");
        }
        for (glob, matches) in [("*.1[0-3].*", true), ("*.1[!0].*", false), ("*.mlp", false)] {
            assert_eq!(selects(Selection::of_globs(&[glob.into()])), matches, "{glob}");
        }
    }
}
