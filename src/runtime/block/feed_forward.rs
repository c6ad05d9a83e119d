//! The FFN half of a layer: dense, MoE, or both side by side.

use super::layer::{Layer, Watch};
use super::router::{Share, route};
use crate::backend::formula::{Binary, Unary};
use crate::error::{Error, Result};
use crate::model::Role;
use crate::model::structure::Ffn;
use crate::runtime::rows::Rows;

/// What the experts of a layer take in.
#[derive(Clone)]
pub struct Routed {
    x: Rows,
    /// For each expert, the tokens that are routed to it.
    pub shares: Vec<Share>,
}

/// The roles of the matrices that read an FFN's input.
struct Inputs {
    gate: Role,
    up: Role,
    /// The role of gate and up fused into one matrix, which a model may have instead of the two.
    fused: Option<Role>,
}

const DENSE: Inputs = Inputs { gate: Role::Gate, up: Role::Up, fused: Some(Role::GateUp) };
const EXPERT: Inputs =
    Inputs { gate: Role::ExpertGate, up: Role::ExpertUp, fused: Some(Role::ExpertGateUp) };
const SHARED: Inputs = Inputs { gate: Role::SharedGate, up: Role::SharedUp, fused: None };

/// `x` has not been through the FFN's norm yet. An MoE layer leaves its routing in `routed`.
pub fn run(layer: Layer, x: Rows, routed: &mut Option<Routed>) -> Result<Rows> {
    let shape = layer.shape();
    if !shape.has_experts {
        return dense(layer, x);
    }
    if shape.is_dense {
        return experts_beside_dense(layer, x, routed);
    }
    let x = input_of(layer, Role::ExpertUp, x)?;
    let y = if layer.has(Role::LatentDown) {
        // A latent MoE. The router and the shared expert still read the whole of x.
        let latent = layer.linear(Role::LatentDown, &x)?;
        layer.linear(Role::LatentUp, &experts(layer, &x, latent, routed)?)?
    } else {
        experts(layer, &x, x.clone(), routed)?
    };
    if layer.has(Role::SharedDown) { Ok(y.plus(&shared_expert(layer, &x)?)) } else { Ok(y) }
}

/// Applies the norm that comes before this linear module, if there is one, to the residual stream.
fn input_of(layer: Layer, linear: Role, x: Rows) -> Result<Rows> {
    layer.norm_if(layer.family().input_norm(linear), x)
}

fn dense(layer: Layer, x: Rows) -> Result<Rows> {
    layer.linear(Role::Down, &dense_units(layer, x)?)
}

/// The input of the dense FFN's down projection. `x` has not been through its norm yet.
pub fn dense_units(layer: Layer, x: Rows) -> Result<Rows> {
    let x = input_of(layer, Role::Up, x)?;
    hidden_units(layer, DENSE, |role| layer.linear(role, &x))
}

/// Computes the input of a down projection. `project` multiplies the FFN's input by one of its
/// matrices.
fn hidden_units(
    layer: Layer,
    inputs: Inputs,
    project: impl Fn(Role) -> Result<Rows>,
) -> Result<Rows> {
    let combine: fn(Rows, &Rows) -> Rows = match layer.family().ffn {
        Ffn::Gelu => return Ok(project(inputs.up)?.map(Unary::Gelu)),
        Ffn::SquaredRelu => return Ok(project(inputs.up)?.map(Unary::SquaredRelu)),
        Ffn::SwiGlu => |gate, up| gate.map(Unary::Silu).times(up),
        Ffn::GeGlu => |gate, up| gate.map(Unary::Gelu).times(up),
        Ffn::ClampedSwiGlu => |gate, up| gate.combine(Binary::ClampedSwiglu, up),
    };
    let (gate, up) = match inputs.fused.filter(|&role| layer.has(role)) {
        Some(fused) => {
            let both = project(fused)?;
            both.split(both.width / 2)
        }
        None => (project(inputs.gate)?, project(inputs.up)?),
    };
    Ok(combine(gate, &up))
}

/// Gemma 4: the router, the experts and the dense FFN each normalize the input in their own way.
fn experts_beside_dense(layer: Layer, x: Rows, routed: &mut Option<Routed>) -> Result<Rows> {
    let router_gains = layer.table(Role::RouterScale)?.scaled((x.width as f32).sqrt().recip());
    let for_router = layer.operations.standardize(x.clone(), x.width).times(&router_gains);
    let for_experts = input_of(layer, Role::ExpertGateUp, x.clone())?;
    let sparse = experts(layer, &for_router, for_experts, routed)?;
    let dense = layer.norm(Role::DensePostNorm, dense(layer, x)?)?;
    Ok(layer.norm(Role::ExpertsPostNorm, sparse)?.plus(&dense))
}

/// The expert that every token goes through. Qwen's has a sigmoid gate on its output.
fn shared_expert(layer: Layer, x: &Rows) -> Result<Rows> {
    let units = hidden_units(layer, SHARED, |role| layer.linear(role, x))?;
    let y = layer.linear(Role::SharedDown, &units)?;
    if !layer.has(Role::SharedRouter) {
        return Ok(y);
    }
    Ok(y.times(&layer.linear(Role::SharedRouter, x)?.map(Unary::Sigmoid)))
}

/// Runs the experts, and returns for each token the weighted sum of its experts' outputs.
fn experts(layer: Layer, for_router: &Rows, x: Rows, routed: &mut Option<Routed>) -> Result<Rows> {
    let routed = routed.insert(Routed { shares: route(layer, for_router)?, x });
    if let Watch::UntilRouted = layer.watch {
        return Err(Error::Interrupted);
    }
    let operations = layer.operations;
    let mut sum = routed.x.zeros(routed.x.tokens(), routed.x.width);
    for (expert, share) in routed.shares.iter().enumerate() {
        let Some(units) = units_of_expert(layer, routed, expert)? else { continue };
        let y = operations.linear(&layer.modules()[Role::ExpertDown].member(expert), &units)?;
        let weights = operations.place(Rows::new(share.weights.clone(), 1));
        sum.add_to(&share.tokens, &y.times(&weights));
    }
    Ok(sum)
}

/// Computes the input of an expert's down projection, and records it for the statistics. None if
/// the expert got no tokens.
pub fn units_of_expert(layer: Layer, routed: &Routed, expert: usize) -> Result<Option<Rows>> {
    let tokens = &routed.shares[expert].tokens;
    if tokens.is_empty() {
        return Ok(None);
    }
    let x = routed.x.gather(tokens);
    let units = hidden_units(layer, EXPERT, |role| layer.linear_member(role, expert, &x))?;
    layer.observe(Role::ExpertDown, expert, &units)?;
    Ok(Some(units))
}
