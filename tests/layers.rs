//! The shape of the code: which module may use which, and that no files import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Each folder of `src`, and the others that it uses. A module comes after all that it uses.
#[rustfmt::skip]
const ARROWS: &[(&str, &[&str])] = &[
    ("error", &[]),
    ("progress", &["error"]),
    ("format", &["error"]),
    ("io", &["error"]),
    ("backend", &["error", "format"]),
    ("tensor", &["error", "format", "io", "backend"]),
    ("container", &["error", "format", "io", "tensor"]),
    ("model", &["error", "format", "io", "backend", "tensor", "container"]),
    ("loader", &["error", "format", "container", "model"]),
    ("layout", &["error", "format", "tensor", "container", "model", "loader"]),
    ("runtime", &["error", "format", "io", "backend", "tensor", "container", "model"]),
    ("engine", &["error", "format", "io", "backend", "tensor"]),
    ("method", &["error", "format", "backend", "tensor", "runtime"]),
    ("calibrate", &["error", "progress", "format", "io", "backend", "tensor", "container", "model",
        "layout", "runtime", "engine", "method"]),
    ("hub", &["error", "progress", "io", "container"]),
    ("recipe", &["error", "format", "io", "backend", "container", "model", "loader", "layout",
        "method"]),
    ("export", &["error", "format", "io", "backend", "tensor", "container", "model", "loader",
        "layout", "runtime", "engine", "method", "calibrate", "recipe"]),
    ("report", &["error", "progress", "format", "io", "backend", "tensor", "container", "model",
        "runtime", "engine", "method", "export"]),
    ("job", &["error", "progress", "format", "io", "backend", "container", "model", "runtime",
        "engine", "calibrate", "recipe", "export", "report"]),
    // The binary has only the public API.
    ("cli", &[]),
];

#[test]
fn a_module_uses_exactly_those_that_are_listed_for_it() {
    let sources = Sources::of_crate();
    let mut found = BTreeSet::new();
    for (file, imported) in sources.imports() {
        for other in imported {
            found.insert((module_of(file), module_of(other)));
        }
    }
    found.retain(|(user, used)| user != used);
    let listed: BTreeSet<_> = ARROWS
        .iter()
        .flat_map(|&(user, all)| all.iter().map(move |&used| (user.into(), used.into())))
        .collect();
    let forbidden: Vec<_> = found.difference(&listed).collect();
    let unused: Vec<_> = listed.difference(&found).collect();
    assert!(
        forbidden.is_empty() && unused.is_empty(),
        "not allowed: {forbidden:?}\nlisted, but unused: {unused:?}"
    );
}

#[test]
fn every_arrow_points_to_an_earlier_module() {
    for (index, (user, all)) in ARROWS.iter().enumerate() {
        for used in *all {
            assert!(
                ARROWS[..index].iter().any(|(earlier, _)| earlier == used),
                "{user} uses {used}"
            );
        }
    }
}

#[test]
fn the_arrows_and_the_docs_list_every_folder_and_src_has_no_loose_files() {
    let names = fs::read_dir("src").unwrap().map(|entry| entry.unwrap().file_name());
    let mut folders: BTreeSet<_> = names.map(|name| name.into_string().unwrap()).collect();
    folders.remove("lib.rs");
    let listed: BTreeSet<_> = ARROWS.iter().map(|(module, _)| module.to_string()).collect();
    assert_eq!(listed, folders);

    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let rows = page.lines().skip_while(|line| !line.starts_with("| Module |")).skip(2);
    let first_cells = rows.map_while(|row| row.strip_prefix("| `")?.split('`').next());
    assert_eq!(first_cells.map(String::from).collect::<BTreeSet<_>>(), folders);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let circles = Sources::of_crate().circles();
    assert!(circles.is_empty(), "{circles:#?}");
}

#[test]
fn a_circle_is_found_through_re_exports_and_a_parent_that_only_re_exports_is_in_none() {
    let circles = |second: &str| {
        let files = [
            ("lib.rs", "mod a;"),
            (
                "a/mod.rs",
                "mod first; mod second; pub use first::One; pub use second::{Two as Other};",
            ),
            ("a/first.rs", "use super::Other; pub struct One(Other);"),
            ("a/second.rs", second),
        ];
        Sources::parse(files.map(|(path, text)| (path.into(), text.into()))).circles()
    };
    assert!(circles("pub struct Two; #[cfg(test)] mod tests { use crate::a::One; }").is_empty());
    for closing in [
        "use crate::a::One; pub struct Two;",
        "use super::*; pub struct Two(Box<One>);",
        "pub struct Two; fn make() { vec![super::first::One::new()]; }",
    ] {
        assert_eq!(circles(closing), [["a/first.rs", "a/second.rs"]], "{closing}");
    }
}

