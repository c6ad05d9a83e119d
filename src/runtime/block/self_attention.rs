//! The projections, norms and RoPE around attention.

use super::layer::Layer;
use crate::backend::formula::Unary;
use crate::error::Result;
use crate::model::structure::{AttentionKind, Positions};
use crate::model::{Arrangement, Heads, Latent, Mixer, Role};
use crate::runtime::rows::{Attention, Rows, Window};

/// The latest K and V of the sliding layers and of the full layers, kept as long as a later layer
/// will reuse them.
#[derive(Clone, Default)]
pub struct SharedKv {
    full: Option<Kv>,
    sliding: Option<Kv>,
}

#[derive(Clone)]
struct Kv {
    k: Rows,
    v: Rows,
}

/// Q, K and V of one input, whether their matrices are separate or fused.
struct Projections<'a, 'model> {
    layer: Layer<'a, 'model>,
    x: &'a Rows,
    fused: Option<Rows>,
}

impl<'a, 'model> Projections<'a, 'model> {
    fn new(layer: Layer<'a, 'model>, x: &'a Rows) -> Result<Self> {
        let fused = if layer.has(Role::Qkv) { Some(layer.linear(Role::Qkv, x)?) } else { None };
        Ok(Self { layer, x, fused })
    }

    fn get(&self, role: Role) -> Result<Rows> {
        let Some(fused) = &self.fused else { return self.layer.linear(role, self.x) };
        let heads = self.layer.shape().heads;
        let first_key = heads.query_width();
        let first_value = first_key + heads.kv_width();
        Ok(fused.columns(match role {
            Role::Query => 0..first_key,
            Role::Key => first_key..first_value,
            _ => first_value..fused.width,
        }))
    }
}

/// Returns the input of the output projection.
pub fn run(layer: Layer, x: &Rows, shared: &mut SharedKv) -> Result<Rows> {
    if let Some(latent) = layer.hyperparameters().latent {
        return latent_attention(layer, x, latent);
    }
    let shape = layer.shape();
    let heads = shape.heads;
    let projections = Projections::new(layer, x)?;

    let mut q = projections.get(Role::Query)?;
    let mut gate = None;
    if layer.family().attention == AttentionKind::Gated {
        // Each head's Q is followed by its gate.
        let (queries, gates) = q.recut(2 * heads.len).split(heads.len);
        q = queries.recut(heads.query_width());
        gate = Some(gates.recut(heads.query_width()));
    }
    let q = rotate(layer, qk_norm(layer, Role::QueryNorm, q)?, heads.len);
    let q = apply_temperature(layer, q);

    let slot = if shape.mixer == Mixer::Sliding { &mut shared.sliding } else { &mut shared.full };
    let kv = match slot.take() {
        Some(earlier) if shape.shares_kv => earlier,
        _ => keys_and_values(&projections)?,
    };
    let mut attended = attention(layer, heads)?.attend(&q, &kv.k, &kv.v);
    let later_layers = &layer.hyperparameters().layers[layer.index + 1..];
    *slot = later_layers.iter().any(|later| later.shares_kv).then_some(kv);

    if let Some(gate) = gate {
        attended = attended.times(&gate.map(Unary::Sigmoid));
    }
    Ok(attended)
}

fn keys_and_values(projections: &Projections) -> Result<Kv> {
    let layer = projections.layer;
    let shape = layer.shape();
    let k = projections.get(Role::Key)?;
    let mut v = if shape.keys_are_values { k.clone() } else { projections.get(Role::Value)? };
    if layer.family().attention == AttentionKind::SharedKv {
        v = layer.operations.standardize(v, shape.heads.len);
    }
    let k = rotate(layer, qk_norm(layer, Role::KeyNorm, k)?, shape.heads.len);
    Ok(Kv { k, v })
}

/// Applies the norm on Q or K if the layer has one. The importer has checked that it has those that
/// its family needs.
fn qk_norm(layer: Layer, role: Role, x: Rows) -> Result<Rows> {
    if layer.has(role) { layer.norm(role, x) } else { Ok(x) }
}

/// MLA: K and V come from one narrow latent, and all heads share the part of K that has RoPE.
fn latent_attention(layer: Layer, x: &Rows, latent: Latent) -> Result<Rows> {
    let q = if latent.query_rank == 0 {
        layer.linear(Role::Query, x)?
    } else {
        let compressed = layer.norm(Role::QueryANorm, layer.linear(Role::QueryA, x)?)?;
        layer.linear(Role::QueryB, &compressed)?
    };
    let (compressed, k_rope) = layer.linear(Role::KvA, x)?.split(latent.kv_rank);
    let compressed = layer.norm(Role::KvANorm, compressed)?;
    let k_rope = rotate(layer, k_rope, latent.rope_len);
    match layer.hyperparameters().arrangement {
        Arrangement::Gguf => attend_absorbed(layer, q, compressed, k_rope),
        Arrangement::Checkpoint => attend_expanded(layer, q, compressed, k_rope),
    }
}

