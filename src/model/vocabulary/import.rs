//! Finds a folder's tokenizer, and makes a vocabulary of it.

use std::path::{Path, PathBuf};

use super::algorithm::TokenAdapter;
use super::draft::{TokenizerModel, VocabularyDraft};
use super::folder::TokenizerFolder;
use super::tekken::{self, TEKKEN_JSON};
use super::tiktoken::{self, TIKTOKEN_MODEL};
use super::{
    Algorithm, TOKENIZER_JSON, Vocabulary, chat_template, pre_tokenizer_names, sentencepiece,
    special, tokenizer_json, tokens, unigram, vocab_files,
};
use crate::container::checkpoint::json::Json;
use crate::container::checkpoint::{Checkpoint, Overlay};
use crate::error::terms::PRE_TOKENIZER;
use crate::error::{Error, Result};

/// XLM-RoBERTa's SentencePiece model, which despite its name is Unigram.
const FAIRSEQ_PIECES: &str = "sentencepiece.bpe.model";

/// The files that can hold a tokenizer, in order of preference. Mistral's SentencePiece files are
/// named after the version of its chat format.
const MAIN_FILES: [&str; 12] = [
    TOKENIZER_JSON,
    TEKKEN_JSON,
    "tokenizer.model",
    FAIRSEQ_PIECES,
    TIKTOKEN_MODEL,
    "vocab.json",
    "vocab.txt",
    "tokenizer.model.v7m1",
    "tokenizer.model.v7",
    "tokenizer.model.v3",
    "tokenizer.model.v2",
    "tokenizer.model.v1",
];

/// What is known of the model that a vocabulary is built for.
#[derive(Clone, Copy)]
pub struct VocabularyTarget<'a> {
    /// The rows of the embedding.
    pub len: usize,
    /// The model's `general.architecture`.
    pub architecture: &'a str,
    /// The user's `tokenizer.ggml.pre`, in place of the one that would be recognised.
    pub pre_tokenizer: Option<&'a str>,
    /// False for a model that is known to embed or to score a text, and not to continue it.
    pub generates: bool,
}

pub fn from_checkpoint(
    model: &Checkpoint,
    target: VocabularyTarget,
    warnings: &mut Vec<String>,
) -> Result<Vocabulary> {
    from_path(folder_of(model)?, &model.overlay, target, warnings)
}

/// The id of each of these tokens, if the model's tokenizer has it.
pub fn ids_of<const N: usize>(model: &Checkpoint, texts: [&str; N]) -> Result<[Option<usize>; N]> {
    let (path, mut folder) = locate(folder_of(model)?, &model.overlay)?;
    // The architecture matters only for how a text is cut.
    let draft = read(&path, &mut folder, "", &mut Vec::new())?;
    let added: Vec<_> = draft.added.into_iter().flatten().chain(folder.added_tokens()).collect();
    Ok(texts.map(|text| {
        let as_added = added.iter().find(|token| token.content == text).map(|token| token.id);
        let trained = draft.trained.iter().find(|(_, token)| token.text == text);
        as_added.or(trained.map(|&(id, _)| id))
    }))
}

fn folder_of(model: &Checkpoint) -> Result<&Path> {
    let folder = model.folder.as_ref().ok_or_else(|| no_tokenizer(&model.path))?;
    Ok(if folder.as_os_str().is_empty() { Path::new(".") } else { folder })
}

