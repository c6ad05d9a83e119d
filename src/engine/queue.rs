//! Hands out tasks in pieces, in order, in whatever amounts the workers ask for.

use std::ops::Range;
use std::sync::Mutex;

use super::task::Task;
use crate::backend::chunk::BadWeight;
use crate::error::Error;
use crate::format::Order;
use crate::io::Span;

/// Large enough that mapping, releasing and writing take few system calls per weight.
pub const PIECE_WEIGHTS: usize = 1 << 21;

/// Small enough that a chunk stays in a core's own cache while it is transposed and encoded.
pub const CHUNK_WEIGHTS: usize = 1 << 16;

/// A source that must be transposed is read in runs of this many values, where memory allows.
pub const LINE_LEN: usize = 1024;
const LARGEST_CROSSWISE_PIECE: usize = 16 << 20;

/// How many bytes ahead of the workers the OS is asked to read.
const READ_AHEAD: usize = 64 << 20;

pub struct PieceQueue<'a> {
    tasks: Vec<QueuedTask<'a>>,
    head: Mutex<QueueHead>,
}

#[derive(Clone, Copy)]
struct QueuedTask<'a> {
    /// Its index in the slice given to [`PieceQueue::new`].
    index: usize,
    task: &'a Task,
    /// The source bytes of this task and of all those before it.
    bytes_so_far: usize,
}

/// Where the next piece starts.
#[derive(Clone, Copy, Default)]
struct QueueHead {
    /// An index into [`PieceQueue::tasks`].
    position: usize,
    /// A row, or a column if the output is column-major.
    line: usize,
}

/// A part of a matrix that is contiguous in each plane of the output.
pub struct Piece<'a> {
    /// The task's index in the slice given to [`PieceQueue::new`].
    pub index: usize,
    pub task: &'a Task,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Its source bytes, on the scale of [`QueuedTask::bytes_so_far`].
    in_queue: Range<usize>,
}

/// How many lines of the output make a piece, if the source has to be transposed.
pub fn crosswise_lines(line_len: usize) -> usize {
    LINE_LEN.min(LARGEST_CROSSWISE_PIECE / line_len)
}

impl<'a> PieceQueue<'a> {
    pub fn new(tasks: &'a [Task], is_wanted: impl Fn(&Task) -> bool) -> Self {
        let mut queued = Vec::new();
        let mut bytes_so_far = 0;
        for (index, task) in tasks.iter().enumerate() {
            if task.matrix.weights() > 0 && is_wanted(task) {
                bytes_so_far += task.matrix.origin().range.len();
                queued.push(QueuedTask { index, task, bytes_so_far });
            }
        }
        Self { tasks: queued, head: Mutex::default() }
    }

    pub fn tasks(&self) -> impl Iterator<Item = &'a Task> {
        self.tasks.iter().map(|queued| queued.task)
    }

    /// More workers than this would find nothing to take.
    pub fn most_pieces(&self) -> usize {
        let pieces = |task: &Task| match task.output_order() {
            Order::RowMajor => task.matrix.rows.div_ceil(task.row_step()),
            Order::ColumnMajor => task.matrix.columns.div_ceil(task.block_len()),
        };
        self.tasks().map(pieces).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.head.lock().map_or(true, |head| head.position == self.tasks.len())
    }

    /// Takes a piece of the next task. `weights` gets the task and how many weights it has left,
    /// and returns about how many to take, or `None` to take nothing.
    pub fn take(&self, weights: impl FnOnce(&Task, usize) -> Option<usize>) -> Option<Piece<'a>> {
        let mut head = self.head.lock().ok()?;
        let QueueHead { position, line: first } = *head;
        let QueuedTask { index, task, bytes_so_far } = *self.tasks.get(position)?;
        let matrix = &task.matrix;
        let order = task.output_order();
        assert!(order == Order::RowMajor || !task.needs_whole_rows(), "a piece would cut its rows");
        let (lines, line_len) = match order {
            Order::RowMajor => (matrix.rows, matrix.columns),
            Order::ColumnMajor => (matrix.columns, matrix.rows),
        };

        let weights = weights(task, (lines - first) * line_len)?;
        // A killed run loses its unfinished pieces, so more formats to search mean smaller pieces.
        let mut wanted = weights / task.search_count().max(1) / line_len;
        if matrix.order() != order {
            wanted = wanted.max(crosswise_lines(line_len));
        }
        let step = line_step(task);
        let end = lines.min(first + (wanted / step).max(1) * step);
        *head = if end == lines {
            QueueHead { position: position + 1, line: 0 }
        } else {
            QueueHead { position, line: end }
        };

        let (rows, columns) = match order {
            Order::RowMajor => (first..end, 0..matrix.columns),
            Order::ColumnMajor => (0..matrix.rows, first..end),
        };
        let line_bytes = matrix.origin().range.len() / lines;
        let offset_of = |line: usize| bytes_so_far - line_bytes * (lines - line);
        Some(Piece { index, task, rows, columns, in_queue: offset_of(first)..offset_of(end) })
    }

    /// Tensors are read in the output's order, which the OS's own read-ahead cannot predict.
    pub fn read_ahead_of(&self, piece: &Piece) {
        let wanted = piece.in_queue.start + READ_AHEAD..piece.in_queue.end + READ_AHEAD;
        let first = self.tasks.partition_point(|queued| queued.bytes_so_far <= wanted.start);
        for &QueuedTask { task, bytes_so_far: end, .. } in &self.tasks[first..] {
            let Span { source, range } = task.matrix.origin();
            let start = end - range.len();
            if start >= wanted.end {
                break;
            }
            let in_file = |offset: usize| range.start + offset - start;
            source.read_ahead(in_file(wanted.start.max(start))..in_file(wanted.end.min(end)));
        }
    }
}

/// A piece has a multiple of this many lines, except at the end of its task.
fn line_step(task: &Task) -> usize {
    match task.output_order() {
        Order::RowMajor => task.row_step(),
        // Two pieces must not share a byte, and a byte holds up to four elements.
        Order::ColumnMajor if task.matrix.rows.is_multiple_of(4) => task.block_len(),
        Order::ColumnMajor => 4 * task.block_len(),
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
        let is_whole_rows = self.columns.len() == matrix.columns;
        if is_whole_rows { matrix.mapped(self.rows.clone()) } else { None }
    }

    pub fn blame(&self, bad_weight: BadWeight) -> Error {
        self.task.matrix.blame(&self.task.name, bad_weight)
    }
}
