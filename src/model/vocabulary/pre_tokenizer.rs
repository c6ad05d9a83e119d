//! The rules that cut a text into words before byte pairs are merged. A GGUF file gives only a
//! rule's name, and llama.cpp has the rest in `llama-vocab.cpp`.

use serde_json::Value;

#[derive(Clone)]
pub struct PreTokenizer {
    /// Values of `tokenizer.ggml.pre`. The first is the one that is written.
    pub names: &'static [&'static str],
    /// Each cuts what the one before has left.
    pub patterns: Vec<String>,
    /// A word that is a token is taken whole.
    pub ignores_merges: bool,
    /// What holds if the file does not say.
    pub adds_bos: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";

impl PreTokenizer {
    fn all() -> impl Iterator<Item = Self> {
        const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        let gpt4 = |digits| {
            format!(
                r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
            )
        };
        let words = format!("{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*");
        let tekken = format!(r"{words}|{DIGIT}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}");
        let rule = |names, patterns: &[&str], is_like_llama3| Self {
            names,
            patterns: patterns.iter().map(|it| it.to_string()).collect(),
            ignores_merges: is_like_llama3,
            adds_bos: is_like_llama3,
        };
        [
            rule(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"], false),
            rule(&["gpt-2"], &[GPT2], false),
            rule(&["smollm", "starcoder", "refact"], &[DIGIT, GPT2], false),
            rule(&["qwen2", "deepseek-r1-qwen"], &[&gpt4(DIGIT)], false),
            rule(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[&gpt4(r"\p{N}{1,3}")], true),
            rule(&["smaug-bpe", "dbrx"], &[&gpt4(r"\p{N}{1,3}")], false),
            rule(&["tekken"], &[&tekken], true),
        ]
        .into_iter()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|rule| rule.names.contains(&name))
    }

    /// The rule that the `pre_tokenizer` of a tokenizer.json spells out. llama.cpp's converter goes
    /// by a hash of some token ids instead, and so fails on any new vocabulary.
    pub fn recognize(pre_tokenizer: &Value, ignores_merges: bool) -> Option<Self> {
        let steps = steps_of(pre_tokenizer);
        let (last, _) = steps.split_last()?;
        if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
            return None;
        }
        let mut patterns = Vec::new();
        for step in steps {
            match step["type"].as_str()? {
                "ByteLevel" => patterns.extend((step["use_regex"] != false).then_some(GPT2)),
                "Digits" if step["individual_digits"] == true => patterns.push(DIGIT),
                "Split" if step["behavior"] == "Isolated" => {
                    patterns.push(step["pattern"]["Regex"].as_str()?);
                }
                _ => return None,
            }
        }
        Self::all().find(|rule| rule.patterns == patterns && rule.ignores_merges == ignores_merges)
    }
}

/// A normalizer, pre-tokenizer or post-processor as a flat list, with every `Sequence` opened.
pub fn steps_of(stage: &Value) -> Vec<&Value> {
    let members = ["normalizers", "pretokenizers", "processors"].map(|key| stage[key].as_array());
    match members.into_iter().flatten().next() {
        Some(members) => members.iter().flat_map(steps_of).collect(),
        None => Vec::from_iter(stage.is_object().then_some(stage)),
    }
}
