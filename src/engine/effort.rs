//! Gives tasks the search that an effort asks for.

use super::task::Task;
use crate::backend::effort::Effort;

/// Returns whether that changes any of the tasks.
pub fn apply_effort(effort: Effort, tasks: &mut [Task]) -> bool {
    if effort == Effort::Reference {
        return false;
    }
    // The output matrix can cause over half of a model's KL divergence, and any other rounding of
    // it, however good, moves that by several percent either way. So the fast search spares it.
    let position = |name| tasks.iter().position(|task| task.name == name);
    let head = position("output.weight").or(position("token_embd.weight"));
    let spared = head.filter(|_| effort == Effort::Fast);

    let mut has_effect = false;
    for (index, task) in tasks.iter_mut().enumerate() {
        if Some(index) != spared {
            has_effect |= task.prefer(effort.search());
        }
    }
    has_effect
}
