//! However a matrix is stored, every method and backend gives what it gives for the plain matrix.

use super::*;
use crate::backend::chunk::Search;
use crate::backend::gpu::{Gpu, Kernel, SideInputs};
use crate::backend::testing::adapter;
use crate::engine::devices::{Duty, ManagedGpu};
use crate::engine::queue::LINE_LEN;

/// Several tiles in each direction, with a short one at the end of each.
const ROWS: usize = LINE_LEN + 130;
const COLUMNS: usize = 768;
const PIECE_WEIGHTS: usize = 3 * 256 * LINE_LEN;

fn stored(values: &[f32], format: Format, columns: usize) -> Matrix {
    Matrix::stored(Span::owned(format.to_bytes(values)), format, values.len() / columns, columns)
}

fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    let column = |first: usize| values[first..].iter().step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}

/// Each has these values in BF16.
fn views(values: &[f32]) -> Vec<(&'static str, Matrix)> {
    let by_columns = |values: &[f32], format| {
        stored(&transposed(values, COLUMNS), format, values.len() / COLUMNS).transposed()
    };
    let upside_down: Vec<_> = values.chunks(COLUMNS).rev().flatten().copied().collect();
    let mirrored: Vec<_> =
        values.chunks(COLUMNS).flat_map(|row| row.iter().rev()).copied().collect();
    let reversed = |len: usize| (0..len).rev().collect();
    let halves = values.chunks(values.len() / 2).map(|half| by_columns(half, BF16));
    let [left, right] =
        [(ROWS, 1), (COLUMNS, COLUMNS)].map(|(len, columns)| stored(&vec![0.0; len], F32, columns));
    vec![
        ("transposed", by_columns(values, BF16)),
        ("cast", by_columns(values, F32).cast(BF16)),
        ("stacked", Matrix::stacked(halves.collect())),
        ("rows reordered", by_columns(&upside_down, BF16).reordered(reversed(ROWS))),
        ("columns reordered", by_columns(&mirrored, BF16).with_columns(reversed(COLUMNS))),
        ("plus low rank", by_columns(values, BF16).plus_product(left, right, 1.0)),
        ("plain, rows reordered", stored(&upside_down, BF16, COLUMNS).reordered(reversed(ROWS))),
    ]
}

/// The `kernels` take the views in turn, and the first of them takes all.
fn assert_views_make_no_difference(kernels: impl Iterator<Item = Kernel>, gpus: &Gpus) {
    // Adding a product would turn −0 into +0.
    let values: Vec<_> =
        awkward_weights(0, ROWS * COLUMNS).iter().map(|weight| weight + 0.0).collect();
    let bytes = BF16.to_bytes(&values);
    let views = views(&values);
    let side_inputs = SideInputs::new(ROWS, COLUMNS);
    let mut job = EngineJob::new(&[]);
    for (index, kernel) in kernels.enumerate() {
        let chunk = side_inputs.chunk(kernel, &bytes, BF16).unwrap();
        // The engine finds the outer scales of checkpoints' formats itself.
        let given = if chunk.to.outer_span().is_some() { &[] } else { chunk.row_scales };
        let chunk = Chunk { row_scales: given, ..chunk };
        job.expected = [b"header".to_vec(), encode_on(Cpu::detect(), chunk).unwrap()].concat();
        job.work.files[0].len = job.expected.len() as u64;
        let destination = Destination::default().after(b"header".len());
        let encoding = Encoding {
            search: if chunk.gptq.is_some() { Search::Reference } else { chunk.search },
            gptq: chunk.gptq.map(|_| side_inputs.gptq().clone()),
            row_scales: if given.is_empty() {
                RowScales::None
            } else {
                RowScales::Given(given.into())
            },
            ..Encoding::blocks(chunk.to, chunk.importance.map(Into::into), destination)
        };
        let count = if index == 0 { views.len() } else { 1 };
        for (name, matrix) in views.iter().cycle().skip(index).take(count) {
            job.work.tasks = vec![Task::new("weight".into(), matrix.clone(), encoding.clone())];
            job.run(2, PIECE_WEIGHTS, gpus, &|_| ControlFlow::Continue(())).unwrap();
            let found = fs::read(&job.work.files[0].path).unwrap();
            assert!(found == job.expected, "{kernel:?}, {name}");
        }
    }
}

fn kernel(format: Format, search: Search) -> Kernel {
    Kernel::Encode { from: BF16, format, weighted: true, search }
}

#[test]
fn no_view_changes_the_bytes_of_any_kernel_on_the_cpu() {
    // One lattice stands for all, since their searches are slow.
    let is_quick = |kernel: &Kernel| matches!(kernel, Kernel::Encode { format, .. } if format.lattice().is_none() || *format == IQ3_XXS);
    let kernels = [kernel(Q4_0, Search::Gptq)].into_iter().chain(Kernel::all().filter(is_quick));
    assert_views_make_no_difference(kernels, &Gpus::none());
}

#[test]
fn no_view_changes_the_bytes_on_a_gpu() {
    let Some(adapter) = adapter() else { return };
    let device = ManagedGpu::of(Cpu::detect(), Gpu::open(&adapter).unwrap()).unwrap();
    let per_row = crate::format::Rtn::examples()
        .map(Format::Rtn)
        .into_iter()
        .find(|it| it.outer_span().is_some());
    let kernels = [
        kernel(Q4_0, Search::Reference),
        kernel(Q8_0, Search::Gptq),
        Kernel::Encode {
            from: BF16,
            format: per_row.unwrap(),
            weighted: false,
            search: Search::Reference,
        },
    ];
    assert_views_make_no_difference(kernels.into_iter(), &Gpus::given(Duty::Alone, vec![device]));
}