#[test]
fn only_the_command_line_speaks_of_flags() {
    let files = files_in(Path::new("src"));
    // The calibration text quotes other programs' command lines.
    let is_text =
        |path: &Path| path.starts_with("src/runtime/built_in") && !path.ends_with("mod.rs");
    let is_library_code = |path: &&PathBuf| !path.starts_with("src/cli") && !is_text(path);
    for path in files.iter().filter(is_library_code) {
        let text = fs::read_to_string(path).unwrap();
        let is_flag = |rest: &str| rest.starts_with(|letter: char| letter.is_ascii_lowercase());
        let has_flag = |line: &&str| {
            [" --", "\"--", "`--"].iter().any(|start| line.split(start).skip(1).any(is_flag))
        };
        assert_eq!(text.lines().find(has_flag), None, "{}", path.display());
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn module_of(file: &str) -> String {
    file.split('/').next().unwrap().into()
}

/// The names between the `::` of a path.
type ItemPath = Vec<String>;

/// Rust files without their tests, each by the path of its module.
struct Sources(BTreeMap<ItemPath, SourceFile>);

#[derive(Default)]
struct SourceFile {
    /// Below `src`.
    path: String,
    defined: BTreeSet<String>,
    /// What each `use` brings into scope, by the name that it has here.
    named_imports: BTreeMap<String, ItemPath>,
    glob_imports: Vec<ItemPath>,
    /// Every path in its code, and in its `use`s that are no re-exports.
    mentions: BTreeSet<ItemPath>,
}

/// Where in a file some tokens are.
#[derive(Clone, Copy, PartialEq)]
enum Nesting {
    TopLevel,
    /// What a macro of the file defines counts as the file's.
    MacroRules,
    Inner,
}

/// Where a path leads.
enum Target {
    Module(ItemPath),
    /// An item that this module defines.
    ItemOf(ItemPath),
}

impl Sources {
    fn of_crate() -> Self {
        let mut files = Vec::new();
        for path in files_in(Path::new("src")) {
            let parts: Vec<_> = path.iter().skip(1).map(|part| part.to_str().unwrap()).collect();
            let is_test = parts.iter().any(|part| ["tests", "tests.rs"].contains(part));
            if path.extension().is_some_and(|extension| extension == "rs") && !is_test {
                files.push((parts.join("/"), fs::read_to_string(&path).unwrap()));
            }
        }
        Self::parse(files)
    }

    /// Takes each file's path and text.
    fn parse(files: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut sources = BTreeMap::new();
        for (path, text) in files {
            let parts = path.trim_end_matches(".rs").split('/');
            let module = parts
                .filter(|part| !["mod", "lib", "main"].contains(part))
                .map(String::from)
                .collect();
            let mut file = SourceFile { path, ..SourceFile::default() };
            file.scan(text.parse().unwrap(), Nesting::TopLevel);
            sources.insert(module, file);
        }
        Self(sources)
    }

    /// For each file, the other files that define something that it mentions.
    fn imports(&self) -> BTreeMap<&str, BTreeSet<&str>> {
        let mut imports = BTreeMap::new();
        for (module, file) in &self.0 {
            let mut imported = BTreeSet::new();
            for path in &file.mentions {
                if let Some(Target::ItemOf(owner)) = self.resolve(module, path, 0)
                    && owner != *module
                {
                    imported.insert(self.0[&owner].path.as_str());
                }
            }
            imports.insert(file.path.as_str(), imported);
        }
        imports
    }

    /// Each is a largest set of files that all reach one another.
    fn circles(&self) -> Vec<Vec<String>> {
        let imports = self.imports();
        let mut reach = BTreeMap::new();
        for &start in imports.keys() {
            let mut reached = BTreeSet::new();
            let mut pending = vec![start];
            while let Some(file) = pending.pop() {
                pending.extend(imports[file].iter().filter(|&&next| reached.insert(next)));
            }
            reach.insert(start, reached);
        }
        let mut circles = BTreeSet::new();
        for (file, reached) in &reach {
            let leading_back = reached.iter().filter(|&other| reach[other].contains(file));
            circles.insert(Vec::from_iter(leading_back.map(|other| other.to_string())));
        }
        circles.into_iter().filter(|circle| !circle.is_empty()).collect()
    }

    /// None for a local name, or an item of another crate. `depth` counts the `use`s followed so far.
    fn resolve(&self, from: &ItemPath, path: &[String], depth: usize) -> Option<Target> {
        let mut module = from.clone();
        for name in path {
            match name.as_str() {
                "self" => {}
                "super" => _ = module.pop(),
                // The binary is a crate of its own.
                "crate" => {
                    module.truncate(usize::from(from.first().is_some_and(|top| top == "cli")))
                }
                _ => match self.look_up(&module, name, depth)? {
                    Target::Module(inner) => module = inner,
                    item => return Some(item),
                },
            }
        }
        Some(Target::Module(module))
    }

    fn look_up(&self, module: &ItemPath, name: &str, depth: usize) -> Option<Target> {
        // `use faer;` or a glob may lead back to itself.
        const LONGEST_CHAIN: usize = 5;
        let file = self.0.get(module).filter(|_| depth < LONGEST_CHAIN)?;
        let child = [&module[..], &[name.into()]].concat();
        if self.0.contains_key(&child) {
            return Some(Target::Module(child));
        }
        if file.defined.contains(name) {
            return Some(Target::ItemOf(module.clone()));
        }
        if let Some(path) = file.named_imports.get(name) {
            return self.resolve(module, path, depth + 1);
        }
        file.glob_imports.iter().find_map(|glob| match self.resolve(module, glob, depth + 1)? {
            Target::Module(other) => self.look_up(&other, name, depth + 1),
            Target::ItemOf(_) => None,
        })
    }
}

impl SourceFile {
    /// Works on tokens, and not on a syntax tree, so that it also sees into the arguments of macros.
    fn scan(&mut self, stream: TokenStream, nesting: Nesting) {
        const DEFINERS: [&str; 7] = ["const", "enum", "fn", "static", "struct", "trait", "type"];
        let tokens: Vec<_> = stream.into_iter().collect();
        let words: Vec<_> = tokens.iter().map(word_of).collect();
        let word = |index: usize| words.get(index).map_or("", String::as_str);
        let mut at = 0;
        while at < tokens.len() {
            let previous = word(at.wrapping_sub(1));
            match &tokens[at] {
                TokenTree::Group(_) if previous == "tests" && word(at.wrapping_sub(2)) == "mod" => {
                }
                TokenTree::Group(group) => {
                    let is_in_macro =
                        nesting == Nesting::MacroRules || word(at.wrapping_sub(3)) == "macro_rules";
                    self.scan(
                        group.stream(),
                        if is_in_macro { Nesting::MacroRules } else { Nesting::Inner },
                    );
                }
                // `use<'a>` is a bound.
                TokenTree::Ident(keyword) if keyword == "use" && word(at + 1) != "<" => {
                    let end = (at..).find(|&index| word(index) == ";").unwrap();
                    let is_re_export = previous == "pub" || word(at.wrapping_sub(2)) == "pub";
                    self.scan_use(&tokens[at + 1..end], Vec::new(), is_re_export);
                    at = end;
                }
                TokenTree::Ident(name)
                    if nesting != Nesting::Inner && DEFINERS.contains(&previous) =>
                {
                    self.defined.insert(name.to_string());
                }
                TokenTree::Ident(name) if previous != "." => {
                    let mut path = vec![name.to_string()];
                    while word(at + 1) == ":"
                        && word(at + 2) == ":"
                        && matches!(tokens.get(at + 3), Some(TokenTree::Ident(_)))
                    {
                        at += 3;
                        path.push(word(at).into());
                    }
                    self.mentions.insert(path);
                }
                _ => {}
            }
            at += 1;
        }
    }

    /// `tree` is one branch of a `use`, and `path` what comes before it.
    fn scan_use(&mut self, tree: &[TokenTree], mut path: ItemPath, is_re_export: bool) {
        let mut alias = None;
        for token in tree {
            match (token, word_of(token).as_str()) {
                (TokenTree::Group(group), _) if group.delimiter() == Delimiter::Brace => {
                    let inner: Vec<_> = group.stream().into_iter().collect();
                    let branches = inner.split(|token| word_of(token) == ",");
                    for branch in branches.filter(|branch| !branch.is_empty()) {
                        self.scan_use(branch, path.clone(), is_re_export);
                    }
                    return;
                }
                (_, "*") => return self.glob_imports.push(path),
                (_, "as") => {
                    alias = tree.last().map(word_of);
                    break;
                }
                (_, ":" | "self") => {}
                (_, name) => path.push(name.into()),
            }
        }
        if !is_re_export {
            self.mentions.insert(path.clone());
        }
        let name = alias.unwrap_or_else(|| path.last().unwrap().clone());
        self.named_imports.insert(name, path);
    }
}

/// Empty for a group or a literal.
fn word_of(token: &TokenTree) -> String {
    match token {
        TokenTree::Ident(name) => name.to_string(),
        TokenTree::Punct(mark) => mark.to_string(),
        TokenTree::Group(_) | TokenTree::Literal(_) => String::new(),
    }
}
