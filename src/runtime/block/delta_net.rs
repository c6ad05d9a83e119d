//! Gated DeltaNet (Yang et al., 2024), the linear attention of Qwen's hybrids.

use super::Block;
use crate::backend::formula::Unary::{Exp, Sigmoid, Softplus};
use crate::error::Result;
use crate::model::{Heads, Layout, Role};
use crate::runtime::operations::Operations;
use crate::runtime::rows::Rows;

impl Block<'_, '_> {
    pub(super) fn delta_net(&self, x: &Rows) -> Result<Rows> {
        let Operations { model, sequence_len, .. } = *self.operations;
        let heads = model.hyperparameters.delta_heads.unwrap_or(self.shape().heads);
        let (ratio, [_, keys, _], Heads { len, .. }) =
            (heads.queries / heads.keys, heads.widths(), heads);
        let qkv =
            self.linear(Role::DeltaQkv, x)?.convolve(&self.table(Role::Convolution)?, sequence_len);
        let (qk, v) = self.operations.activate(qkv).split(2 * keys);
        // Each query and key gets a length of 1.
        let shrink = (len as f32).sqrt().recip();
        let qkv = Rows::join(&[qk.standardize(len, false, 1e-6 / len as f32).scaled(shrink), v]);

        let (beta, alpha) = match self.modules().get(Role::BetaAlpha) {
            Some(_) => self.linear(Role::BetaAlpha, x)?.recut(2 * ratio).split(ratio),
            None => (self.linear(Role::Beta, x)?, self.linear(Role::Alpha, x)?),
        };
        let step = alpha.recut(heads.queries).plus(&self.table(Role::TimeStep)?).map(Softplus);
        let alpha = step.times(&self.table(Role::Decay)?).map(Exp);
        let gates = Rows::join(&[alpha, beta.recut(heads.queries).map(Sigmoid)]);

        let mixed =
            qkv.delta_rule(&gates, heads, model.family.layout == Layout::ValuesByKey, sequence_len);
        let mixed = self.norm(Role::DeltaNorm, mixed.scaled(shrink))?;
        let gate = self.operations.activate(self.linear(Role::DeltaGate, x)?);
        self.linear(Role::DeltaOutput, &mixed.times(&gate))
    }
}
