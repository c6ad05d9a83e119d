//! `requant types`.

use requant::{Data, TypeInfo};
use serde_json::json;

use super::Failure;
use super::arguments::Common;
use super::terminal::Column::{Left, Right};
use super::terminal::{print_json, print_lines, table};

const WIDTH: usize = 80;

struct Section {
    /// The names that `requant types` accepts for the container. The first is the library's.
    names: &'static [&'static str],
    title: &'static str,
    advice: &'static str,
}

const SECTIONS: [Section; 3] = [
    Section {
        names: &["gguf"],
        title: "GGUF, for llama.cpp and Ollama. Bits per weight are the mean for Llama 3 8B.",
        advice: "Which to pick: start with Q4_K_M. Take Q5_K_M or Q6_K if memory allows, and Q8_0 \
                 for almost no loss. To go smaller, take IQ4_XS, IQ3_M or IQ2_M with an imatrix \
                 from `requant calibrate`, or auto with a --target-size.",
    },
    Section {
        names: &["onnx"],
        title: "ONNX, for ONNX Runtime. Bits are per quantized weight.",
        advice: "Which to pick: int4 for a language model, with --accuracy-level 4 for speed on a \
                 CPU. Take int8 if that loses too much, and int8-dynamic for a small encoder such \
                 as BERT. No type speeds up convolutions. For transformers.js, web writes all \
                 its files.",
    },
    Section {
        names: &["safetensors", "checkpoint", "checkpoints"],
        title: "Checkpoints, with the programs that load each. Bits are per quantized weight.",
        advice: "Which to pick: W4A16 to save memory, or for a better model W4A16_GPTQ with \
                 --calibration. FP8_DYNAMIC for speed on a GPU that has FP8, and nf4 for QLoRA.",
    },
];

/// `word` is a type or a container.
pub fn run(word: Option<&str>, common: &Common) -> Result<(), Failure> {
    let is_word = |name: &&str| word.is_some_and(|word| word.eq_ignore_ascii_case(name));
    let only = SECTIONS.iter().find(|section| section.names.iter().any(is_word));
    let name = word.filter(|_| only.is_none());
    let mut types = requant::types(name)?;
    types.retain(|info| only.is_none_or(|section| section.holds(info)));
    if common.json {
        return print_json(&json!({ "types": types }));
    }

    let mut paragraphs = Vec::new();
    for section in SECTIONS.iter().filter(|section| types.iter().any(|it| section.holds(it))) {
        paragraphs.push(wrap(section.title, WIDTH));
        paragraphs.push(list(types.iter().filter(|it| section.holds(it))));
        paragraphs.extend(name.is_none().then(|| wrap(section.advice, WIDTH)));
    }
    let refused = types.iter().filter(|info| info.containers.is_empty());
    let refused: Vec<_> = refused.flat_map(|info| wrap(&info.description, WIDTH)).collect();
    paragraphs.extend((!refused.is_empty()).then_some(refused));
    if word.is_none() {
        paragraphs.push(vec![
            "`requant types gguf`, `onnx` or `safetensors` lists one container.".into(),
        ]);
    }
    print_lines(&paragraphs.join(&String::new()))
}

impl Section {
    fn holds(&self, info: &TypeInfo) -> bool {
        info.containers.contains(&self.names[0])
    }
}

fn list<'a>(types: impl Iterator<Item = &'a TypeInfo> + Clone) -> Vec<String> {
    let name_width = types.clone().map(|info| info.name.len()).fold("type".len(), usize::max);
    let room = WIDTH - name_width - "  32.00  ".len();
    let rows = types.flat_map(|info| {
        let bits = info.typical_bits_per_weight.or(info.bits_per_weight);
        let mut start = Some([info.name.clone(), bits.map_or("-".into(), |it| format!("{it:.2}"))]);
        wrap(&explain(info), room).into_iter().map(move |line| {
            let [name, bits] = start.take().unwrap_or_default();
            [name, bits, line]
        })
    });
    table([Left("type"), Right("bits"), Left("meaning")], rows)
}

fn explain(info: &TypeInfo) -> String {
    let needs = match info.scheme.data() {
        _ if info.needs_imatrix => Some("needs --imatrix"),
        Data::MeanSquares => Some("needs --imatrix or --calibration"),
        Data::None => None,
        // An ONNX type takes its activation scales from the input model.
        _ if info.containers == ["onnx"] => None,
        _ => Some("needs --calibration"),
    };
    let has_other_layout = info.layouts.iter().any(|&layout| layout != "compressed-tensors");
    let layouts = has_other_layout.then(|| format!("layout {}", info.layouts.join(" or ")));
    let loaders = (!info.loaders.is_empty()).then(|| format!("for {}", info.loaders.join(", ")));
    let aliases = (!info.aliases.is_empty()).then(|| format!("also {}", info.aliases.join(", ")));
    let parts = [Some(info.description.clone()), needs.map(Into::into), layouts, loaders, aliases];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| line.len() + 1 + word.len() <= width) {
            Some(line) => *line += &format!(" {word}"),
            None => lines.push(word.into()),
        }
    }
    lines
}
