//! Chooses the one of llama.cpp's tokenizers that matches the model's, and adapts the tokens to it.

use std::collections::{HashMap, HashSet};

use super::draft::TokenizerModel;
use super::folder::TokenizerFolder;
use super::tekken::TEKKEN_JSON;
use super::{
    Algorithm, PieceNormalizer, PreTokenizer, SPACE, SpecialTokens, Token, TokenType, unigram,
};
use crate::container::Problem;
use crate::error::terms::PRE_TOKENIZER;

/// llama.cpp's parser of Gemma 4's answers looks for these tokens in the output text, so they must
/// not be hidden as control tokens.
const GEMMA4_MARKERS: [&str; 7] = [
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    "<|\"|>",
];

/// A Unigram score for rows that have no token. llama.cpp would find their placeholders in a text.
const NEVER_CHOSEN: f32 = -10_000.0;

/// Adapts tokens to one of llama.cpp's tokenizers, each of which has its own demands on how they
/// are spelt and marked.
pub struct TokenAdapter<'a> {
    pub tokens: &'a mut [Token],
    pub special: &'a mut SpecialTokens,
    pub folder: &'a TokenizerFolder,
    pub warnings: &'a mut Vec<String>,
}

impl TokenAdapter<'_> {
    /// Chooses llama.cpp's tokenizer. `forced` is a pre-tokenizer that the user has named.
    pub fn algorithm(
        &mut self,
        model: TokenizerModel,
        architecture: &str,
        forced: Option<&str>,
    ) -> Result<Algorithm, Problem> {
        match model {
            TokenizerModel::BytePairs { merges, pre_tokenizer, ignores_merges } => {
                let is_mislabelled = matches!(pre_tokenizer, Some("llama-bpe" | "dbrx"));
                let pre_tokenizer =
                    if is_mislabelled && self.is_tekken() { Some("tekken") } else { pre_tokenizer };
                self.byte_pairs(merges, forced.or(pre_tokenizer), ignores_merges)
            }
            TokenizerModel::MergedPieces { merges, adds_space: false }
                if self.is_gemma4(architecture) =>
            {
                Ok(self.gemma4(merges))
            }
            TokenizerModel::MergedPieces { merges, adds_space } => {
                Ok(self.sentence_pieces(self.scores(&merges), adds_space))
            }
            TokenizerModel::ScoredPieces { scores, adds_space } => {
                Ok(self.sentence_pieces(scores, adds_space))
            }
            TokenizerModel::Unigram { scores, normalizer } => self.unigram(scores, normalizer),
            TokenizerModel::WordPiece { prefix, lowercases, strips_accents } => {
                self.respell_word_pieces(&prefix)?;
                Ok(self.word_pieces(lowercases, strips_accents))
            }
        }
    }

    fn byte_pairs(
        &mut self,
        merges: Vec<String>,
        name: Option<&str>,
        ignores_merges: bool,
    ) -> Result<Algorithm, Problem> {
        let name = name.ok_or_else(|| {
            format!(
                "requant knows no pre-tokenizer of llama.cpp that cuts text into words as it does; name one with {PRE_TOKENIZER}"
            )
        })?;
        if PreTokenizer::named(name).is_some_and(|rule| rule.ignores_merges != ignores_merges)
            && let count @ 1.. = self.count_unmerged(&merges)
        {
            self.warnings.push(format!(
                "{count} tokens come from no merge, and llama.cpp's '{name}' and the tokenizer disagree on ignore_merges, so only one of the two gives these tokens"
));
        }
        Ok(Algorithm::BytePairs { pre_tokenizer: name.into(), merges })
    }

    /// Whether the tokenizer is Mistral's Tekken. Mistral Small 3 and its fine-tunes have Llama 3's
    /// regex in tokenizer.json by mistake. The fine-tunes lack tekken.json, but keep Tekken's spare
    /// control tokens.
    fn is_tekken(&self) -> bool {
        self.folder.path_of(TEKKEN_JSON).is_some()
            || self.folder.settings["fix_mistral_regex"] == true
            || self.tokens.get(999).is_some_and(|token| token.text == "<SPECIAL_999>")
    }

    /// Counts the tokens of several characters that no merge produces.
    fn count_unmerged(&self, merges: &[String]) -> usize {
        let ranks = ranks(merges);
        let is_unmerged = |Token { text, kind }: &&Token| {
            *kind == TokenType::Normal && text.chars().count() > 1 && !ranks.contains_key(text)
        };
        self.tokens.iter().filter(is_unmerged).count()
    }

    /// Turns merges into SentencePiece scores: the earlier the first merge that makes a token, the
    /// higher its score. llama.cpp's converter gives all tokens one score here, and so loses the
    /// order of the merges.
    fn scores(&self, merges: &[String]) -> Vec<f32> {
        let ranks = ranks(merges);
        let rank = |text| *ranks.get(text).unwrap_or(&merges.len());
        self.tokens.iter().map(|token| -(rank(&token.text) as f32)).collect()
    }

    fn sentence_pieces(&mut self, mut scores: Vec<f32>, adds_space: bool) -> Algorithm {
        // Added tokens and unused rows have no score yet. They get the lowest one, so that no merge
        // prefers them.
        scores.resize(self.tokens.len(), scores.iter().copied().fold(0.0, f32::min));
        // llama.cpp matches user-defined tokens before it replaces spaces with `▁`, and prints them
        // unchanged. So they need real spaces.
        for token in self.tokens.iter_mut().filter(|token| token.kind == TokenType::UserDefined) {
            token.text = token.text.replace(SPACE, " ");
        }
        let known: HashSet<_> = self.tokens.iter().map(|token| token.text.as_bytes()).collect();
        let has = |byte: u8| {
            known.contains(&[byte][..]) || known.contains(format!("<0x{byte:02X}>").as_bytes())
        };
        if let Some(byte) = (0..=u8::MAX).find(|&byte| !has(byte)) {
            self.warnings.push(format!("the vocabulary has no token <0x{byte:02X}>, so llama.cpp aborts on a text that needs it"));
        }
        // transformers' LlamaTokenizer follows the setting `add_prefix_space`, whatever
        // tokenizer.json says.
        let is_llama = self.folder.tokenizer_class() == Some("LlamaTokenizer");
        let setting = self.folder.settings["add_prefix_space"].as_bool().filter(|_| is_llama);
        Algorithm::SentencePiece { scores, adds_space: setting.unwrap_or(adds_space) }
    }

    fn unigram(
        &self,
        mut scores: Vec<f32>,
        normalizer: PieceNormalizer,
    ) -> Result<Algorithm, Problem> {
        if self.special.unknown.is_none() {
            return Err("it has no unknown token, which llama.cpp's Unigram needs".into());
        }
        unigram::check(&normalizer)?;
        scores.resize(self.tokens.len(), NEVER_CHOSEN);
        Ok(Algorithm::Unigram { scores, normalizer })
    }

    /// Whether to use llama.cpp's Gemma 4 tokenizer, which another family may have borrowed. That
    /// tokenizer aborts if there is no BOS.
    fn is_gemma4(&self, architecture: &str) -> bool {
        let has = |marker: &&str| self.tokens.iter().any(|token| token.text == *marker);
        self.special.bos.is_some() && (architecture == "gemma4" || GEMMA4_MARKERS.iter().all(has))
    }

    fn gemma4(&mut self, merges: Vec<String>) -> Algorithm {
        for token in self.tokens.iter_mut() {
            if GEMMA4_MARKERS.contains(&token.text.as_str()) {
                token.kind = TokenType::UserDefined;
            }
        }
        // llama.cpp adds the BOS whatever the file says.
        self.special.adds_bos = true;
        Algorithm::Gemma4 { merges }
    }

    /// llama.cpp marks the tokens that start a word, where BERT marks those that continue one.
    fn respell_word_pieces(&mut self, prefix: &str) -> Result<(), Problem> {
        let SpecialTokens { bos, separator, unknown, .. } = *self.special;
        let needed = [("[CLS]", bos), ("[SEP]", separator), ("[UNK]", unknown)];
        if let Some((name, _)) = needed.iter().find(|(_, id)| id.is_none()) {
            return Err(format!("it has no {name} token, which llama.cpp's WordPiece needs"));
        }
        // llama.cpp puts [CLS] and [SEP] around a single text whatever these say. In a pair it ends
        // each text with the EOS, which is [SEP] too.
        self.special.adds_bos = true;
        self.special.adds_eos = true;

        let (normal, added): (Vec<_>, Vec<_>) =
            self.tokens.iter_mut().partition(|token| token.kind == TokenType::Normal);
        let added: HashSet<&str> = added.iter().map(|token| token.text.as_str()).collect();
        for Token { text, .. } in normal {
            *text = match text.strip_prefix(prefix) {
                // Without its prefix, this piece would be spelt like an added token, and llama.cpp
                // allows no duplicates. It can stay as it is, since the added token is always
                // matched first.
                Some(rest) if added.contains(rest) => continue,
                Some(rest) if !rest.is_empty() => rest.into(),
                _ => format!("{SPACE}{text}"),
            };
        }
        Ok(())
    }

    /// As in transformers' BertTokenizer, the settings in tokenizer_config.json take precedence for
    /// lowercasing and accents.
    fn word_pieces(&mut self, lowercases: bool, strips_accents: Option<bool>) -> Algorithm {
        let setting = |key: &str| self.folder.settings[key].as_bool();
        let lowercases = setting("do_lower_case").unwrap_or(lowercases);
        let strips_accents = setting("strip_accents").or(strips_accents).unwrap_or(lowercases);
        let kept = match (lowercases, strips_accents) {
            (true, true) => None,
            (true, false) => Some("accents"),
            (false, true) => Some("capitals"),
            (false, false) => Some("capitals and accents"),
        };
        if let Some(kept) = kept {
            self.warnings.push(format!(
                "the tokenizer keeps {kept}, which takes a llama.cpp that reads tokenizer.ggml.normalizer.lowercase; build 9222 and earlier ones remove them"
            ));
        }
        Algorithm::WordPiece { lowercases, strips_accents }
    }
}

/// For each token that merges make, the rank of the first merge that makes it.
fn ranks(merges: &[String]) -> HashMap<String, usize> {
    // In reverse, so that an earlier merge overwrites a later one.
    merges
        .iter()
        .enumerate()
        .rev()
        .map(|(rank, merge)| (merge.replacen(' ', "", 1), rank))
        .collect()
}