/// As llama.cpp runs MLA: `attn_k_b` is applied to Q and `attn_v_b` to the output, so attention is MQA
/// over the latent.
fn attend_absorbed(layer: Layer, q: Rows, latent: Rows, k_rope: Rows) -> Result<Rows> {
    let heads = layer.shape().heads;
    let mut absorbed = Vec::new();
    for head in 0..heads.queries {
        let q = q.columns(head * heads.len..(head + 1) * heads.len);
        let (q_nope, q_rope) = q.split(heads.len - k_rope.width);
        absorbed.push(layer.linear_member(Role::KeyB, head, &q_nope)?);
        absorbed.push(rotate(layer, q_rope, k_rope.width));
    }
    let q = Rows::join(&absorbed);
    drop(absorbed);

    let k = Rows::join(&[latent.clone(), k_rope]);
    let attended =
        attention(layer, Heads { keys: 1, len: k.width, ..heads })?.attend(&q, &k, &latent);
    let mut outputs = Vec::new();
    for head in 0..heads.queries {
        let attended = attended.columns(head * latent.width..(head + 1) * latent.width);
        outputs.push(layer.linear_member(Role::ValueB, head, &attended)?);
    }
    Ok(Rows::join(&outputs))
}

/// As transformers runs MLA: `kv_b_proj` gives each head its own K and V, so attention is MHA.
fn attend_expanded(layer: Layer, q: Rows, latent: Rows, k_rope: Rows) -> Result<Rows> {
    let heads = layer.shape().heads;
    let nope_len = heads.len - k_rope.width;
    // From here on there is a row for each head of each token.
    let (q_nope, q_rope) = q.recut(heads.len).split(nope_len);
    let q_rope = rotate(layer, q_rope.recut(heads.queries * k_rope.width), k_rope.width);
    let q = Rows::join(&[q_nope, q_rope.recut(k_rope.width)]).recut(heads.query_width());

    let kv = layer.linear(Role::KvB, &latent)?;
    let kv_len = kv.width / heads.queries;
    let (k_nope, v) = kv.recut(kv_len).split(nope_len);
    let k_rope = Rows::join(&vec![k_rope.clone(); heads.queries]).recut(k_rope.width);
    let k = Rows::join(&[k_nope, k_rope]).recut(heads.query_width());
    let v = v.recut(heads.queries * (kv_len - nope_len));
    Ok(attention(layer, Heads { keys: heads.queries, ..heads })?.attend(&q, &k, &v))
}

/// Scales each token's Q by the attention temperature of its position, if the model has one.
fn apply_temperature(layer: Layer, q: Rows) -> Rows {
    let Some(temperature) = layer.hyperparameters().scales.temperature else { return q };
    let positions = layer.sequences.positions().into_iter();
    let factors: Vec<f32> = positions.map(|position| temperature.at(position)).collect();
    q.times(&layer.operations.place(Rows::new(factors, 1)))
}

/// Applies the layer's RoPE, if it has any.
fn rotate(layer: Layer, x: Rows, head_len: usize) -> Rows {
    if layer.shape().skips_rope {
        return x;
    }
    let operations = layer.operations;
    let angles = match &operations.sliding_angles {
        Some(own) if layer.shape().mixer == Mixer::Sliding => Some(own),
        _ => operations.angles.as_ref(),
    };
    match angles {
        Some(angles) => angles.rotate(x, head_len, layer.sequences),
        None => x,
    }
}

fn attention<'a>(layer: Layer<'a, '_>, heads: Heads) -> Result<Attention<'a>> {
    let hyperparameters = layer.hyperparameters();
    let is_sliding = layer.shape().mixer == Mixer::Sliding;
    let sliding = hyperparameters.swa_window.filter(|_| is_sliding);
    let is_causal = layer.operations.model.is_causal();
    Ok(Attention {
        heads,
        sequences: layer.sequences,
        scale: layer.operations.model.score_scale(),
        window: if is_causal { Window::causal(sliding) } else { Window::symmetric(sliding) },
        softcap: hyperparameters.scales.score_softcap,
        sinks: layer.vector(Role::Sinks)?,
        has_alibi: layer.family().positions == Positions::Alibi,
    })
}
