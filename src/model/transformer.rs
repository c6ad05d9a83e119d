//! A whole model.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::PathBuf;

use super::family::Family;
use super::hyperparameters::{Hyperparameters, RopeScaling};
use super::module::{Module, Modules};
use super::pooling::Pooling;
use super::purpose::Purpose;
use super::role::Role;
use super::structure::{
    AttentionMask, Classifier, EmbeddingScale, LogitScale, NormPlacement, ScoreScale,
};
use crate::backend::fake_quant::FakeQuant;

/// A transformer whose tensors are known to fit each other.
pub struct Transformer {
    /// The file or the folder, for messages.
    pub path: PathBuf,
    pub family: &'static Family,
    pub hyperparameters: Hyperparameters,
    /// The modules before and after the layers, such as the embedding and the LM head.
    pub outer: Modules,
    pub layers: Vec<Modules>,
    /// How modules quantize their input, by name. It is empty except in a quantized model that is
    /// being compared with its source.
    pub fake_quants: HashMap<String, FakeQuant>,
}

impl Transformer {
    pub fn embedding(&self) -> &Module {
        &self.outer[Role::Embedding]
    }

    /// The length of a token's hidden state: `hidden_size`, or llama.cpp's `n_embd`.
    pub fn width(&self) -> usize {
        self.embedding().weights.columns
    }

    /// The module that gives the logits, which is the embedding if the two are tied.
    pub fn head(&self) -> &Module {
        self.outer.get(Role::Output).unwrap_or(self.embedding())
    }

    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        [&self.outer].into_iter().chain(&self.layers).flat_map(Modules::iter)
    }

    pub fn modules_mut(&mut self) -> impl Iterator<Item = &mut Module> {
        self.layers.iter_mut().chain([&mut self.outer]).flat_map(Modules::iter_mut)
    }

    /// Whether each token sees only itself and earlier ones.
    pub fn is_causal(&self) -> bool {
        self.hyperparameters.mask == AttentionMask::Causal
    }

    /// The first module of this role, in any layer.
    pub fn find(&self, role: Role) -> Option<&Module> {
        self.modules().find(|module| module.role == role)
    }

    /// Whether the FFN reads the layer's input, and so does not see what attention has added.
    pub fn has_parallel_residual(&self) -> bool {
        match self.family.norm_placement {
            NormPlacement::Parallel => true,
            NormPlacement::PreOrParallel => self.hyperparameters.use_parallel_residual,
            _ => false,
        }
    }

    pub fn purpose(&self) -> Purpose {
        match self.hyperparameters.pooling {
            Pooling::Rank => Purpose::Reranking,
            Pooling::None if self.is_causal() => Purpose::Generating,
            _ => Purpose::Embedding,
        }
    }

    /// Which tokens an embedder or a reranker pools: `Mean`, `Cls` or `Last`. An encoder that leaves
    /// the pooling to its caller is taken to use the mean.
    pub fn pooled_tokens(&self) -> Pooling {
        match (self.hyperparameters.pooling, self.family.classifier) {
            (Pooling::Rank, Classifier::TanhOfFirst) => Pooling::Cls,
            (Pooling::Rank, Classifier::SoftmaxOfLast) => Pooling::Last,
            (Pooling::Rank | Pooling::None, _) => Pooling::Mean,
            (stated, _) => stated,
        }
    }

    /// The linear modules that follow the pooling, in their order.
    pub fn modules_after_pooling(&self) -> impl Iterator<Item = &Module> {
        let roles = match self.purpose() {
            Purpose::Reranking => [Role::ClassifierDense, Role::ClassifierOutput],
            _ => [Role::FirstDense, Role::SecondDense],
        };
        roles.into_iter().filter_map(|role| self.outer.get(role))
    }

    /// The factor on the embedding.
    pub fn embedding_scale(&self) -> f32 {
        match self.family.scaling.embedding {
            EmbeddingScale::One => 1.0,
            EmbeddingScale::SqrtWidth => (self.width() as f32).sqrt(),
            EmbeddingScale::Stated => self.hyperparameters.scales.embedding.unwrap_or(1.0),
        }
    }

    /// The factor on Q Kᵀ.
    pub fn score_scale(&self) -> f32 {
        let heads = self.hyperparameters.heads();
        let dimension = match self.family.scaling.scores {
            ScoreScale::One => 1.0,
            ScoreScale::HeadDimExceptAt { layers } if layers == self.layers.len() => {
                self.width() as f32 / heads.queries as f32
            }
            _ => heads.len as f32,
        };
        let mscale = match self.hyperparameters.rope.as_ref().map(|rope| &rope.scaling) {
            Some(RopeScaling::Yarn(yarn)) if self.hyperparameters.latent.is_some() => {
                yarn.mscale(yarn.mscale_all_dim) as f32
            }
            _ => 1.0,
        };
        let scales = &self.hyperparameters.scales;
        let scale = scales.scores.unwrap_or(mscale * mscale / dimension.sqrt());
        scale * scales.score_correction.unwrap_or(1.0)
    }

    /// The factor on what attention and the FFN add to the residual stream.
    pub fn residual_scale(&self) -> f32 {
        self.hyperparameters.scales.residual.unwrap_or(1.0)
    }

    /// The factor on the logits.
    pub fn logit_scale(&self) -> f32 {
        let stated = self.hyperparameters.scales.logits.unwrap_or(1.0);
        match self.family.scaling.logits {
            LogitScale::One => 1.0,
            LogitScale::StatedDivisor => stated.recip(),
            LogitScale::StatedFactor => stated,
        }
    }
}

/// Hashes everything that the model's output depends on.
impl Hash for Transformer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        format!("{} {:?}", self.family.name, self.hyperparameters).hash(state);
        for module in self.modules() {
            module.hash(state);
        }
    }
}
