//! Joins the tasks of several outputs, so that what they share is read once and encoded once.

use std::collections::HashMap;
use std::sync::Arc;

use super::task::{Encoding, RowScales, Task};
use crate::io::Span;

pub fn merge_tasks(tasks: &mut Vec<Task>, new_tasks: Vec<Task>) {
    if tasks.is_empty() {
        // One output may have a million tasks, which are better moved than copied.
        *tasks = new_tasks;
        return;
    }
    let origin = |task: &Task| {
        let Span { source, range } = task.matrix.origin();
        (Arc::as_ptr(source), range.start)
    };
    let mut by_origin = HashMap::<_, Vec<usize>>::new();
    for (index, task) in tasks.iter().enumerate() {
        by_origin.entry(origin(task)).or_default().push(index);
    }
    for new in new_tasks {
        let mut candidates = by_origin.get(&origin(&new)).into_iter().flatten();
        let Some(&index) = candidates.find(|&&index| have_same_chunks(&tasks[index], &new)) else {
            tasks.push(new);
            continue;
        };
        for encoding in new.encodings {
            add_encoding(&mut tasks[index], encoding);
        }
    }
}

/// Whether both tasks would cut the same matrix into identical chunks.
fn have_same_chunks(first: &Task, second: &Task) -> bool {
    let longest_block = first.block_len().max(second.block_len());
    let have_same_padding = first.block_len() == second.block_len()
        || first.matrix.columns.is_multiple_of(longest_block);
    first.matrix == second.matrix
        && first.output_order() == second.output_order()
        && first.is_copy() == second.is_copy()
        && have_same_padding
}

fn add_encoding(task: &mut Task, mut new: Encoding) {
    match task.encodings.iter_mut().find(|known| give_same_blocks(known, &new)) {
        Some(known) => known.planes.append(&mut new.planes),
        None => task.encodings.push(new),
    }
}

fn give_same_blocks(first: &Encoding, second: &Encoding) -> bool {
    first.to == second.to
        && first.search == second.search
        && first.gptq.as_ref().map(Arc::as_ptr) == second.gptq.as_ref().map(Arc::as_ptr)
        && first.importance == second.importance
        && matches!((&first.row_scales, &second.row_scales), (RowScales::None, RowScales::None))
}
