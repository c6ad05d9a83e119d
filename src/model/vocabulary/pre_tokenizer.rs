//! The rules that cut a text into words before byte pairs are merged. A GGUF file gives only a
//! rule's name, and llama.cpp has the rest in `llama-vocab.cpp`.

use serde_json::Value;

#[derive(Clone)]
pub struct PreTokenizer {
    /// The values of `tokenizer.ggml.pre` that mean this rule. requant writes the first.
    pub names: &'static [&'static str],
    /// The regexes that split a text. Each is applied to the pieces that the one before it gave.
    pub patterns: Vec<String>,
    /// BPE's `ignore_merges`: a word that is a token is taken whole.
    pub ignores_merges: bool,
    /// The default of `tokenizer.ggml.add_bos_token`.
    pub adds_bos: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const BLOOM: &str = r" ?[^(\s|[.,!?…。，、।۔،])]+";
const DIGIT: &str = r"\p{N}";
const DIGITS: &str = r"\p{N}+";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// The regex for the one optional character, such as a space, before a word's letters.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const CASED_WORD: &str = r"\s?[\p{Lu}\p{Ll}\p{Lt}]+";
/// A shorter spelling of `cl100k_base`, which LFM2.5 has. It matches exactly the same words.
const SHORT_CL100K: &str = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s";

/// GPT-4's `cl100k_base`, and the rules that differ from it only in their digits.
fn cl100k(digits: &str) -> String {
    format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}")
}

/// GPT-4o's `o200k_base` and its kin, in which a capital starts a word.
fn o200k(ending: &str, digits: &str) -> String {
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let words = format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}");
    format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")
}

/// Kimi's rule, which is like `o200k_base` but keeps Han characters apart from other letters.
fn kimi() -> String {
    const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let words =
        format!("{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?");
    format!(r"[\p{{Han}}]+|{words}|{THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}")
}

impl PreTokenizer {
    fn all() -> impl Iterator<Item = Self> {
        const LINE_END: &str = r"[\r\n]";
        const CJK: &str = "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+";
        const HAN_OR_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
        const PUNCTUATION: &str = "\\s?[!-/:-~！-／：-～‘-‟\u{3000}-。]+";
        const ASCII_MARK: &str = r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"##;
        let deepseek2 = |digits| [LINE_END, CASED_WORD, PUNCTUATION, r"\s+$", CJK, digits];
        let deepseek3 = format!(
            r"{ASCII_MARK}[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}"
        );
        let qwen35 = format!(
            r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
        );
        let rule = |names, patterns: &[&str]| Self {
            names,
            patterns: patterns.iter().map(|pattern| pattern.to_string()).collect(),
            ignores_merges: false,
            adds_bos: false,
        };
        let like_llama3 = |rule| Self { ignores_merges: true, adds_bos: true, ..rule };
        [
            rule(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, "[0-9][0-9][0-9]"]),
            rule(&["gpt-2", "olmo", "mpt", "phi-2"], &[GPT2]),
            rule(&["smollm", "starcoder", "refact", "command-r"], &[DIGIT, GPT2]),
            rule(&["bloom"], &[BLOOM]),
            rule(&["qwen2", "deepseek-r1-qwen", "stablelm2"], &[&cl100k(DIGIT)]),
            rule(&["qwen35"], &[&qwen35]),
            like_llama3(rule(
                &["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "pixtral"],
                &[&cl100k(THREE_DIGITS)],
            )),
            rule(&["dbrx", "smaug-bpe", "glm4", "chatglm-bpe"], &[&cl100k(THREE_DIGITS)]),
            rule(
                &["gpt-4o", "llama4", "minimax-m2"],
                &[&o200k(&format!("{CONTRACTION}?"), THREE_DIGITS)],
            ),
            like_llama3(rule(&["tekken"], &[&o200k("", DIGIT)])),
            rule(&["kimi-k2"], &[&kimi()]),
            rule(&["deepseek-llm"], &deepseek2(DIGITS)),
            // DeepSeek V2 has no token of several digits, so it does not matter how they are split.
            rule(&["deepseek-llm"], &deepseek2(DIGIT)),
            rule(&["deepseek-coder"], &[LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT]),
            rule(&["deepseek-v3"], &[THREE_DIGITS, HAN_OR_KANA, &deepseek3]),
        ]
        .into_iter()
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|rule| rule.names.contains(&name))
    }

    /// Finds the rule whose regexes match the `pre_tokenizer` of a tokenizer.json, preferring one
    /// with the same `ignores_merges`. llama.cpp's converter uses a hash of some token ids instead,
    /// and so fails on any new vocabulary.
    pub fn recognize(pre_tokenizer: &Value, ignores_merges: bool) -> Option<Self> {
        let steps = steps_of(pre_tokenizer);
        let (last, splits) = steps.split_last()?;
        if last["type"] != "ByteLevel" || last["add_prefix_space"] != false {
            return None;
        }
        let mut patterns =
            splits.iter().map(|step| pattern_of(step)).collect::<Option<Vec<_>>>()?;
        if last["use_regex"] != false {
            patterns.push(GPT2.into());
        }
        let alike = Self::all().filter(|rule| rule.patterns == patterns);
        alike.min_by_key(|rule| rule.ignores_merges != ignores_merges)
    }
}

/// Returns the regex by which one step of a pre-tokenizer splits, in the spelling of the constants
/// above.
fn pattern_of(step: &Value) -> Option<String> {
    if step["type"] == "Digits" {
        return Some(if step["individual_digits"] == true { DIGIT } else { DIGITS }.into());
    }
    let pattern = step["pattern"]["Regex"].as_str()?.replace('\r', r"\r").replace('\n', r"\n");
    let pattern = if pattern == SHORT_CL100K { cl100k(THREE_DIGITS) } else { pattern };
    // A file converted from tiktoken says to remove the text between matches. Its regex matches
    // everything, so that equals isolating the matches.
    let keeps_matches = step["behavior"] == "Removed" && step["invert"] == true;
    let matches_all = pattern.ends_with(SPACES) && pattern.contains(LEAD);
    // DeepSeek's regex spells out the upper- and lower-case letters as a long list of ranges.
    let is_cased_word =
        pattern.starts_with(r"\s?[A-Za-zµÀ-ÖØ-ö") && pattern.ends_with("\u{1e943}]+");
    let isolates = step["behavior"] == "Isolated" || (keeps_matches && matches_all);
    isolates.then(|| if is_cased_word { CASED_WORD.into() } else { pattern })
}

/// A normalizer, pre-tokenizer or post-processor as a flat list, with every `Sequence` opened.
pub fn steps_of(stage: &Value) -> Vec<&Value> {
    let members = ["normalizers", "pretokenizers", "processors"].map(|key| stage[key].as_array());
    match members.into_iter().flatten().next() {
        Some(members) => members.iter().flat_map(steps_of).collect(),
        None => Vec::from_iter(stage.is_object().then_some(stage)),
    }
}
