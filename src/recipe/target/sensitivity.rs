//! How much each kind of tensor usually matters, for a size target that does not run the model.

use crate::model::Role;

/// The sensitivity of a role, summed over all layers. The numbers were fitted to GPT-2 and
/// SmolLM2-135M.
pub fn sensitivity_of_kind(role: Role, is_tied: bool) -> f64 {
    match role {
        Role::Embedding if is_tied => 50.0,
        Role::Output => 50.0,
        Role::Embedding | Role::AttentionOutput => 1.0,
        Role::Key | Role::Query => 1.4,
        Role::Value => 3.0,
        _ => 2.4,
    }
}
