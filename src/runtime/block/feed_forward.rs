//! The feed-forward half of a layer: dense, a mixture of experts, or both side by side.

use super::{Block, Watch};
use crate::backend::formula::{Binary, Unary};
use crate::error::{Error, Result};
use crate::model::{Layout, Role};
use crate::runtime::rows::{CPU, Rows};

/// What the experts of a layer take in.
#[derive(Clone)]
pub struct Routed {
    pub(super) x: Rows,
    /// For each expert, its tokens and the weight of its output for each.
    pub shares: Vec<(Vec<usize>, Vec<f32>)>,
}

impl Block<'_, '_> {
    pub(super) fn feed_forward(
        &self,
        x: Rows,
        norm: Role,
        kept: &mut Option<Routed>,
    ) -> Result<Rows> {
        let dense = |x| {
            let roles = [Role::Gate, Role::Up, Role::GateUp];
            self.linear(Role::Down, &self.hidden_units(roles, |role| self.linear(role, x))?)
        };
        let shape = self.shape();
        if !shape.has_experts {
            return dense(&self.norm(norm, x)?);
        } else if shape.is_dense {
            // Gemma 4's router and experts each have a norm of their own.
            let gains = self.table(Role::RouterScale)?.scaled((x.width as f32).sqrt().recip());
            let for_router = self.operations.standardize(x.clone(), x.width).times(&gains);
            let sparse =
                self.experts(&for_router, self.norm(Role::ExpertsNorm, x.clone())?, kept)?;
            let normed = self.norm(norm, x)?;
            let dense = self.norm(Role::DensePostNorm, dense(&normed)?)?;
            return Ok(self.norm(Role::ExpertsPostNorm, sparse)?.plus(&dense));
        }
        let x = self.norm(norm, x)?;
        let sparse = self.experts(&x, x.clone(), kept)?;
        match self.modules().get(Role::SharedDown) {
            Some(_) => Ok(sparse.plus(&self.shared_expert(&x)?)),
            None => Ok(sparse),
        }
    }

    /// act(gate) · up, or act(up) where there is no gate. The two may be one matrix.
    fn hidden_units(
        &self,
        [gate, up, both]: [Role; 3],
        project: impl Fn(Role) -> Result<Rows>,
    ) -> Result<Rows> {
        let (gate, up) = match (self.modules().get(gate), self.modules().get(both)) {
            (Some(_), _) => (project(gate)?, project(up)?),
            (_, Some(_)) => project(both).map(|it| it.split(it.width / 2))?,
            _ => return Ok(self.operations.activate(project(up)?)),
        };
        if self.operations.model.family.layout == Layout::InterleavedExperts {
            return Ok(gate.combine(Binary::ClampedSwiglu, &up));
        }
        Ok(self.operations.activate(gate).times(&up))
    }

    fn shared_expert(&self, x: &Rows) -> Result<Rows> {
        let roles = [Role::SharedGate, Role::SharedUp, Role::Other];
        let y =
            self.linear(Role::SharedDown, &self.hidden_units(roles, |role| self.linear(role, x))?)?;
        if self.modules().get(Role::SharedRouter).is_none() {
            return Ok(y);
        }
        Ok(y.times(&self.linear(Role::SharedRouter, x)?.map(Unary::Sigmoid)))
    }

    fn experts(&self, for_router: &Rows, x: Rows, kept: &mut Option<Routed>) -> Result<Rows> {
        let routed = Routed { shares: self.route(for_router)?, x };
        if let Watch::UntilRouted = self.watch {
            *kept = Some(routed);
            return Err(Error::Interrupted);
        }
        let mut sum = routed.x.zeros(routed.x.tokens(), routed.x.width);
        for (expert, (tokens, weights)) in routed.shares.iter().enumerate() {
            let Some(units) = self.units_of_expert(&routed, expert)? else { continue };
            let y =
                self.operations.linear(&self.modules()[Role::ExpertDown].member(expert), &units)?;
            sum.add_to(tokens, &y.times(&self.operations.place(Rows::new(weights.clone(), 1))));
        }
        *kept = self.keeps_routed.then_some(routed);
        Ok(sum)
    }

    /// The input of an expert's down projection, which is observed too. None if it has no tokens.
    pub fn units_of_expert(
        &self,
        Routed { x, shares }: &Routed,
        expert: usize,
    ) -> Result<Option<Rows>> {
        if shares[expert].0.is_empty() {
            return Ok(None);
        }
        let x = x.gather(&shares[expert].0);
        let roles = [Role::ExpertGate, Role::ExpertUp, Role::ExpertGateUp];
        let units = self.hidden_units(roles, |role| self.member(role, expert, &x))?;
        self.observe(Role::ExpertDown, expert, &units).map(|()| Some(units))
    }

    /// The choice is made on the host, which then knows how much work each expert has.
    fn route(&self, x: &Rows) -> Result<Vec<(Vec<usize>, Vec<f32>)>> {
        let (routing, logits) = (&self.operations.constants.routing, self.linear(Role::Router, x)?);
        let (experts, mut scores) = (logits.width, logits.into_values()?);
        match routing.is_sigmoid {
            true => CPU.map(Unary::Sigmoid, &mut scores),
            false => scores.chunks_mut(experts).for_each(|row| _ = CPU.softmax(row)),
        }
        let vector = |role, usual| {
            self.modules().get(role).map_or(Ok(vec![usual; experts]), |it| it.read_rows(0..1))
        };
        let (biases, scales) = (vector(Role::RouterBias, 0.0)?, vector(Role::ExpertScale, 1.0)?);

        let mut shares = vec![(Vec::new(), Vec::new()); experts];
        for (token, scores) in scores.chunks(experts).enumerate() {
            let mut ranks: Vec<_> =
                scores.iter().zip(&biases).map(|(score, bias)| score + bias).collect();
            if let Some([groups, used]) = routing.groups {
                keep_best_groups(&mut ranks, groups, used);
            }
            let chosen = largest(&ranks, routing.experts_used);
            let total = if routing.normalizes {
                chosen.iter().map(|&it| scores[it]).sum::<f32>() + 1e-20
            } else {
                1.0
            };
            for expert in chosen {
                shares[expert].0.push(token);
                shares[expert].1.push(routing.scale * scales[expert] * scores[expert] / total);
            }
        }
        Ok(shares)
    }
}

/// A group of experts counts by the sum of its two best.
fn keep_best_groups(ranks: &mut [f32], groups: usize, used: usize) {
    let len = ranks.len().div_ceil(groups);
    let of_group = |group: &[f32]| largest(group, 2).into_iter().map(|it| group[it]).sum();
    let best = largest(&Vec::from_iter(ranks.chunks(len).map(of_group)), used);
    let others = ranks.chunks_mut(len).enumerate().filter(|(group, _)| !best.contains(group));
    others.for_each(|(_, group)| group.fill(f32::NEG_INFINITY));
}

/// The indices of the `count` largest values.
fn largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..values.len());
    indices.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    indices.truncate(count);
    indices
}
