//! Which modules a layer has, and the shape of each.

use std::collections::HashMap;

use super::misfit;
use crate::container::Fault;
use crate::model::hyperparameters::Latent;
use crate::model::{Family, Heads, Hyperparameters, Mixer, Module, Part, Role, bias_of};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Required,
    Optional,
    Absent,
}

/// For a role that the family has.
pub fn need(family: &Family, model: &Hyperparameters, role: Role, layer: Option<usize>) -> Need {
    use Role::*;
    let shape = model.layers[layer.unwrap_or(0)];
    let has_query_rank = model.latent.is_some_and(|it| it.query_rank > 0);
    let has_part = match role.part() {
        Part::Outer | Part::EveryLayer => true,
        Part::Attention => shape.mixer != Mixer::DeltaNet,
        Part::DeltaNet => shape.mixer == Mixer::DeltaNet,
        Part::Dense => shape.is_dense,
        Part::Experts => shape.has_experts,
    };
    let has_role = match role {
        Query => !has_query_rank,
        QueryA | QueryANorm | QueryB => has_query_rank,
        Value => !shape.keys_are_values,
        PerLayerEmbedding | PerLayerInput | PerLayerInputNorm | PerLayerGate | PerLayerOutput
        | PerLayerOutputNorm => model.per_layer_width > 0,
        _ => true,
    };
    let is_unused = shape.shares_kv && matches!(role, Key | Value | KeyNorm);
    match has_part && has_role {
        false => Need::Absent,
        true if role == Output || is_unused || family.optional.contains(&role) => Need::Optional,
        true => Need::Required,
    }
}

/// A length that the config gives, or one that the first tensor to have it settles.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Len {
    Is(usize),
    Width,
    Tokens,
    Contexts,
    Types,
    /// Each layer may have its own.
    Ffn(Option<usize>),
    Experts,
    ExpertFfn,
    SharedFfn,
    Kernel,
}

#[derive(Default)]
pub struct Sizes(HashMap<Len, usize>);

impl Sizes {
    pub fn check(&mut self, module: &Module, model: &Hyperparameters) -> Result<(), Fault> {
        let Module { name, weights, stacked, bias, .. } = module;
        let (stack, [rows, columns]) = shape_of(module, model);
        let count = stacked.unwrap_or(1).max(1);
        // A fused matrix has the rows of the gate and of the up projection.
        let parts = if matches!(module.role, Role::GateUp | Role::ExpertGateUp) { 2 } else { 1 };
        let fits = weights.format.holds_weights()
            && stack.is_some() == stacked.is_some()
            && weights.rows.is_multiple_of(count * parts)
            && self.is(stack.unwrap_or(Len::Is(1)), count)
            && self.is(rows, weights.rows / count / parts)
            && self.is(columns, weights.columns);
        let outputs = if module.role.is_norm() { weights.columns } else { weights.rows / count };
        match bias
            .as_ref()
            .filter(|it| !it.format.holds_weights() || [it.rows, it.columns] != [count, outputs])
        {
            _ if !fits => Err(misfit(name, weights)),
            Some(bias) => Err(misfit(&bias_of(name), bias)),
            None => Ok(()),
        }
    }

    fn is(&mut self, wanted: Len, found: usize) -> bool {
        let wanted =
            if let Len::Is(len) = wanted { len } else { *self.0.entry(wanted).or_insert(found) };
        found > 0 && found == wanted
    }
}

/// How many matrices it stacks, and the rows and columns of each.
fn shape_of(module: &Module, model: &Hyperparameters) -> (Option<Len>, [Len; 2]) {
    use {Len::*, Role::*};
    let layer = model.layers[module.layer.unwrap_or(0)];
    let (heads, [queries, keys, values]) = (layer.heads, layer.heads.widths());
    let no_latent = Latent { query_rank: 0, kv_rank: 0, rope_len: 0, value_len: heads.len };
    let Latent { query_rank, kv_rank, rope_len, value_len } = model.latent.unwrap_or(no_latent);
    let delta = model.delta_heads.unwrap_or(Heads { queries: 0, keys: 0, len: 0 });
    let [delta_values, delta_keys, _] = delta.widths();
    // In a model with DeltaNet, each query comes with a gate.
    let gated_queries = if model.delta_heads.is_some() { 2 * queries } else { queries };
    let (ffn, per_layer) = (Ffn(module.layer), model.per_layer_width);
    let all_layers = Is(per_layer.saturating_mul(model.layers.len()));
    let vector = |len| [Is(1), len];
    let matrix = match module.role {
        Embedding | Output => [Tokens, Width],
        Positions => [Contexts, Width],
        TokenTypes => [Types, Width],
        PerLayerEmbedding => [Tokens, all_layers],
        PerLayerInput => [all_layers, Width],
        PerLayerInputNorm => vector(Is(per_layer)),
        PerLayerGate => [Is(per_layer), Width],
        PerLayerOutput => [Width, Is(per_layer)],
        LayerScale => vector(Is(1)),

        Qkv => [Is(queries + keys + values), Width],
        Query => [Is(gated_queries), Width],
        Key | Value => [Is(keys), Width],
        QueryNorm | KeyNorm => vector(Is(heads.len)),
        QueryA => [Is(query_rank), Width],
        QueryANorm => vector(Is(query_rank)),
        QueryB => [Is(queries), Is(query_rank)],
        KvA => [Is(kv_rank + rope_len), Width],
        KvANorm => vector(Is(kv_rank)),
        KeyB => return (Some(Is(heads.queries)), [Is(kv_rank), Is(heads.len - rope_len)]),
        ValueB => return (Some(Is(heads.queries)), [Is(value_len), Is(kv_rank)]),
        Sinks => vector(Is(heads.queries)),
        AttentionOutput => [Width, Is(heads.queries * value_len)],

        DeltaQkv => [Is(2 * delta_keys + delta_values), Width],
        DeltaGate => [Is(delta_values), Width],
        Convolution => [Is(2 * delta_keys + delta_values), Kernel],
        BetaAlpha => [Is(2 * delta.queries), Width],
        Beta | Alpha => [Is(delta.queries), Width],
        TimeStep | Decay => vector(Is(delta.queries)),
        DeltaNorm => vector(Is(delta.len)),
        DeltaOutput => [Width, Is(delta_values)],

        Gate | Up | GateUp => [ffn, Width],
        Down => [Width, ffn],
        Router => [Experts, Width],
        RouterBias | ExpertScale => vector(Experts),
        ExpertGate | ExpertUp | ExpertGateUp => return (Some(Experts), [ExpertFfn, Width]),
        ExpertDown => return (Some(Experts), [Width, ExpertFfn]),
        SharedGate | SharedUp => [SharedFfn, Width],
        SharedDown => [Width, SharedFfn],

        EmbeddingNorm | FinalNorm | AttentionNorm | AttentionPostNorm | AttentionSumNorm
        | FfnNorm | FfnPostNorm | FfnSumNorm | PerLayerOutputNorm | ExpertsNorm
        | ExpertsPostNorm | DensePostNorm | RouterScale | SharedRouter | Other => vector(Width),
    };
    (None, matrix)
}
