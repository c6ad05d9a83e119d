//! Which modules a layer has, and the shape of each.

use std::collections::HashMap;

use super::faults::misfit;
use crate::container::Fault;
use crate::model::family::Family;
use crate::model::hyperparameters::{Arrangement, DeltaHeads, Hyperparameters, Latent, Mixer};
use crate::model::module::Module;
use crate::model::names::bias_of;
use crate::model::role::{Part, Role, Usage};
use crate::model::structure::{AttentionKind, NormPlacement, QkNorm};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Required,
    Optional,
    Absent,
}

/// Tells whether a layer must, may or must not have the module of a role that the family has.
pub fn presence(
    family: &Family,
    model: &Hyperparameters,
    role: Role,
    layer: Option<usize>,
) -> Presence {
    use Role::*;
    let shape = model.layers[layer.unwrap_or(0)];
    let has_part = match role.part() {
        Part::Outer | Part::EveryLayer => true,
        Part::Attention => shape.mixer.is_attention(),
        Part::DeltaNet => shape.mixer == Mixer::DeltaNet,
        Part::ShortConv => shape.mixer == Mixer::ShortConv,
        Part::Mamba2 => shape.mixer == Mixer::Mamba2,
        Part::Dense => shape.is_dense,
        Part::Experts => shape.has_experts,
        Part::Mtp => shape.is_mtp,
    };
    let has_query_latent = model.latent.is_some_and(|latent| latent.query_rank > 0);
    let has_role = match role {
        Query => !has_query_latent,
        QueryA | QueryANorm | QueryB => has_query_latent,
        QueryNorm | KeyNorm => match family.qk_norm {
            QkNorm::PerHeadWithOwnGains { min_layers } => {
                model.use_qk_norm.unwrap_or(model.layers.len() >= min_layers)
            }
            _ => true,
        },
        KvB => model.arrangement == Arrangement::Checkpoint,
        KeyB | ValueB => model.arrangement == Arrangement::Gguf,
        AttentionNorm => family.norm_placement != NormPlacement::PreExceptFirst || layer != Some(0),
        LatentDown | LatentUp => model.expert_latent_width.is_some(),
        Value => !shape.keys_are_values,
        PerLayerEmbedding | PerLayerInput | PerLayerInputNorm | PerLayerGate | PerLayerOutput
        | PerLayerOutputNorm => model.per_layer_width > 0,
        _ => true,
    };
    if !has_part || !has_role {
        return Presence::Absent;
    }
    match role {
        Output | FirstDense | SecondDense => Presence::Optional,
        // llama.cpp runs whichever of these a file has.
        ClassifierDense | ClassifierNorm | ClassifierOutput => Presence::Optional,
        // Some checkpoints keep these tensors even in the layers that reuse another layer's K and
        // V.
        Key | Value | KeyNorm if shape.shares_kv => Presence::Optional,
        QueryNorm | KeyNorm if family.qk_norm == QkNorm::PerHeadIfStored => Presence::Optional,
        _ => Presence::Required,
    }
}

/// One dimension of an expected shape. Either the hyperparameters give it, or the first tensor that
/// has it sets it for the rest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Len {
    Exactly(usize),
    Width,
    Vocabulary,
    Context,
    TokenTypeCount,
    /// The length of an embedding between two Dense modules.
    Projection,
    LabelCount,
    /// The width of a dense FFN, which may differ from layer to layer.
    DenseFfn(Option<usize>),
    ExpertCount,
    ExpertFfn,
    SharedFfn,
    Kernel,
}

struct Shape {
    /// How many matrices the module stacks.
    count: Len,
    /// The rows of each matrix. For a fused gate and up, it is the rows of the gate alone.
    rows: Len,
    columns: Len,
}

/// The dimensions that the tensors checked so far have set.
pub struct Sizes<'a> {
    family: &'a Family,
    model: &'a Hyperparameters,
    settled: HashMap<Len, usize>,
}

impl<'a> Sizes<'a> {
    pub fn new(family: &'a Family, model: &'a Hyperparameters) -> Self {
        Self { family, model, settled: HashMap::new() }
    }

    pub fn check(&mut self, module: &Module) -> Result<(), Fault> {
        let Module { role, name, weights, stacked, bias, .. } = module;
        let shape = self.shape_of(module);
        let count = stacked.unwrap_or(1).max(1);
        let fused = if matches!(role, Role::GateUp | Role::ExpertGateUp) { 2 } else { 1 };
        let fits = weights.format.holds_weights()
            && stacked.is_some() == (role.usage() == Usage::Stack)
            && weights.rows.is_multiple_of(count * fused)
            && self.agrees(shape.count, count)
            && self.agrees(shape.rows, weights.rows / count / fused)
            && self.agrees(shape.columns, weights.columns);
        if !fits {
            return Err(misfit(name, weights));
        }
        let Some(bias) = bias else { return Ok(()) };
        let outputs = if role.is_norm() { weights.columns } else { weights.rows / count };
        if bias.format.holds_weights() && bias.rows == count && bias.columns == outputs {
            Ok(())
        } else {
            Err(misfit(&bias_of(name), bias))
        }
    }

    fn agrees(&mut self, wanted: Len, found: usize) -> bool {
        let wanted = match wanted {
            Len::Exactly(len) => len,
            _ => *self.settled.entry(wanted).or_insert(found),
        };
        found > 0 && found == wanted
    }

