//! What a checkpoint is for: logits, an embedding or a score. Its config alone does not tell.

use std::mem;
use std::path::PathBuf;

use super::classifier::{self, Answers};
use super::faults::stray;
use super::qwen3_reranker::Lineage;
use super::sentence_modules::SentenceModules;
use crate::container::Fault;
use crate::container::checkpoint::{Checkpoint, Tensor};
use crate::error::terms::POOLING;
use crate::error::{Error, Result, some_of};
use crate::model::config::Config;
use crate::model::families;
use crate::model::family::Family;
use crate::model::names::bare_name;
use crate::model::pooling::Pooling;
use crate::model::role::Role;
use crate::model::structure::Classifier;
use crate::model::transformer::Transformer;
use crate::model::vocabulary;

const DENSE_ROLES: [Role; 2] = [Role::FirstDense, Role::SecondDense];

/// How the names start in the heads that encoders are pretrained with. A classifier may reuse one.
const PRETRAINING_HEADS: [&str; 5] = ["pooler.", "cls.", "lm_head.", "head.", "decoder."];
const CLASSIFIERS: [&str; 2] = ["classifier.", "score."];

/// What follows the layers of a checkpoint's model, from its class, the modules of
/// sentence-transformers, its name, and the user's choice.
#[derive(Default)]
pub struct Readout {
    pub pooling: Pooling,
    /// Whether the user or modules.json gave the pooling. A classifier that it does not use is then
    /// left out, where otherwise it would be refused.
    is_stated: bool,
    /// Whether the model is an embedder whose pooling the user has left out.
    is_unpooled_embedder: bool,
    /// For a reranker that has no classifier of its own.
    answers: Option<Answers>,
    lineage: Lineage,
    modules: SentenceModules,
    caveats: Vec<String>,
}

impl Readout {
    /// `chosen` is the user's pooling, which wins over what the folder says.
    pub fn of(checkpoint: &Checkpoint, chosen: Option<Pooling>) -> Result<Self> {
        // The importer says what is wrong with the family.
        let Ok(family) = families::of_checkpoint(checkpoint) else { return Ok(Self::default()) };
        let most_dense = DENSE_ROLES.into_iter().filter(|&role| family.has(role)).count();
        let modules = SentenceModules::read(checkpoint, most_dense)?;
        let mut readout = Self { modules, ..Self::default() };
        if chosen == Some(Pooling::None) {
            readout.leave_out_modules();
        }
        if family.classifier == Classifier::SoftmaxOfLast {
            readout.lineage = Lineage::of(checkpoint);
        }

        let classes = checkpoint.setting::<Vec<&str>>("architectures").ok().flatten();
        let classifies = classes.iter().flatten().any(|it| it.ends_with("SequenceClassification"));
        let stated = chosen.or(readout.modules.pooling);
        readout.is_stated = stated.is_some();
        readout.pooling = stated.unwrap_or_else(|| readout.infer_pooling(family, classifies));
        if readout.pooling != Pooling::Rank {
            return Ok(readout);
        }
        if family.classifier == Classifier::None {
            let rerankers = families::list(|family| family.classifier != Classifier::None);
            let problem =
                format!("llama.cpp reranks only with {rerankers}, and it is a {}", family.name);
            readout.modules.unsupported.push(problem);
            readout.pooling = Pooling::None;
            readout.is_stated = true;
        } else if family.classifier == Classifier::SoftmaxOfLast && !classifies {
            let answers = readout.modules.answers.map_or_else(|| yes_and_no(checkpoint), Ok)?;
            readout.answers = Some(answers);
        }
        Ok(readout)
    }

    /// Nothing after the layers but an LM head, whatever else the checkpoint has.
    pub(super) fn without_heads() -> Self {
        Self { is_stated: true, ..Self::default() }
    }

    /// Whether a decoder is run for its logits.
    pub fn needs_lm_head(&self) -> bool {
        self.pooling == Pooling::None && !self.is_unpooled_embedder
    }

    /// For each step of the model that llama.cpp lacks, a clause that says so.
    pub fn unsupported(&self) -> &[String] {
        &self.modules.unsupported
    }

    /// The files that were read besides the model's config and weights.
    pub fn files(&self) -> &[PathBuf] {
        &self.modules.files
    }

    /// The text that sentence-transformers puts before each input, unless it is given another.
    pub fn default_prompt(&self) -> Option<&str> {
        self.modules.default_prompt.as_deref()
    }

