//! What the names of tensors have in common, in every container.

/// A name taken apart at its first number, which is the layer in every naming scheme.
#[derive(Clone, Copy)]
pub struct LayerName<'a> {
    /// The part of the name before the number, such as `blk` or `model.layers`.
    pub stack: &'a str,
    pub index: usize,
    /// The part of the name after the number, such as `attn_q.weight`.
    pub rest: &'a str,
}

impl<'a> LayerName<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let mut start = 0;
        name.split('.').find_map(|part| {
            let stack = &name[..start.max(1) - 1];
            start += part.len() + 1;
            Some(Self { stack, index: part.parse().ok()?, rest: name.get(start..).unwrap_or("") })
        })
    }

    /// The N in llama.cpp's `blk.N.`.
    pub fn in_gguf(name: &str) -> Option<usize> {
        LayerName::of(name).filter(|it| it.stack == "blk" && !it.rest.is_empty()).map(|it| it.index)
    }
}

/// A checkpoint's name without the wrappers at its start, which depend on the class that saved it.
pub fn bare_name<'a>(name: &'a str) -> &'a str {
    const WRAPPERS: &[&str] = &[
        "base_model.",
        "model.",
        "backbone.",
        "language_model.",
        "text_model.",
        "transformer.",
        "gpt_neox.",
        "bert.",
        "roberta.",
        "nomic_bert.",
    ];
    let unwrap = |name: &&'a str| WRAPPERS.iter().find_map(|it| name.strip_prefix(it));
    std::iter::successors(Some(name), unwrap).last().unwrap_or(name)
}

pub fn bias_of(weight: &str) -> String {
    format!("{}.bias", weight.rsplit_once('.').map_or(weight, |(module, _)| module))
}
