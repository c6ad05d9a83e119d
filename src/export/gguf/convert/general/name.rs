//! Takes a name such as `Qwen/Qwen2.5-7B-Instruct` apart, by GGUF's naming convention. This is
//! gguf-py's `get_model_id_components`.

use std::sync::LazyLock;

use regress::Regex;

/// A name longer than this cannot be a repository's or a folder's, and is not parsed.
const LONGEST: usize = 255;

#[derive(Default)]
pub struct ModelName {
    pub owner: Option<String>,
    /// The name without the owner, such as `Qwen2.5-7B-Instruct`.
    pub model: String,
    pub base: Option<String>,
    pub size: Option<String>,
    pub finetune: Option<String>,
    pub version: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Version,
    Precision,
    Size,
    Finetune,
    Other,
}

static PATTERNS: LazyLock<[(Class, Regex); 4]> = LazyLock::new(|| {
    let whole =
        |pattern| Regex::with_flags(&format!("^({pattern})$"), "i").expect("the pattern is valid");
    [
        (Class::Version, whole(r"(v|iter)?\d+(\.\d+)*")),
        (Class::Precision, whole(r"i?q\d(_\w)*|b?fp?(16|32)")),
        (Class::Size, whole(r"(a|\d+x)?\d+([._]\d+)?[kmbt]\d?|small|mini|medium|large|x?xl")),
        (Class::Finetune, whole("chat|instruct|vision|lora")),
    ]
});

/// What lies between two hyphens of a name.
struct Word {
    class: Class,
    text: String,
}

impl ModelName {
    /// `weights` is the model's parameter count, or 0 if that is unknown. It tells whether a number
    /// in the name is a size or a context length.
    pub fn parse(id: &str, weights: usize) -> Self {
        if id.contains(' ') || id.len() > LONGEST {
            return Self { model: id.into(), ..Self::default() };
        }
        let (owner, model) = id.split_once('/').unwrap_or(("", id));
        let words = words_of(model, weights);
        let (base, rest) = words.split_at(base_len(&words));
        let of = |classes: &[Class]| join(rest.iter().filter(|word| classes.contains(&word.class)));
        let size = of(&[Class::Size]);
        let version = of(&[Class::Version]);
        let finetune = of(&[Class::Finetune, Class::Other]);
        let follows_convention = size.is_some() || finetune.is_some() || version.is_some();
        let has_owner = !owner.is_empty() && !owner.starts_with('.');
        Self {
            owner: has_owner.then(|| owner.into()),
            model: model.into(),
            base: if follows_convention { join(base.iter()) } else { None },
            size,
            finetune,
            version,
        }
    }
}

fn words_of(model: &str, weights: usize) -> Vec<Word> {
    let texts = model.split('-').filter(|text| !text.is_empty()).enumerate();
    let mut words: Vec<_> =
        texts.map(|(index, text)| classify(text, index == 0, weights)).collect();
    // If the name has a size in digits, a word such as "mini" is not taken as a size too.
    let has_digits = |word: &Word| word.text.bytes().any(|byte| byte.is_ascii_digit());
    if words.iter().any(|word| word.class == Class::Size && has_digits(word)) {
        for word in &mut words {
            if word.class == Class::Size && !has_digits(word) {
                word.class = Class::Other;
            }
        }
    }
    words
}

/// How many words at the start are the base model's name: plain words and versions, but not the
/// versions at the very end of the name, which are the model's own.
fn base_len(words: &[Word]) -> usize {
    let is_plain =
        |word: &Word| word.class == Class::Other && word.text.starts_with(char::is_alphabetic);
    let leading =
        words.iter().take_while(|word| is_plain(word) || word.class == Class::Version).count();
    if leading < words.len() {
        return leading;
    }
    words.iter().rposition(is_plain).map_or(0, |last| last + 1)
}

fn join<'a>(words: impl Iterator<Item = &'a Word>) -> Option<String> {
    let mut texts: Vec<&str> = Vec::new();
    for Word { class, text } in words {
        // The name of a merged model may repeat its size, which is kept only once.
        if *class != Class::Size || !texts.contains(&text.as_str()) {
            texts.push(text);
        }
    }
    Some(texts.join("-")).filter(|joined| !joined.is_empty())
}

fn class_of(text: &str) -> Class {
    let found = PATTERNS.iter().find(|(_, regex)| text.is_ascii() && regex.find(text).is_some());
    found.map_or(Class::Other, |&(class, _)| class)
}

fn classify(text: &str, is_first: bool, weights: usize) -> Word {
    match class_of(text) {
        Class::Size | Class::Finetune if is_first => {
            Word { class: Class::Other, text: text.into() }
        }
        Class::Size if !text.chars().all(char::is_alphabetic) => size_or_context(text, weights),
        class => Word { class, text: text.into() },
    }
}

/// Spells `1_5b` as 1.5B and BLOOM's `7b1` as 7.1B. A number far from the model's size, as in
/// `128k`, is a context length.
fn size_or_context(text: &str, weights: usize) -> Word {
    let text = text.replace('_', ".");
    let unit_at = text.rfind(char::is_alphabetic).expect("a size has a unit");
    let unit = text[unit_at..=unit_at].to_uppercase();
    let number = match &text[unit_at + 1..] {
        "" => text[..unit_at].to_string(),
        tenths => format!("{}.{tenths}", &text[..unit_at]),
    };
    let scale = match unit.as_str() {
        "K" => 1e3,
        "M" => 1e6,
        "B" => 1e9,
        _ => 1e12,
    };
    let is_far = |number: f64| (number * scale - weights as f64).abs() > weights as f64 * 7.0 / 8.0;
    if weights > 0 && number.parse().is_ok_and(is_far) {
        Word { class: Class::Finetune, text: number + &unit.to_lowercase() }
    } else {
        Word { class: Class::Size, text: number + &unit }
    }
}

/// Turns a name into a title: hyphens become spaces, and lower-case words get a capital, except
/// versions and numbers.
pub fn title(name: &str) -> String {
    let raise = |word: &str| {
        let is_version = word.starts_with('v') && class_of(word) == Class::Version;
        let is_number = word.starts_with(|it: char| it.is_ascii_digit());
        if is_version || is_number || word.contains(char::is_uppercase) {
            return word.into();
        }
        let runs = word.split_inclusive(|it: char| !it.is_alphabetic());
        let capitalize = |run: &str| {
            let (first, rest) = run.split_at(run.ceil_char_boundary(1));
            first.to_uppercase() + rest
        };
        runs.map(capitalize).collect()
    };
    name.replace('-', " ").split_whitespace().map(raise).collect::<Vec<String>>().join(" ")
}
