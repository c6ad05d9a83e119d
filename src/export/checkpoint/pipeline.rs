//! A pipeline of diffusers: its denoisers are quantized, and its other components are copied.

use std::path::PathBuf;

use super::{copy, plan_model, warning_of_left_out};
use crate::container::checkpoint::{Checkpoint, Pipeline};
use crate::error::{Error, Result};
use crate::export::{Export, Output};
use crate::method::Calibration;
use crate::recipe::checkpoint::Settings;

/// `model` is the first denoiser.
pub fn plan(
    model: &Checkpoint,
    pipeline: &Pipeline,
    settings: &Settings,
    path: PathBuf,
    calibration: Option<&Calibration>,
) -> Result<Export> {
    let Pipeline { name, later_denoisers, files, .. } = pipeline;
    if calibration.is_some() && !later_denoisers.is_empty() {
        return Err(Error::input(
            &model.path,
            "statistics are for one denoiser, and it has several; name the folder of each",
        ));
    }
    let mut export = plan_model(model, settings, path.join(name), calibration)?;
    for (name, denoiser) in later_denoisers {
        let Export { work, mut output, .. } =
            plan_model(denoiser, settings, path.join(name), None)?;
        output.tensors.iter_mut().for_each(|it| it.name.insert_str(0, &format!("{name}/")));
        export.output.tensors.append(&mut output.tensors);
        export.work.absorb(work);
    }
    let Export { work, output, warnings, .. } = &mut export;
    copy::side_files(work, &files.copied, &model.path, &path)?;
    warnings.extend(warning_of_left_out(Some(&model.path), &files.left_out, &path));
    work.folders = vec![path.clone()];
    let whole = Output::new(&work.files, String::new(), output.tensors.clone());
    (output.path, output.bytes, output.bits_per_weight) =
        (path, whole.bytes, whole.bits_per_weight);
    Ok(export)
}
