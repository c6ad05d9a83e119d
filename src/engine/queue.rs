//! Hands out the rows of tasks, in order, in whatever amounts the workers ask for.

use std::ops::Range;
use std::sync::Mutex;

use super::work::Task;
use crate::cpu::LANES;

pub struct Queue<'a> {
    tasks: Vec<&'a Task>,
    /// The index of a task, and its first row that nobody has taken.
    next: Mutex<(usize, usize)>,
}

pub struct Piece<'a> {
    pub task: &'a Task,
    pub rows: Range<usize>,
}

impl<'a> Queue<'a> {
    pub fn new(tasks: impl Iterator<Item = &'a Task>) -> Self {
        let tasks = tasks.filter(|task| task.rows > 0 && task.columns > 0).collect();
        Self { tasks, next: Mutex::new((0, 0)) }
    }

    /// Takes about this many weights, in whole bands of rows.
    pub fn take(&self, weights: usize) -> Option<Piece<'a>> {
        let mut next = self.next.lock().ok()?;
        let (index, first_row) = *next;
        let task = *self.tasks.get(index)?;
        let bands = (weights / task.columns / LANES).max(1);
        let end = task.rows.min(first_row + bands * LANES);
        *next = if end == task.rows { (index + 1, 0) } else { (index, end) };
        Some(Piece { task, rows: first_row..end })
    }
}
