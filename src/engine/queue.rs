//! Hands out tasks in pieces, in order, in whatever amounts the workers ask for.

use std::ops::Range;
use std::sync::Mutex;

use super::work::Task;
use crate::format::Order;
use crate::io::Span;

/// A source that must be transposed is read in runs of this many values, where memory allows.
pub const LINE_LEN: usize = 1024;
const LARGEST_CROSSWISE_PIECE: usize = 16 << 20;

/// How many bytes ahead of the workers the OS is asked to read.
const READ_AHEAD: usize = 64 << 20;

pub struct PieceQueue<'a> {
    tasks: Vec<(usize, &'a Task)>,
    /// Running totals of the tasks' source bytes.
    ends: Vec<usize>,
    /// An index into `tasks`, and that task's first untaken row (column, if column-major).
    next: Mutex<(usize, usize)>,
}

/// A part of a matrix that is contiguous in each plane of the output.
pub struct Piece<'a> {
    /// The task's index in the slice given to [`PieceQueue::new`].
    pub index: usize,
    pub task: &'a Task,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Its source bytes, as offsets on the scale of [`PieceQueue::ends`].
    in_queue: Range<usize>,
}

/// How many lines of the output make a piece, if the source has to be transposed.
pub fn crosswise_lines(line_len: usize) -> usize {
    LINE_LEN.min(LARGEST_CROSSWISE_PIECE / line_len)
}

impl<'a> PieceQueue<'a> {
    pub fn new(tasks: &'a [Task], is_wanted: impl Fn(&Task) -> bool) -> Self {
        let wanted = |(_, task): &(usize, &Task)| task.matrix.weights() > 0 && is_wanted(task);
        let tasks: Vec<_> = tasks.iter().enumerate().filter(wanted).collect();
        let ends = tasks.iter().scan(0, |end, (_, task)| {
            *end += task.matrix.origin().range.len();
            Some(*end)
        });
        Self { ends: ends.collect(), tasks, next: Mutex::new((0, 0)) }
    }

    pub fn tasks(&self) -> impl Iterator<Item = &'a Task> {
        self.tasks.iter().map(|&(_, task)| task)
    }

    /// More workers than this would find nothing to take.
    pub fn most_pieces(&self) -> usize {
        let lines = |task: &Task| match task.output_order() {
            Order::RowMajor => task.matrix.rows.div_ceil(task.row_step()),
            Order::ColumnMajor => task.matrix.columns.div_ceil(task.block_len()),
        };
        self.tasks().map(lines).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.next.lock().map_or(true, |next| next.0 == self.tasks.len())
    }

    /// Takes a piece of the next task. `weights` gets the task and how many weights it has left,
    /// and returns about how many to take, or `None` to take nothing.
    pub fn take(&self, weights: impl FnOnce(&Task, usize) -> Option<usize>) -> Option<Piece<'a>> {
        let mut next = self.next.lock().ok()?;
        let (position, first) = *next;
        let (index, task) = *self.tasks.get(position)?;
        let (rows, columns, order) = (task.matrix.rows, task.matrix.columns, task.output_order());
        assert!(order == Order::RowMajor || !task.needs_whole_rows(), "a piece would cut its rows");
        let block_len = task.block_len();
        // Two pieces must not share a byte, and a byte holds up to four elements.
        let (lines, line_len, step) = match order {
            Order::RowMajor => (rows, columns, task.row_step()),
            Order::ColumnMajor if rows.is_multiple_of(4) => (columns, rows, block_len),
            Order::ColumnMajor => (columns, rows, 4 * block_len),
        };
        let weights = weights(task, (lines - first) * line_len)?;
        // A killed run loses its unfinished pieces, so more formats to search mean smaller pieces.
        let mut wanted = weights / task.search_count().max(1) / line_len;
        if task.matrix.order() != order {
            wanted = wanted.max(crosswise_lines(line_len));
        }
        let end = lines.min(first + (wanted / step).max(1) * step);
        *next = if end == lines { (position + 1, 0) } else { (position, end) };
        let (rows, columns) = match order {
            Order::RowMajor => (first..end, 0..columns),
            Order::ColumnMajor => (0..rows, first..end),
        };
        let line_bytes = task.matrix.origin().range.len() / lines;
        let at = |line: usize| self.ends[position] - line_bytes * (lines - line);
        Some(Piece { index, task, rows, columns, in_queue: at(first)..at(end) })
    }

    /// Tensors are read in the output's order, which the OS's own read-ahead cannot predict.
    pub fn read_ahead_of(&self, piece: &Piece) {
        let wanted = piece.in_queue.start + READ_AHEAD..piece.in_queue.end + READ_AHEAD;
        let first = self.ends.partition_point(|&end| end <= wanted.start);
        for (&end, (_, Task { matrix, .. })) in self.ends[first..].iter().zip(&self.tasks[first..])
        {
            let Span { source, range } = matrix.origin();
            let start = end - range.len();
            if start >= wanted.end {
                break;
            }
            let [from, to] =
                [wanted.start.max(start), wanted.end.min(end)].map(|at| range.start + at - start);
            source.read_ahead(from..to);
        }
    }
}

impl Piece<'_> {
    pub fn weights(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    pub fn source_bytes(&self) -> usize {
        self.task.matrix.format.bytes_for(self.weights())
    }

    /// Its bytes in the source, if it is whole rows that the file stores contiguously.
    pub fn mapped(&self) -> Option<Span> {
        let matrix = &self.task.matrix;
        matrix.mapped(self.rows.clone()).filter(|_| self.columns.len() == matrix.columns)
    }
}
