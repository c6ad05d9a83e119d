//! The token embedding and the LM head, which are one tensor under `tie_word_embeddings`.
//!
//! An adapter may train only one of the two, or each differently. So a merge changes them
//! separately, and ties them again only if they come out equal.

use super::changes::Changes;
use super::weights::BaseWeights;
use crate::container::Fault;
use crate::container::checkpoint::json::{Json, Object};
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::model::anatomy::{is_tower, leaf_of, module_of};
use crate::model::families;

const EMBEDDINGS: [&str; 7] = [
    "embed_tokens",
    "wte",
    "word_embeddings",
    "embed_in",
    "tok_embeddings",
    "embeddings",
    "shared",
];
const TIED: &str = "tie_word_embeddings";

pub struct EmbeddingAndHead {
    pub embedding: usize,
    head: Option<usize>,
    head_bias: Option<usize>,
    tie: Tie,
    /// The number of rows of the embedding before the merge.
    rows: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tie {
    Untied,
    /// Tied, and the checkpoint stores the head too.
    Repeated,
    /// Tied. The checkpoint has no head, so the merge has added one.
    Shared,
    /// Tied in a model that would compute something else if they were untied, as T5 and BERT would
    /// in transformers.
    Inseparable,
}

impl EmbeddingAndHead {
    /// Finds the embedding and the head, or None if the adapter changes neither. If the head is
    /// tied and not stored, this adds a copy of the embedding as the head.
    pub fn find(weights: &mut BaseWeights, changes: &Changes) -> Option<Self> {
        let model = weights.anatomy.model;
        let embeddings =
            model.tensors.iter().enumerate().filter(|(_, tensor)| is_embedding(tensor));
        let (embedding, tensor) = embeddings.min_by_key(|(_, tensor)| tensor.name.len())?;
        let mut head =
            weights.find("lm_head.weight").filter(|&index| model.tensors[index].shape.len() == 2);

        let wholes =
            changes.bases.iter().chain(&changes.copies).map(|whole| whole.parameter.clone());
        let low_ranks = changes.low_ranks.iter().map(|low_rank| &low_rank.module);
        let modules = low_ranks.chain(changes.tokens.iter().map(|tokens| &tokens.module));
        let changed =
            Vec::from_iter(wholes.chain(modules.map(|module| format!("{module}.weight"))));
        let is_head =
            |name: &String| name.ends_with("lm_head.weight") || name == "embed_out.weight";
        let changes_head = changed.iter().any(is_head);
        if !changes_head && !changed.iter().any(|name| weights.find(name) == Some(embedding)) {
            return None;
        }

        let has_same_values = |head: usize| {
            let pair = tensor.matrix().zip(model.tensors[head].matrix());
            pair.is_some_and(|(embedding, head)| embedding.has_values_of(&head))
        };
        let is_encoder_decoder =
            model.config.get("is_encoder_decoder").is_some_and(|flag| *flag == true);
        let tie = match head {
            _ if !may_be_tied(model, head.is_some()) => Tie::Untied,
            // transformers unties a stored head that differs from the embedding, whatever the
            // config says.
            Some(head) if !has_same_values(head) => Tie::Untied,
            _ if is_encoder_decoder || has_class(model, &["MaskedLM"]) => Tie::Inseparable,
            Some(_) => Tie::Repeated,
            None if changes_head || has_language_head(model) => Tie::Shared,
            None => Tie::Untied,
        };
        if tie == Tie::Shared {
            head = Some(weights.add(Tensor { name: head_name(&tensor.name), ..tensor.clone() }));
        }
        let head_bias = weights.find("lm_head.bias");
        Some(Self { embedding, head, head_bias, tie, rows: tensor.shape[0] })
    }

    /// Whether the tensor's first axis is the vocabulary.
    pub fn has_token_axis(&self, index: usize) -> bool {
        [Some(self.embedding), self.head, self.head_bias].contains(&Some(index))
    }

    pub fn tied_head(&self) -> Option<usize> {
        self.head.filter(|_| self.tie != Tie::Untied)
    }

    /// If the embedding and the head are tied and only one of them is among the `changed`, copies
    /// its values to the other.
    pub fn share(&self, weights: &mut BaseWeights, changed: &[usize]) {
        let Some(head) = self.tied_head() else { return };
        let (from, to) = match (changed.contains(&self.embedding), changed.contains(&head)) {
            (true, false) => (self.embedding, head),
            (false, true) => (head, self.embedding),
            _ => return,
        };
        if let Some(values) = weights.floats(from) {
            weights.set(to, values);
        }
    }

