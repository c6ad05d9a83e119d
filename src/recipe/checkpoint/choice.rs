//! What becomes of one tensor of a checkpoint, and why.

use crate::container::checkpoint::Tensor;
use crate::format::Precision;
use crate::loader::{Assignment, Quantized};
use crate::recipe::reason::Reason;

pub struct Choice<'a> {
    pub tensor: &'a Tensor,
    /// The quantized format, or None if the tensor stays float.
    pub to: Option<Quantized>,
    pub reason: Reason,
}

impl<'a> Choice<'a> {
    pub fn assignment(&self, cast: Option<Precision>) -> Assignment<'a> {
        let is_users_choice = !is_default(&self.reason);
        Assignment { tensor: self.tensor, to: self.to, cast, is_users_choice }
    }
}

fn is_default(reason: &Reason) -> bool {
    match reason {
        Reason::BaseType
        | Reason::Mix(_)
        | Reason::Spared(_)
        | Reason::NeverTaken(_)
        | Reason::OnlyOnRequest(_)
        | Reason::Obstacle(_) => true,
        Reason::LeastError(chooser) => is_default(chooser),
        _ => false,
    }
}
