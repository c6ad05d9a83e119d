//! A LoRA adapter (Hu et al., 2021) as PEFT saves it. Merged, a weight is W + α/r · B A.

mod changes;
mod experts;
mod merge;
mod patterns;
mod refusal;
mod settings;
mod special_tokens;
mod tied_head;
mod weights;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::container::checkpoint::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, WeightFile, json};
use crate::error::{Error, Result};
use crate::io::{Source, hash_of};
use crate::model::anatomy::Anatomy;
use changes::Changes;
pub use merge::MergeScope;
use settings::LoraSettings;

pub struct Adapter {
    pub folder: PathBuf,
    pub weights: Arc<Source>,
    settings: LoraSettings,
    changes: Changes,
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Self> {
        let path = find_weights(folder)?;
        let config_path = folder.join(ADAPTER_CONFIG);
        let settings = LoraSettings::read(&json::read(&config_path)?)
            .map_err(|problem| Error::input(&config_path, problem))?;

        let weights = Arc::new(Source::open(&path)?);
        let WeightFile { tensors, .. } = WeightFile::read(&weights, 0)?;
        let changes = Changes::of(tensors, &settings).map_err(|fault| fault.in_file(&path))?;
        Ok(Self { folder: folder.into(), weights, settings, changes })
    }

    /// Whether the checkpoint holds only an adapter's weights, and no model.
    pub fn is_in(model: &Checkpoint) -> bool {
        ADAPTER_WEIGHTS.iter().any(|name| model.shards[0].file.path().ends_with(name))
    }

    /// Returns the model's folder if an adapter lies in it too. transformers loads both from such a
    /// folder.
    pub fn beside(model: &Checkpoint) -> Option<&Path> {
        let folder = model.folder.as_deref()?;
        let has_adapter = folder.join(ADAPTER_CONFIG).symlink_metadata().is_ok();
        (has_adapter && !Self::is_in(model)).then_some(folder)
    }

    /// The fine-tuned model: its weights, config, name, and the tokenizer saved with the adapter.
    pub fn merge_into(&self, model: &Checkpoint, scope: MergeScope) -> Result<Checkpoint> {
        let anatomy = Anatomy::of(model).map_err(|problem| Error::input(&model.path, problem))?;
        let mut merged = merge::merge(anatomy, &self.changes, &self.settings, scope)
            .map_err(|fault| fault.in_file(self.weights.path()))?;
        let has_tokenizer = merged.overlay_with(&self.folder)?;
        if !self.weights.is_hollow() {
            let bytes: &[u8] = &self.weights;
            merged.overlay.fingerprint = Some(hash_of((model.overlay.fingerprint, bytes)));
        }
        if has_tokenizer {
            special_tokens::align(&mut merged, &self.folder)?;
        }
        special_tokens::drop_lost_ids(&mut merged, model);
        Ok(merged)
    }
}

/// The path of the adapter's weights, if the folder has both those and their config.
fn find_weights(folder: &Path) -> Result<PathBuf> {
    let has = |name: &str| folder.join(name).exists();
    let problem = if folder.is_file() {
        "it is a file; name the adapter's folder".into()
    } else if !has(ADAPTER_CONFIG) {
        // A trainer's output folder may have the adapter only in a subfolder such as
        // `checkpoint-500`.
        let inner = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        match inner.filter(|path| path.join(ADAPTER_CONFIG).exists()).max() {
            Some(path) => format!(
                "its adapters are in subfolders; name one of them, such as {}",
                path.display()
            ),
            None => format!("it is not a folder with a PEFT adapter: it has no {ADAPTER_CONFIG}"),
        }
    } else if let Some(name) = ADAPTER_WEIGHTS.into_iter().find(|name| has(name)) {
        return Ok(folder.join(name));
    } else {
        let weights = ADAPTER_WEIGHTS.join(" or ");
        format!(
            "it has an {ADAPTER_CONFIG} but no {weights}; add those weights, or move the config away if they have been merged"
        )
    };
    Err(Error::input(folder, problem))
}
