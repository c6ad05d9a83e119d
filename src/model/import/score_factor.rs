//! Moves a factor on the attention scores into a norm's gains, for a GGUF file that has no key for it.

use crate::container::Fault;
use crate::model::{Role, Transformer};

impl Transformer {
    /// Q's own norm takes the factor if there is one. Otherwise the norm before attention takes its
    /// root, which scales Q, K and V. The norm after attention then undoes that of V.
    pub fn fold_score_factor(&mut self) -> Result<(), Fault> {
        let Some(factor) = self.hyperparameters.score_factor.take() else { return Ok(()) };
        for layer in &mut self.layers {
            let is_linear = layer.iter().all(|module| module.bias.is_none());
            let (role, factor) = if layer.get(Role::QueryNorm).is_some() {
                (Role::QueryNorm, factor)
            } else if is_linear && layer.get(Role::AttentionPostNorm).is_some() {
                (Role::AttentionNorm, factor.sqrt())
            } else {
                return Err("biases, and a query_pre_attn_scalar of its own".into());
            };
            for norm in layer.0.iter_mut().filter(|module| module.role == role) {
                let not_finite =
                    |_| Fault::naming(&norm.name, format!("NaN or infinity in '{}'", norm.name));
                let mut gains = norm.read_rows(0..1).map_err(not_finite)?;
                gains.iter_mut().for_each(|gain| *gain *= factor);
                norm.weights = norm.weights.with_values(&gains);
            }
        }
        Ok(())
    }
}
