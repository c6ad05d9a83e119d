//! Which adapters a job merges into its model, and when.

use std::path::{Path, PathBuf};

use super::plan::Plan;
use crate::container::Container;
use crate::container::checkpoint::{ADAPTER_CONFIG, Checkpoint};
use crate::error::terms::LORA;
use crate::error::{Error, Result};
use crate::model::source::{Adapter, MergeScope, check_is_float, decode_fp8, dequantize};
use crate::model::vision::{has_tower, tower_family};

/// A checkpoint with adapters merged into it.
pub struct Merged {
    pub container: Container,
    adapters: Vec<Adapter>,
    /// The adapters' files besides their weights.
    files: Vec<PathBuf>,
    warning: Option<String>,
}

/// What becomes of the merged model.
#[derive(Clone, Copy)]
pub enum Purpose {
    Checkpoint,
    Gguf {
        allows_requantizing: bool,
        wants_mmproj: bool,
    },
    /// The model is run or compared with another, and is not written.
    Measuring,
}

impl Merged {
    /// Merges the adapters into the model, or returns None if there are none. `last` is merged
    /// after the `earlier` ones.
    pub fn open(
        model: &Container,
        earlier: &[PathBuf],
        last: Option<&Path>,
        purpose: Purpose,
    ) -> Result<Option<Self>> {
        let mut folders = Vec::from_iter(earlier.iter().map(PathBuf::as_path).chain(last));
        let Container::Checkpoint(base) = model else {
            if folders.is_empty() {
                return Ok(None);
            }
            return Err(Error::Usage(format!("{LORA} applies only to a Hugging Face checkpoint")));
        };
        // An adapter that the user names is used instead of one in the model's own folder, as in
        // PEFT.
        let mut warning = None;
        if let Some(own) = Adapter::beside(base).filter(|_| folders.is_empty()) {
            folders.push(own);
            warning = Some(format!(
                "{} is merged into the model, as transformers loads it; if the weights have it already, move that file away",
                own.join(ADAPTER_CONFIG).components().collect::<PathBuf>().display()
            ));
        }
        if folders.is_empty() {
            return Ok(None);
        }
        if base.pipeline.as_ref().is_some_and(|it| !it.later_denoisers.is_empty()) {
            return Err(Error::Usage(format!(
                "{LORA} applies to one denoiser, but the pipeline has several; pass the folder of one as the model"
            )));
        }

        let adapters = folders.into_iter().map(Adapter::open).collect::<Result<Vec<_>>>()?;
        let scope = match purpose {
            Purpose::Checkpoint => MergeScope::Whole,
            Purpose::Gguf { wants_mmproj: true, .. }
                if has_tower(base) && tower_family(base).is_ok() =>
            {
                MergeScope::TextAndVision
            }
            Purpose::Gguf { .. } | Purpose::Measuring => MergeScope::Text,
        };
        let mut model = decoded(base, purpose)?;
        let mut files = Vec::new();
        for adapter in &adapters {
            model = adapter.merge_into(&model, scope)?;
            files.extend([adapter.folder.clone(), adapter.folder.join(ADAPTER_CONFIG)]);
        }
        files.extend(model.overlay.files()?.iter().map(|file| file.folder.join(&file.name)));
        Ok(Some(Merged {
            container: Container::Checkpoint(model.into()),
            adapters,
            files,
            warning,
        }))
    }

    /// Registers the adapters' files as inputs of the plan, so that it notices if they change and
    /// never overwrites them.
    pub fn add_to(self, plan: &mut Plan) {
        plan.protect(self.files);
        plan.warn(self.warning);
        for adapter in self.adapters {
            plan.watch(adapter.weights);
        }
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.adapters.iter().try_for_each(|adapter| adapter.weights.check())
    }
}

/// Decodes a quantized base model, since an adapter can be added only to floats.
fn decoded(base: &Checkpoint, purpose: Purpose) -> Result<Checkpoint> {
    let allows_requantizing = match purpose {
        Purpose::Checkpoint => {
            let model = decode_fp8(base).map_err(|fault| fault.in_file(&base.path))?;
            let model = model.unwrap_or_else(|| base.clone());
            check_is_float(&model, &[]).map_err(|problem| Error::input(&base.path, problem))?;
            return Ok(model);
        }
        Purpose::Gguf { allows_requantizing, .. } => allows_requantizing,
        Purpose::Measuring => true,
    };
    let mut model = dequantize(base, allows_requantizing).map_err(|it| it.in_file(&base.path))?;
    model.config.shift_remove("quantization_config");
    Ok(model)
}