    fn shape_of(&self, module: &Module) -> Shape {
        use {Len::*, Role::*};
        let Self { family, model, .. } = self;
        let stack = |count, rows, columns| Shape { count, rows, columns };
        let matrix = |rows, columns| stack(Exactly(1), rows, columns);
        let vector = |len| matrix(Exactly(1), len);

        let heads = model.layers[module.layer.unwrap_or(0)].heads;
        let qk_norm = |count: usize| match family.qk_norm {
            QkNorm::PerHeadWithOwnGains { .. } => matrix(Exactly(count), Exactly(heads.len)),
            QkNorm::AcrossHeads => vector(Exactly(count * heads.len)),
            _ => vector(Exactly(heads.len)),
        };
        let no_latent = Latent { query_rank: 0, kv_rank: 0, rope_len: 0, value_len: heads.len };
        let Latent { query_rank, kv_rank, rope_len, value_len } = model.latent.unwrap_or(no_latent);
        let delta = model.delta_heads.unwrap_or(DeltaHeads { keys: 0, values: 0, len: 0 });
        let mamba = model.mamba_heads.unwrap_or_default();
        let expert_side = model.expert_latent_width.map_or(Width, Exactly);
        let per_layer = Exactly(model.per_layer_width);
        let of_all_layers = Exactly(model.per_layer_width.saturating_mul(model.layers.len()));

        match module.role {
            Embedding | Output => matrix(Vocabulary, Width),
            Positions => matrix(Context, Width),
            TokenTypes => matrix(TokenTypeCount, Width),
            FirstDense => matrix(Projection, Width),
            SecondDense => matrix(Width, Projection),
            ClassifierDense => matrix(Width, Width),
            ClassifierNorm => vector(Width),
            ClassifierOutput => matrix(LabelCount, Width),
            PerLayerEmbedding => matrix(Vocabulary, of_all_layers),
            PerLayerInput => matrix(of_all_layers, Width),
            PerLayerInputNorm => vector(per_layer),
            PerLayerGate => matrix(per_layer, Width),
            PerLayerOutput => matrix(Width, per_layer),
            LayerScale => vector(Exactly(1)),

            Qkv => matrix(Exactly(heads.query_width() + 2 * heads.kv_width()), Width),
            Query if family.attention == AttentionKind::Gated => {
                matrix(Exactly(2 * heads.query_width()), Width)
            }
            Query => matrix(Exactly(heads.query_width()), Width),
            Key | Value => matrix(Exactly(heads.kv_width()), Width),
            QueryNorm => qk_norm(heads.queries),
            KeyNorm => qk_norm(heads.keys),
            QueryA => matrix(Exactly(query_rank), Width),
            QueryANorm => vector(Exactly(query_rank)),
            QueryB => matrix(Exactly(heads.query_width()), Exactly(query_rank)),
            KvA => matrix(Exactly(kv_rank + rope_len), Width),
            KvANorm => vector(Exactly(kv_rank)),
            KvB => matrix(
                Exactly(heads.queries * (heads.len - rope_len + value_len)),
                Exactly(kv_rank),
            ),
            KeyB => stack(Exactly(heads.queries), Exactly(kv_rank), Exactly(heads.len - rope_len)),
            ValueB => stack(Exactly(heads.queries), Exactly(value_len), Exactly(kv_rank)),
            Sinks => vector(Exactly(heads.queries)),
            AttentionOutput => matrix(Width, Exactly(heads.queries * value_len)),

            DeltaQkv => matrix(Exactly(delta.qkv_width()), Width),
            DeltaGate => matrix(Exactly(delta.value_width()), Width),
            Convolution => matrix(Exactly(delta.qkv_width()), Kernel),
            BetaAlpha => matrix(Exactly(2 * delta.values), Width),
            Beta | Alpha => matrix(Exactly(delta.values), Width),
            TimeStep | Decay => vector(Exactly(delta.values)),
            DeltaNorm => vector(Exactly(delta.len)),
            DeltaOutput => matrix(Width, Exactly(delta.value_width())),

            ShortConvInput => matrix(Exactly(3 * module.weights.columns), Width),
            ShortConvolution => matrix(Width, Kernel),
            ShortConvOutput => matrix(Width, Width),

            MambaInput => {
                matrix(Exactly(mamba.inner_width() + mamba.xbc_width() + mamba.count), Width)
            }
            MambaConvolution => matrix(Exactly(mamba.xbc_width()), Kernel),
            MambaTimeStep => vector(Exactly(mamba.count)),
            MambaDecay | MambaSkip => matrix(Exactly(mamba.count), Exactly(1)),
            MambaNorm => matrix(Exactly(mamba.groups), Exactly(mamba.inner_width() / mamba.groups)),
            MambaOutput => matrix(Width, Exactly(mamba.inner_width())),

            Gate | Up | GateUp => matrix(DenseFfn(module.layer), Width),
            Down => matrix(Width, DenseFfn(module.layer)),
            Router => matrix(ExpertCount, Width),
            RouterBias | ExpertScale => vector(ExpertCount),
            ExpertGate | ExpertUp | ExpertGateUp => stack(ExpertCount, ExpertFfn, expert_side),
            ExpertDown => stack(ExpertCount, expert_side, ExpertFfn),
            LatentDown => matrix(expert_side, Width),
            LatentUp => matrix(Width, expert_side),
            SharedGate | SharedUp => matrix(SharedFfn, Width),
            SharedDown => matrix(Width, SharedFfn),

            MtpProjection => matrix(Width, Exactly(2 * module.weights.rows)),
            MtpEmbeddingNorm | MtpHiddenNorm | MtpFinalNorm => vector(Width),

            EmbeddingNorm | FinalNorm | FinalEmbeddingNorm | AttentionNorm | AttentionPostNorm
            | AttentionSumNorm | FfnNorm | FfnPostNorm | FfnSumNorm | PerLayerOutputNorm
            | ExpertsNorm | ExpertsPostNorm | DensePostNorm | RouterScale | SharedRouter
            | Other => vector(Width),
        }
    }
}
