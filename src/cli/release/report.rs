//! What a release tells its user at the end, as text and as JSON.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Instant;

use indicatif::HumanBytes;
use requant::Output;
use serde_json::json;

use super::files::file_name;
use super::groups::is_auto;
use super::shelf::{LeftOut, Measured};
use crate::arguments::Common;
use crate::failure::Failure;
use crate::hub_names::as_typed;
use crate::ranking::{figures, key_of, title};
use crate::run_command::shell_line;
use crate::terminal::Column::{Left, Right};
use crate::terminal::{note, print_json, table};

pub struct Report<'a> {
    pub common: &'a Common,
    pub folder: &'a Path,
    pub left_out: &'a [LeftOut],
    pub warnings: &'a [String],
}

impl Report<'_> {
    fn say(&self, line: impl Display) {
        if !self.common.quiet {
            note(line);
        }
    }

    fn say_left_out(&self) {
        for LeftOut { type_name, reason } in self.left_out {
            self.say(format_args!("left out {type_name}, which is {reason}"));
        }
    }

    pub fn of_outline(&self, outputs: &[Output], imatrix: Option<&Path>) -> Result<(), Failure> {
        for output in outputs {
            let size = known_size(output).map(|bytes| format!(", of about {}", HumanBytes(bytes)));
            self.say(format_args!(
                "would write {}{}",
                output.path.display(),
                size.unwrap_or_default()
            ));
        }
        imatrix.iter().for_each(|path| self.say(format_args!("would write {}", path.display())));
        self.say_left_out();
        if !self.common.json {
            return Ok(());
        }
        let describe = |output: &Output| {
            let path = output.path.display().to_string();
            json!({ "path": path, "type": output.type_name, "bytes": known_size(output) })
        };
        let models = outputs.iter().filter(|output| output.companion.is_none());
        let models = Vec::from_iter(models.map(describe));
        print_json(&json!({ "dry_run": true, "models": models, "left_out": self.left_out }))
    }

    pub fn of_release(
        &self,
        models: &[Measured],
        files: &[PathBuf],
        upload: &[String],
        started: Instant,
    ) -> Result<(), Failure> {
        let [main, _, third, _] = figures(&models[0].agreement).map(|(heading, _)| Right(heading));
        let row = |Measured { output, agreement }: &Measured| {
            let [main, _, third, _] = figures(agreement).map(|(_, cell)| cell);
            [file_name(&output.path), HumanBytes(output.bytes).to_string(), main, third]
        };
        self.say(title(&models[0].agreement));
        let lines = table([Left("file"), Right("size"), main, third], models.iter().map(row));
        lines.iter().for_each(|line| self.say(line));
        self.say_left_out();
        let seconds = started.elapsed().as_secs_f64();
        self.say(format_args!("wrote {} in {seconds:.0} s", self.folder.display()));
        shell_line(upload).iter().for_each(|line| self.say(format_args!("upload it: {line}")));
        if !self.common.json {
            return Ok(());
        }
        let with_figures = |Measured { output, agreement }: &Measured| {
            json!({
                "path": output.path.display().to_string(),
                "type": output.type_name,
                "bytes": output.bytes,
                "bits_per_weight": output.bits_per_weight,
                key_of(agreement): agreement,
            })
        };
        print_json(&json!({
            "dry_run": false,
            "models": Vec::from_iter(models.iter().map(with_figures)),
            "left_out": self.left_out,
            "files": Vec::from_iter(files.iter().map(|path| path.display().to_string())),
            "upload": upload,
            "seconds": seconds,
            "warnings": Vec::from_iter(self.warnings.iter().map(|warning| as_typed(warning))),
        }))
    }
}

/// An outline does not look for the mix that meets a size target.
fn known_size(output: &Output) -> Option<u64> {
    Some(output.bytes).filter(|_| !is_auto(&output.type_name))
}
