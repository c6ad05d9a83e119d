//! Recognizes Qwen3-Reranker and its fine-tunes. Their config and tensors are those of a plain
//! language model, so only their names and their model card tell.

use crate::container::checkpoint::{Checkpoint, check_is_inside};
use crate::io::{hub_cache, read_text_start};
use crate::model::card::{self, Card};

const NAME: &str = "qwen3-reranker";

/// How much of a model card is searched for its title.
const CARD_START: usize = 64 << 10;

/// What a model's names and its card suggest.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Lineage {
    #[default]
    Unknown,
    /// A reranker, but its prompt and its answers may be any.
    OtherReranker,
    /// It answers yes or no to the prompt of Qwen3-Reranker.
    Qwen3Reranker,
}

impl Lineage {
    /// A card that cannot be read says nothing here. The conversion warns of it.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let mut names = vec![checkpoint.base_name().to_string_lossy().into_owned()];
        names.extend(hub_cache::repository_of(&checkpoint.path));
        names.extend(checkpoint.setting::<&str>("_name_or_path").ok().flatten().map(last_part));
        let mut is_for_ranking = false;
        if let Some(folder) = &checkpoint.folder
            && let file = folder.join(card::FILE)
            && check_is_inside(folder, &file).is_ok()
        {
            let card = Card::read(&file).unwrap_or_default();
            names.extend(card.first(&["base_model", "base_models"]));
            is_for_ranking = card.text("pipeline_tag").as_deref() == Some("text-ranking");
            let text =
                read_text_start(&file, CARD_START).map(|start| start.text).unwrap_or_default();
            names.extend(text.lines().find_map(|line| line.strip_prefix("# ")).map(Into::into));
        }

        let has_name_with = |part| names.iter().any(|name| name.to_lowercase().contains(part));
        if has_name_with(NAME) {
            Self::Qwen3Reranker
        } else if is_for_ranking || has_name_with("rerank") {
            Self::OtherReranker
        } else {
            Self::Unknown
        }
    }
}

/// The folders above a model say nothing about it.
fn last_part(path: &str) -> String {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default().into()
}