    /// Ties the embedding and the head again if they are equal, and updates the config. `copies`
    /// are the indices of the tensors that the adapter trained in full.
    pub fn settle(
        self,
        weights: &mut BaseWeights,
        copies: &[usize],
        config: &mut Object,
    ) -> Result<(), Fault> {
        self.settle_vocabulary(weights, config)?;
        let embedding = weights.floats(self.embedding);
        let are_equal = match self.tied_head() {
            Some(head) => {
                embedding.zip(weights.floats(head)).is_some_and(|(a, b)| a.has_values_of(&b))
            }
            None => !copies.contains(&self.embedding),
        };
        match self.tie {
            Tie::Inseparable if !are_equal => {
                return Err("it unties the embedding from the head, which requant does only in a decoder; merge it with PEFT, and quantize the result".into());
            }
            Tie::Shared if are_equal => drop(weights.tensors.pop()),
            Tie::Shared | Tie::Repeated if !are_equal => {
                config.insert(TIED.into(), false.into());
                if let Some(Json::Object(text_config)) = config.get_mut("text_config") {
                    text_config.insert(TIED.into(), false.into());
                }
                // A head that the merge added is last in the list, but belongs to the embedding's
                // shard. Sorting moves it there.
                weights.tensors.sort_by_key(|tensor| tensor.shard);
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes the embedding, the head and the config agree on the size of the vocabulary. A tensor
    /// can be cut, as `resize_token_embeddings` does, but the random rows that it adds cannot be
    /// reproduced.
    fn settle_vocabulary(
        &self,
        weights: &mut BaseWeights,
        config: &mut Object,
    ) -> Result<(), Fault> {
        let members = [Some(self.embedding), self.head, self.head_bias].into_iter().flatten();
        let rows_of = |tensor: &Tensor| tensor.shape.first().copied().unwrap_or(0);
        let before = &weights.anatomy.model.tensors;
        let is_resized = |&index: &usize| {
            rows_of(&weights.tensors[index]) != before.get(index).map_or(self.rows, rows_of)
        };
        let (resized, others): (Vec<_>, Vec<_>) = members.partition(is_resized);
        let Some(&first) = resized.first() else { return Ok(()) };
        let tokens = rows_of(&weights.tensors[first]);
        for &index in resized.iter().chain(&others) {
            let tensor = &weights.tensors[index];
            let rows = rows_of(tensor);
            let cut = match weights.floats(index) {
                _ if rows == tokens => continue,
                Some(values) if rows > tokens && others.contains(&index) => {
                    match tensor.shape.len() {
                        1 => values.with_columns((0..tokens).collect()),
                        _ => values.slice(0..tokens),
                    }
                }
                _ => {
                    return Err(Fault::naming(
                        &tensor.name,
                        format!(
                            "it makes the vocabulary {tokens} tokens, but leaves '{}' with {rows}; save it with save_embedding_layers=True",
                            tensor.name
                        ),
                    ));
                }
            };
            weights.set(index, cut);
        }
        let is_nested = config.get("text_config").is_some_and(Json::is_object);
        if let Some(Json::Object(text_config)) = config.get_mut("text_config") {
            text_config.insert("vocab_size".into(), (tokens as u64).into());
        }
        if !is_nested || config.contains_key("vocab_size") {
            config.insert("vocab_size".into(), (tokens as u64).into());
        }
        Ok(())
    }
}

fn is_embedding(tensor: &Tensor) -> bool {
    tensor.shape.len() == 2
        && module_of(tensor).is_some_and(|module| EMBEDDINGS.contains(&leaf_of(module)))
        && !tensor.name.split('.').any(is_tower)
}

/// Whether the config ties the head to the embedding. transformers leaves default values out of
/// config.json, so if the family's default is unknown, a missing head counts as tied.
fn may_be_tied(model: &Checkpoint, has_head: bool) -> bool {
    let of_family = || families::of_checkpoint(model).ok()?.config(model).get::<bool>(TIED).ok()?;
    model.setting(TIED).ok().flatten().or_else(of_family).unwrap_or(!has_head)
}

/// Whether the model's class has an LM head. An embedding model's config may tie a head that its
/// class lacks.
fn has_language_head(model: &Checkpoint) -> bool {
    model.config.get("architectures").is_none_or(Json::is_null)
        || has_class(model, &["CausalLM", "LMHeadModel", "ConditionalGeneration"])
}

fn has_class(model: &Checkpoint, endings: &[&str]) -> bool {
    let classes: Vec<&str> = model.setting("architectures").ok().flatten().unwrap_or_default();
    classes.iter().any(|class| endings.iter().any(|ending| class.ends_with(ending)))
}

/// The name of the LM head's weight in a checkpoint whose embedding has this name.
fn head_name(embedding: &str) -> String {
    match embedding.strip_suffix("model.embed_tokens.weight") {
        Some(start) if start.ends_with("language_model.") => format!("{start}lm_head.weight"),
        _ if embedding.ends_with("embed_in.weight") => "embed_out.weight".into(),
        _ => "lm_head.weight".into(),
    }
}
