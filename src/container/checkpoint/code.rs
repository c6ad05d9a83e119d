//! Which Python files of a folder are the model's own code. The others may be training scripts.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::json::{self, Json};
use crate::io::read_text;

/// How transformers and diffusers name such files.
const USUAL_STARTS: [&str; 8] = [
    "configuration_",
    "feature_extraction_",
    "image_processing_",
    "modeling_",
    "pipeline.",
    "processing_",
    "tokenization_",
    "video_processing_",
];

const LARGEST_FILE: usize = 16 << 20;

/// Picks from the `files` below `root`. A Python file counts if it has a usual name, if one of the
/// `configs` names a class in it, or if another one that counts imports it.
pub fn model_code(root: &Path, files: &[PathBuf], configs: &[PathBuf]) -> BTreeSet<PathBuf> {
    let is_python = |path: &&PathBuf| path.extension().is_some_and(|extension| extension == "py");
    let python: BTreeSet<_> = files.iter().filter(is_python).collect();
    let has_usual_name = |path: &&PathBuf| {
        let name = path.to_string_lossy();
        path.iter().count() == 1 && USUAL_STARTS.iter().any(|start| name.starts_with(start))
    };
    let mut pending: Vec<PathBuf> =
        python.iter().copied().filter(has_usual_name).cloned().collect();
    pending.push(Path::new("custom_generate").join("generate.py"));
    for config in configs {
        let text = read_text(&root.join(config), LARGEST_FILE).unwrap_or_default();
        add_named_modules(&json::parse(&text).unwrap_or_default(), &mut pending);
    }

    let mut found = BTreeSet::new();
    while let Some(path) = pending.pop() {
        if python.contains(&path) && found.insert(path.clone()) {
            let source = read_text(&root.join(&path), LARGEST_FILE).unwrap_or_default();
            pending.extend(source.lines().flat_map(|line| imported_by(&path, line)));
            pending.push(path.with_file_name("__init__.py"));
        }
    }
    found
}

/// `auto_map` and its kin name a class as `module.Class`, or as `repository--module.Class`.
fn add_named_modules(value: &Json, files: &mut Vec<PathBuf>) {
    match value {
        Json::String(text) => {
            let class = text.rsplit("--").next().unwrap_or_default();
            if let Some((module, name)) = class.rsplit_once('.')
                && name.starts_with(char::is_uppercase)
            {
                files.extend(files_of(Path::new(""), module));
            }
        }
        Json::Array(items) => items.iter().for_each(|item| add_named_modules(item, files)),
        Json::Object(object) => object.values().for_each(|item| add_named_modules(item, files)),
        _ => {}
    }
}

/// The files that a line such as `from .layers import Block` or `from . import layers` may mean.
fn imported_by(importer: &Path, line: &str) -> Vec<PathBuf> {
    let mut words = line.split([' ', '\t', ',', '(', ')']).filter(|word| !word.is_empty());
    let (Some("from" | "import"), Some(module)) = (words.next(), words.next()) else {
        return Vec::new();
    };
    let name = module.trim_start_matches('.');
    let dots = module.len() - name.len();
    let Some(package) = importer.ancestors().nth(dots.max(1)) else { return Vec::new() };
    let members = words.flat_map(|member| files_of(package, &format!("{name}.{member}")));
    members.chain(files_of(package, name)).collect()
}

/// Where Python looks for a dotted `module` of this `package`.
fn files_of(package: &Path, module: &str) -> [PathBuf; 2] {
    let mut path = package.to_path_buf();
    path.extend(module.split('.').filter(|part| !part.is_empty()));
    [path.with_added_extension("py"), path.join("__init__.py")]
}
