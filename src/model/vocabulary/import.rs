//! Finds a folder's tokenizer, and makes a vocabulary of it.

use std::path::{Path, PathBuf};

use super::algorithm::TokenAdapter;
use super::draft::{TokenizerModel, VocabularyDraft};
use super::folder::TokenizerFolder;
use super::{
    TOKENIZER_JSON, Vocabulary, chat_template, pre_tokenizer_names, sentencepiece, special,
    tokenizer_json, tokens, vocab_files,
};
use crate::container::checkpoint::{Checkpoint, Overlay};
use crate::error::terms::PRE_TOKENIZER;
use crate::error::{Error, Result};

/// In transformers' order of preference.
const MAIN_FILES: [&str; 4] = [TOKENIZER_JSON, "tokenizer.model", "vocab.json", "vocab.txt"];

impl Vocabulary {
    /// `len` is the number of rows of the embedding, and `architecture` the model's name in GGUF.
    /// `pre_tokenizer` takes the place of the rule that would be recognised.
    pub fn from_checkpoint(
        model: &Checkpoint,
        len: usize,
        architecture: &str,
        pre_tokenizer: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let folder = model.folder.as_ref().ok_or_else(|| no_tokenizer(&model.path))?;
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        Self::import(locate(folder, &model.overlay)?, len, architecture, pre_tokenizer, warnings)
    }

    /// `path` may also be the tokenizer's main file. The files beside that are read only if it has
    /// its usual name.
    pub fn from_folder(
        path: &Path,
        len: usize,
        architecture: &str,
        pre_tokenizer: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        Self::import(locate(path, &Overlay::default())?, len, architecture, pre_tokenizer, warnings)
    }

    fn import(
        (path, mut folder): (PathBuf, TokenizerFolder),
        len: usize,
        architecture: &str,
        pre_tokenizer: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Self> {
        let mut draft = read(&path, &mut folder, architecture, warnings)?;
        let blame = |problem| Error::input(&path, problem);
        if pre_tokenizer.is_some() && !matches!(draft.model, TokenizerModel::BytePairs { .. }) {
            let problem = format!("{PRE_TOKENIZER} applies only to a vocabulary of byte-level BPE");
            return Err(Error::Usage(problem));
        } else if let Some(name) = pre_tokenizer {
            warnings.extend(pre_tokenizer_names::check(name)?);
        }
        let mut tokens = tokens::by_id(&mut draft, &folder, len, warnings).map_err(blame)?;
        special::mark_as_control(&mut tokens, &draft, &folder);
        let mut special = special::find(&tokens, &draft, &folder, architecture, warnings);
        let mut adapter =
            TokenAdapter { tokens: &mut tokens, special: &mut special, folder: &folder, warnings };
        let algorithm =
            adapter.algorithm(draft.model, architecture, pre_tokenizer).map_err(blame)?;
        tokens::check_distinct(&tokens).map_err(blame)?;

        let segments = folder.config("type_vocab_size").as_u64().unwrap_or(2) as usize;
        let segments = (architecture == "bert").then_some(segments);
        let chat_templates = chat_template::read_all(&mut folder)?;
        folder.files.push(path);
        Ok(Self { tokens, algorithm, special, segments, chat_templates, files: folder.files })
    }
}

fn no_tokenizer(path: &Path) -> Error {
    let [first, second, third, last] = MAIN_FILES;
    let problem = format!(
        "it has no {first}, {second}, {third} or {last}, and a GGUF file holds its vocabulary; put the model's own tokenizer in its folder"
    );
    Error::input(path, problem)
}

/// The tokenizer's main file, and the folder that it belongs to.
fn locate(path: &Path, overlay: &Overlay) -> Result<(PathBuf, TokenizerFolder)> {
    if path.is_dir() {
        let folder = TokenizerFolder::with_overlay(path, overlay)?;
        let main = MAIN_FILES.into_iter().find_map(|name| folder.path_of(name));
        let main = main.ok_or_else(|| no_tokenizer(path))?;
        folder.check_link(&main)?;
        return Ok((main, folder));
    }
    let parent = path.parent().filter(|_| MAIN_FILES.iter().any(|name| path.ends_with(name)));
    Ok((path.into(), parent.map(TokenizerFolder::open).transpose()?.unwrap_or_default()))
}

fn read(
    path: &Path,
    folder: &mut TokenizerFolder,
    architecture: &str,
    warnings: &mut Vec<String>,
) -> Result<VocabularyDraft> {
    match path.extension().and_then(|it| it.to_str()) {
        Some("model") => sentencepiece::read(path, warnings),
        Some("txt") => vocab_files::read_word_pieces(path),
        _ if path.ends_with("vocab.json") => {
            vocab_files::read_byte_pairs(path, folder, architecture)
        }
        _ => tokenizer_json::read(path),
    }
}
