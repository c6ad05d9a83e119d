//! Takes a name such as `Qwen/Qwen2.5-7B-Instruct` apart, by GGUF's naming convention. This is
//! gguf-py's `get_model_id_components`.

use std::sync::LazyLock;

use regress::Regex;

/// A longer name is no repository's or folder's, and is not taken apart.
const LONGEST: usize = 255;

#[derive(Default)]
pub struct Name {
    pub owner: Option<String>,
    /// All that follows the owner.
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
    let whole = |it| Regex::with_flags(&format!("^({it})$"), "i").expect("the pattern is valid");
    [
        (Class::Version, whole(r"(v|iter)?\d+(\.\d+)*")),
        (Class::Precision, whole(r"i?q\d(_\w)*|b?fp?(16|32)")),
        (Class::Size, whole(r"(a|\d+x)?\d+([._]\d+)?[kmbt]\d?|small|mini|medium|large|x?xl")),
        (Class::Finetune, whole("chat|instruct|vision|lora")),
    ]
});

impl Name {
    /// `weights` tells a size from a context length. It is 0 if unknown.
    pub fn parse(id: &str, weights: usize) -> Self {
        if id.contains(' ') || id.len() > LONGEST {
            return Self { model: id.into(), ..Self::default() };
        }
        let (owner, model) = id.split_once('/').unwrap_or(("", id));
        let words = model.split('-').filter(|word| !word.is_empty()).enumerate();
        let mut parts: Vec<_> =
            words.map(|(index, it)| classify(it, index == 0, weights)).collect();

        // Beside a size in digits, "mini" is a word like any other.
        let has_digits = |word: &str| word.contains(|it: char| it.is_ascii_digit());
        if parts.iter().any(|(class, word)| *class == Class::Size && has_digits(word)) {
            let vague = parts.iter_mut().filter(|it| it.0 == Class::Size && !has_digits(&it.1));
            vague.for_each(|part| part.0 = Class::Other);
        }
        let is_word =
            |(class, word): &Part| *class == Class::Other && word.starts_with(char::is_alphabetic);
        let leading = parts.iter().take_while(|it| is_word(it) || it.0 == Class::Version).count();
        // Versions that end the name are the model's own, and others the base model's.
        let base_len = match leading == parts.len() {
            true => parts.iter().rposition(is_word).map_or(0, |last| last + 1),
            false => leading,
        };
        let (base, rest) = parts.split_at(base_len);
        let of = |classes: &[Class]| join(rest.iter().filter(|(class, _)| classes.contains(class)));
        let (size, version) = (of(&[Class::Size]), of(&[Class::Version]));
        let finetune = of(&[Class::Finetune, Class::Other]);
        let follows_convention = size.is_some() || finetune.is_some() || version.is_some();
        Self {
            owner: Some(owner.into()).filter(|_| !owner.is_empty() && !owner.starts_with('.')),
            model: model.into(),
            base: join(base.iter()).filter(|_| follows_convention),
            size,
            finetune,
            version,
        }
    }
}

type Part = (Class, String);

fn join<'a>(parts: impl Iterator<Item = &'a Part>) -> Option<String> {
    let mut words = Vec::new();
    for (class, word) in parts {
        // The name of a merge may repeat its size.
        if *class != Class::Size || !words.contains(&&**word) {
            words.push(&**word);
        }
    }
    Some(words.join("-")).filter(|text| !text.is_empty())
}

fn classify(word: &str, is_first: bool, weights: usize) -> Part {
    let found =
        PATTERNS.iter().find(|(_, pattern)| word.is_ascii() && pattern.find(word).is_some());
    match found.map_or(Class::Other, |(class, _)| *class) {
        Class::Size | Class::Finetune if is_first => (Class::Other, word.into()),
        Class::Size if !word.chars().all(char::is_alphabetic) => size_or_context(word, weights),
        class => (class, word.into()),
    }
}

/// Spells `1_5b` as 1.5B and BLOOM's `7b1` as 7.1B. A number far from the model's size, as in
/// `128k`, is a context length.
fn size_or_context(word: &str, weights: usize) -> Part {
    let word = word.replace('_', ".");
    let place = word.rfind(char::is_alphabetic).expect("a size has a unit");
    let (unit, tenths) = (word[place..=place].to_uppercase(), &word[place + 1..]);
    let number = [&word[..place], tenths].join(if tenths.is_empty() { "" } else { "." });
    let scale = 1000_f64.powi(" KMBT".find(&unit).expect("the pattern has these units") as i32);
    let is_far = |number: f64| (number * scale - weights as f64).abs() > weights as f64 * 7.0 / 8.0;
    if weights > 0 && number.parse().is_ok_and(is_far) {
        (Class::Finetune, number + &unit.to_lowercase())
    } else {
        (Class::Size, number + &unit)
    }
}

/// Spaces for hyphens, and capitals for words in lower case, except versions and numbers.
pub fn title(name: &str) -> String {
    let raise = |word: &str| {
        let is_version = word.starts_with('v') && classify(word, false, 0).0 == Class::Version;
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
