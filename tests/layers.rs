//! The folders of `src` are layers, and docs/architecture.md lists them in order.

use std::fs;
use std::path::{Path, PathBuf};

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// The first column of the page's table of modules.
fn layers() -> Vec<String> {
    let page = fs::read_to_string("docs/architecture.md").unwrap();
    let rows = page.lines().skip_while(|line| !line.starts_with("| Module |")).skip(2);
    rows.map_while(|row| Some(row.strip_prefix("| `")?.split_once('`')?.0.into())).collect()
}

#[test]
fn the_docs_list_every_folder_and_src_has_no_loose_files() {
    let entries = fs::read_dir("src").unwrap().map(|it| it.unwrap().file_name().into_string());
    let (mut found, mut expected) = (Vec::from_iter(entries.map(Result::unwrap)), layers());
    expected.push("lib.rs".into());
    found.sort();
    expected.sort();
    assert_eq!(found, expected);
}

#[test]
fn a_module_uses_only_those_before_it() {
    let layers = layers();
    assert!(layers.len() > 1);
    for (index, layer) in layers.iter().enumerate() {
        for path in files_in(&Path::new("src").join(layer)) {
            let text = fs::read_to_string(&path).unwrap();
            // Documentation may link to the public API.
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
                let used = rest.split(|it: char| !it.is_alphanumeric()).next().unwrap();
                let is_earlier = layers[..=index].iter().any(|it| it == used);
                assert!(is_earlier, "{} uses crate::{rest}", path.display());
            }
        }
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
        let is_flag = |rest: &str| rest.starts_with(|it: char| it.is_ascii_lowercase());
        let has_flag = |line: &&str| {
            [" --", "\"--", "`--"].iter().any(|it| line.split(it).skip(1).any(is_flag))
        };
        assert_eq!(text.lines().find(has_flag), None, "{}", path.display());
    }
}
