//! What a tokenizer's main file says, whichever kind of file it is.

use serde::Deserialize;

use super::{PieceNormalizer, Token};

pub struct VocabularyDraft {
    /// The tokens that were trained, with their ids.
    pub trained: Vec<(usize, Token)>,
    /// The added tokens. None for the kinds of file that leave them to tokenizer_config.json.
    pub added: Option<Vec<AddedToken>>,
    pub model: TokenizerModel,
    /// The tokens that are put around every text. None if the file has no post-processor.
    pub frame: Option<TextFrame>,
    /// The special tokens to use unless tokenizer_config.json names others, such as
    /// `("unk", "[UNK]")`.
    pub defaults: Vec<(&'static str, String)>,
}

#[derive(Deserialize)]
pub struct AddedToken {
    pub id: usize,
    pub content: String,
    #[serde(default)]
    pub special: bool,
}

pub enum TokenizerModel {
    /// Byte-level BPE. `pre_tokenizer` is None if requant does not recognize the file's rule for
    /// splitting words.
    BytePairs {
        merges: Vec<String>,
        pre_tokenizer: Option<&'static str>,
        ignores_merges: bool,
    },
    /// SentencePiece's BPE, as transformers converts it.
    MergedPieces {
        merges: Vec<String>,
        adds_space: bool,
    },
    /// SentencePiece's BPE, as its own tokenizer.model has it.
    ScoredPieces {
        scores: Vec<f32>,
        adds_space: bool,
    },
    Unigram {
        scores: Vec<f32>,
        normalizer: PieceNormalizer,
    },
    /// `prefix` marks the tokens that continue a word.
    WordPiece {
        prefix: String,
        lowercases: bool,
        strips_accents: Option<bool>,
    },
}

/// The tokens that the post-processor puts around every text, such as a BOS.
#[derive(Default)]
pub struct TextFrame {
    pub before: Vec<String>,
    pub after: Vec<String>,
    /// The tokens between the two texts of a pair.
    pub between: Vec<String>,
    /// Whether the second text of a pair has the token type 1.
    pub marks_second_text: bool,
}

impl TextFrame {
    /// `<s> A </s>`, and for a pair `<s> A </s> </s> B </s>`.
    pub fn of_roberta() -> Self {
        Self {
            before: vec!["<s>".into()],
            after: vec!["</s>".into()],
            between: vec!["</s>".into(); 2],
            marks_second_text: false,
        }
    }
}

impl VocabularyDraft {
    pub fn new(trained: impl IntoIterator<Item = (usize, Token)>, model: TokenizerModel) -> Self {
        let trained = trained.into_iter().collect();
        let defaults = match model {
            TokenizerModel::WordPiece { .. } => ["cls", "sep", "unk", "pad", "mask"]
                .map(|role| (role, format!("[{}]", role.to_uppercase())))
                .into(),
            _ => Vec::new(),
        };
        Self { trained, added: None, model, frame: None, defaults }
    }

    /// Adds what the tokenizer classes of RoBERTa and XLM-RoBERTa have built in.
    pub fn with_roberta_defaults(self) -> Self {
        let defaults = ["unk", "pad", "mask"].map(|role| (role, format!("<{role}>")));
        Self { frame: Some(TextFrame::of_roberta()), defaults: defaults.into(), ..self }
    }
}
