//! Joins the work of several outputs, so that what they share is read once and encoded once.

use std::collections::HashMap;
use std::sync::Arc;

use super::work::{Encoding, RowScales, Task, Work};
use crate::io::Span;

impl Work {
    pub fn absorb(&mut self, mut other: Self) {
        other.tasks.iter_mut().for_each(|task| task.shift_files(self.files.len()));
        self.files.extend(other.files);
        self.inputs.extend(other.inputs);
        self.sources.extend(other.sources);
        self.folders.extend(other.folders);

        let place = |task: &Task| {
            let Span { source, range } = task.matrix.origin();
            (Arc::as_ptr(source), range.start)
        };
        let mut by_place = HashMap::<_, Vec<usize>>::new();
        self.tasks
            .iter()
            .enumerate()
            .for_each(|(index, task)| by_place.entry(place(task)).or_default().push(index));
        if self.tasks.is_empty() {
            // One output may have a million tasks, which are better moved than copied.
            self.tasks = other.tasks;
            return;
        }
        for task in other.tasks {
            let mut candidates = by_place.get(&place(&task)).into_iter().flatten();
            match candidates.find(|&&index| self.tasks[index].shares_chunks_with(&task)) {
                Some(&index) => {
                    task.encodings.into_iter().for_each(|encoding| self.tasks[index].add(encoding))
                }
                None => self.tasks.push(task),
            }
        }
    }
}

impl Task {
    /// Whether both tasks would cut the same matrix into identical chunks.
    fn shares_chunks_with(&self, other: &Self) -> bool {
        let cut = |task: &Self| (task.output_order(), task.is_copy());
        let (ours, theirs) = (self.block_len(), other.block_len());
        let pads_alike = ours == theirs || self.matrix.columns.is_multiple_of(ours.max(theirs));
        self.matrix == other.matrix && cut(self) == cut(other) && pads_alike
    }

    fn add(&mut self, mut new: Encoding) {
        let is_same = |known: &&mut Encoding| {
            let has_no_scales =
                matches!((&known.row_scales, &new.row_scales), (RowScales::None, RowScales::None));
            let search = |it: &Encoding| (it.to, it.search, it.gptq.as_ref().map(Arc::as_ptr));
            search(known) == search(&new) && known.importance == new.importance && has_no_scales
        };
        match self.encodings.iter_mut().find(is_same) {
            Some(known) => known.planes.append(&mut new.planes),
            None => self.encodings.push(new),
        }
    }
}