    /// Whether the model expects the prompt of Qwen3-Reranker, as far as anything tells.
    pub fn is_like_qwen3_reranker(&self) -> bool {
        let answers_by_default = self.answers.is_some() && self.modules.answers.is_none();
        self.lineage == Lineage::Qwen3Reranker || answers_by_default
    }

    fn leave_out_modules(&mut self) {
        let SentenceModules { names, files, pooling, .. } = mem::take(&mut self.modules);
        self.is_unpooled_embedder = pooling.is_some();
        self.modules.files = files;
        if !names.is_empty() {
            let names = some_of(&names);
            self.caveats
                .push(format!("these modules of sentence-transformers are left out: {names}"));
        }
    }

    fn infer_pooling(&mut self, family: &Family, classifies: bool) -> Pooling {
        if classifies || self.modules.answers.is_some() || self.lineage == Lineage::Qwen3Reranker {
            return Pooling::Rank;
        }
        if self.lineage == Lineage::OtherReranker {
            self.caveats.push(format!(
                "it seems to be a reranker, but does not say how it scores, so it becomes a language model; if it answers yes or no as Qwen3-Reranker does, pass {POOLING} rank"
            ));
        }
        // The mean is what sentence-transformers takes for an encoder that is not one of its own.
        if family.is_decoder() { Pooling::None } else { Pooling::Mean }
    }

    /// The checkpoint with the weights of its Dense modules, and without the heads that it does not
    /// run.
    pub(super) fn with_own_tensors(&self, checkpoint: &Checkpoint, family: &Family) -> Checkpoint {
        let mut kept_heads = Vec::new();
        if self.pooling == Pooling::Rank {
            let roles = Role::ALL.iter().filter(|role| role.is_of_classifier());
            kept_heads.extend(roles.flat_map(|&role| family.names_of(role, None)));
        }
        let is_run = |tensor: &&Tensor| {
            let name = bare_name(&tensor.name);
            let is_in = |heads: &[&str]| heads.iter().any(|head| name.starts_with(head));
            let is_spare = (!family.is_decoder() && is_in(&PRETRAINING_HEADS))
                || (self.is_stated && is_in(&CLASSIFIERS));
            !is_spare || kept_heads.iter().any(|head| name.starts_with(head))
        };
        let mut tensors: Vec<_> = checkpoint.tensors.iter().filter(is_run).cloned().collect();
        let dense_names = DENSE_ROLES.into_iter().flat_map(|role| family.names_of(role, None));
        for (weight, name) in self.modules.dense.iter().zip(dense_names) {
            tensors.push(Tensor { name: format!("{name}.weight"), ..weight.clone() });
        }
        checkpoint.with_tensors(tensors)
    }

    /// Settles a reranker's classifier, and notes where llama.cpp cannot follow.
    pub(super) fn complete(&self, model: &mut Transformer, config: &Config) -> Result<(), Fault> {
        if let Some(answers) = self.answers {
            classifier::add_from_head(model, answers)?;
        } else if self.pooling == Pooling::Rank {
            classifier::settle_own(model, config)?;
        } else if let Some(output) = model.outer.get(Role::ClassifierOutput) {
            // Such as that of a `…ForTokenClassification`, which llama.cpp would never run.
            return Err(stray(&output.name));
        }

        let mut unsupported = self.modules.unsupported.clone();
        if let Some(dense) = model.outer.get(Role::FirstDense)
            && !model.outer.has(Role::SecondDense)
            && dense.weights.rows != model.width()
        {
            unsupported.push("its Dense module changes the length of an embedding, which in llama.cpp stays hidden_size".into());
        }
        let with_way_out = |problem| {
            format!(
                "{problem}; {POOLING} none converts only the transformer, with an output for each token"
            )
        };
        let hyperparameters = &mut model.hyperparameters;
        hyperparameters.conversion_obstacles.extend(unsupported.into_iter().map(with_way_out));
        hyperparameters.caveats.extend(self.caveats.iter().cloned());
        if self.modules.skips_prompt && self.pooling == Pooling::Mean {
            let caveat = "its mean leaves out the tokens of a prompt (include_prompt), and llama.cpp's takes all tokens";
            hyperparameters.caveats.push(caveat.into());
        }
        Ok(())
    }
}

fn yes_and_no(checkpoint: &Checkpoint) -> Result<Answers> {
    match vocabulary::ids_of(checkpoint, ["yes", "no"])? {
        [Some(yes), Some(no)] => Ok(Answers { yes, no: Some(no) }),
        _ => Err(Error::input(
            &checkpoint.path,
            format!(
                "its vocabulary lacks the token 'yes' or 'no', by which Qwen3-Reranker scores; {POOLING} none converts it as a language model"
            ),
        )),
    }
}
