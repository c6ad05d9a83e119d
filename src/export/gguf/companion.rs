//! A second GGUF file that a converted model needs beside it, such as its mmproj. Programs find such
//! a file by the start of its name.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::plan::plan;
use crate::calibrate::Measuring;
use crate::container::gguf::Gguf;
use crate::error::Result;
use crate::export::paths::{is_folder, output_name, with_type};
use crate::export::planned::Export;
use crate::io::names;
use crate::recipe::GgufOptions;
use crate::recipe::catalog::FileType;

pub struct Companion {
    /// What it is, and how its file's name starts: `mmproj`.
    pub kind: &'static str,
    pub model: Gguf,
    pub file_type: FileType,
    /// Whether an option has asked for it, so that the job must not go on without it.
    pub is_requested: bool,
}

impl Companion {
    /// Returns `<kind>-<Name>-<TYPE>.gguf`, in the folder where `output` puts the model of the type
    /// `model_type`. The name is that of the model's file without its type, so that the models of
    /// several types share one companion.
    pub fn path(&self, output: &Path, model_type: &str) -> PathBuf {
        let output = with_type(output, model_type);
        let (folder, name) = if is_folder(&output) {
            (output, None)
        } else {
            let stem = output.file_stem().unwrap_or_default();
            (output.with_file_name(""), without_type(stem, model_type))
        };
        let mut file_name = OsString::from(format!("{}-", self.kind));
        file_name.push(name.as_ref().unwrap_or(&self.model.name));
        folder.join(output_name(&file_name, &self.file_type.name())).with_added_extension("gguf")
    }

    /// The options and the calibration of a job describe its model, so none of them applies here.
    pub fn plan(&self, path: &Path, measuring: Measuring) -> Result<Export> {
        let type_name = self.file_type.name();
        let options = GgufOptions::default();
        let mut export = plan(&self.model, &type_name, Some(path), &options, None, measuring)?;
        export.output.companion = Some(self.kind);
        for warning in &mut export.warnings {
            *warning = format!("in the {}, {warning}", self.kind);
        }
        Ok(export)
    }
}

/// Takes a type out of a name such as `model-Q4_K_M` or `model.q4_k_m`. None if nothing else is in
/// the name.
fn without_type(name: &OsStr, type_name: &str) -> Option<OsString> {
    if name.eq_ignore_ascii_case(type_name) {
        return None;
    }
    let mut name = name.to_os_string();
    for spelling in [type_name.into(), type_name.to_lowercase()] {
        for mark in ['-', '.', '_'] {
            name = names::replace(&name, &format!("{mark}{spelling}"), "");
            name = names::replace(&name, &format!("{spelling}{mark}"), "");
        }
    }
    Some(name)
}