/// Reads a vocabulary from `path`, which is a folder or the tokenizer's main file. For a file, the
/// other files in its folder are read only if it has its usual name, such as tokenizer.json.
pub fn from_path(
    path: &Path,
    overlay: &Overlay,
    target: VocabularyTarget,
    warnings: &mut Vec<String>,
) -> Result<Vocabulary> {
    let VocabularyTarget { len, architecture, pre_tokenizer, generates } = target;
    let (path, mut folder) = locate(path, overlay)?;
    let blame = |problem| Error::input(&path, problem);
    let mut draft = read(&path, &mut folder, architecture, warnings)?;
    if let Some(name) = pre_tokenizer {
        if !matches!(draft.model, TokenizerModel::BytePairs { .. }) {
            let problem = format!("{PRE_TOKENIZER} applies only to a vocabulary of byte-level BPE");
            return Err(Error::Usage(problem));
        }
        warnings.extend(pre_tokenizer_names::check(name)?);
    }

    let mut tokens = tokens::by_id(&mut draft, &folder, len, warnings).map_err(blame)?;
    special::mark_as_control(&mut tokens, &draft, &folder);
    let mut special = special::find(&tokens, &draft, &folder, generates, warnings);
    let suppressed = special::suppressed(&tokens, &folder, warnings);
    let mut adapter =
        TokenAdapter { tokens: &mut tokens, special: &mut special, folder: &folder, warnings };
    let algorithm = adapter.algorithm(draft.model, architecture, pre_tokenizer).map_err(blame)?;
    tokens::check_distinct(&tokens).map_err(blame)?;

    let lowercases = matches!(algorithm, Algorithm::WordPiece { lowercases: true, .. });
    let of_sentences = Json::from(folder.json("sentence_bert_config.json")?);
    if of_sentences["do_lower_case"] == true && !lowercases {
        let warning = "sentence-transformers lowercases each text (do_lower_case), and with llama.cpp the caller has to";
        warnings.push(warning.into());
    }

    let segments = folder.config("type_vocab_size").as_u64().unwrap_or(2) as usize;
    let segments = (architecture == "bert").then_some(segments);
    let chat_templates = chat_template::read_all(&mut folder)?;
    // Mistral's own library builds the prompts in code, so its files come with no template.
    if chat_templates.is_empty() && (path.ends_with(TEKKEN_JSON) || has_version(&path)) {
        warnings.push(
            "Mistral's tokenizer has no chat template, so llama.cpp would chat in ChatML; for an instruct model, put its chat_template.jinja in the folder".into(),
        );
    }
    folder.files.push(path);
    Ok(Vocabulary {
        tokens,
        algorithm,
        special,
        suppressed,
        segments,
        chat_templates,
        files: folder.files,
    })
}

fn no_tokenizer(path: &Path) -> Error {
    let problem = "it has no tokenizer.json, tekken.json, tokenizer.model, sentencepiece.bpe.model, tiktoken.model, vocab.json or vocab.txt; put the model's own tokenizer in its folder";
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
    let has_usual_name = MAIN_FILES.iter().any(|name| path.ends_with(name));
    let folder = match path.parent() {
        Some(parent) if has_usual_name => TokenizerFolder::open(parent)?,
        _ => TokenizerFolder::default(),
    };
    Ok((path.into(), folder))
}

/// Whether it is named as `tokenizer.model.v3` is.
fn has_version(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem == "tokenizer.model")
}

/// Whether the file is read as a tokenizer.json, which goes by its name.
pub fn is_tokenizer_json(path: &Path) -> bool {
    matches!(FileKind::of(path), FileKind::TokenizerJson)
}

enum FileKind {
    TokenizerJson,
    Tekken,
    Tiktoken,
    SentencePiece,
    FairseqPieces,
    VocabJson,
    VocabTxt,
}

impl FileKind {
    fn of(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name == FAIRSEQ_PIECES {
            Self::FairseqPieces
        } else if name == TIKTOKEN_MODEL {
            Self::Tiktoken
        } else if name.ends_with(".model") || has_version(path) {
            Self::SentencePiece
        } else if name.ends_with(".txt") {
            Self::VocabTxt
        } else if name == "vocab.json" {
            Self::VocabJson
        } else if name.starts_with("tekken") {
            Self::Tekken
        } else {
            Self::TokenizerJson
        }
    }
}

fn read(
    path: &Path,
    folder: &mut TokenizerFolder,
    architecture: &str,
    warnings: &mut Vec<String>,
) -> Result<VocabularyDraft> {
    match FileKind::of(path) {
        FileKind::TokenizerJson => tokenizer_json::read(path, warnings),
        FileKind::Tekken => tekken::read(path),
        FileKind::Tiktoken => tiktoken::read(path, folder),
        FileKind::SentencePiece => sentencepiece::read(path, warnings),
        FileKind::FairseqPieces => read_fairseq_pieces(path, folder, warnings),
        FileKind::VocabJson => vocab_files::read_byte_pairs(path, folder, architecture),
        FileKind::VocabTxt => vocab_files::read_word_pieces(path),
    }
}

fn read_fairseq_pieces(
    path: &Path,
    folder: &TokenizerFolder,
    warnings: &mut Vec<String>,
) -> Result<VocabularyDraft> {
    // CamemBERT and mBART have a file of this name too, and give its pieces other ids.
    if !folder.has_class("XLMRobertaTokenizer", "xlm-roberta") {
        let problem = format!(
            "requant knows the ids of its pieces only for XLMRobertaTokenizer; put the model's {TOKENIZER_JSON} beside it"
        );
        return Err(Error::input(path, problem));
    }
    let draft = sentencepiece::read(path, warnings)?;
    unigram::with_fairseq_ids(draft).map_err(|problem| Error::input(path, problem))
}
