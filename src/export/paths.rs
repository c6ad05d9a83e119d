//! Turns the output that a user names into the path of each type's model.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::io::names;

pub const TYPE_PLACEHOLDER: &str = "{type}";

pub fn has_model_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["gguf", "onnx", "safetensors"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

pub fn with_type(output: &Path, type_name: &str) -> PathBuf {
    names::replace(output.as_os_str(), TYPE_PLACEHOLDER, type_name).into()
}

/// The model's name with this type at its end, in place of any precision such as F16 that it ends
/// in.
pub fn output_name(model: &OsStr, type_name: &str) -> OsString {
    let is_precision =
        |word: &OsStr| ["bf16", "f16", "f32"].iter().any(|it| word.eq_ignore_ascii_case(it));
    let mut splits = ["-", "."].into_iter().filter_map(|mark| names::split_last(model, mark));
    let mut name = splits.find(|(_, last)| is_precision(last)).map_or(model.into(), |it| it.0);
    name.push(format!("-{type_name}"));
    name
}

/// Returns the path of the output file: `output` itself, or if that is a folder, a file in it that
/// is named after the model.
pub fn output_file(model: &OsStr, output: &Path, type_name: &str, extension: &str) -> PathBuf {
    let output = with_type(output, type_name);
    if !is_folder(&output) {
        return output;
    }
    let name = output_name(model, type_name);
    output.join(name).with_added_extension(extension)
}

/// Like [`output_file`], with the names that transformers.js looks for, such as `model_q4.onnx`
/// beside `model.onnx`.
pub fn web_file(model: &OsStr, output: &Path, suffix: &str) -> PathBuf {
    let (output, mut name) = (with_type(output, suffix), model.to_os_string());
    name.push(format!("_{suffix}.onnx"));
    if is_folder(&output) { output.join(name) } else { output }
}

pub fn is_folder(output: &Path) -> bool {
    output.is_dir() || output.to_string_lossy().ends_with(std::path::is_separator)
}
