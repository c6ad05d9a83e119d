//! Compares each operation on a GPU with the CPU's, before a model runs there.
//!
//! Every driver has its own shader compiler, and a Hessian from a miscompiled kernel looks like any
//! other. The sizes are odd, and span several workgroups. A format's decoder is tested on first use.

use std::sync::Arc;

use super::gpu_runner::GpuRunner;
use super::observer::Observer;
use super::rows::{
    self, Angles, Attention, DeltaRule, Gram, Rows, SelectiveScan, Sequences, Window,
};
use crate::backend::fake_quant::{CodeGrid, FakeQuant, Scale};
use crate::backend::formula::{Binary, Unary};
use crate::backend::gpu::{Gpu, Stream, blame};
use crate::error::Result;
use crate::format::{Format, Minifloat};
use crate::io::Span;
use crate::model::structure::Pairs;
use crate::model::{DeltaHeads, Heads, MambaHeads, Rope, RopeScaling};
use crate::tensor::Matrix;

const SEQUENCE_LEN: usize = 67;
const TOKENS: usize = 2 * SEQUENCE_LEN;
const HEADS: Heads = Heads { queries: 4, keys: 2, len: 6 };

/// The allowed error, relative to a value's magnitude plus the mean magnitude. Some GPUs' `exp` and
/// `tanh` are accurate to only eleven bits.
const TOLERANCE: f32 = 2e-3;

/// The device that a test case runs on. None is the CPU.
#[derive(Clone, Copy)]
struct On<'a>(Option<&'a GpuRunner>);

type Case = fn(On) -> Result<Vec<Rows>>;

/// Each case uses only operations that earlier cases have tested, so the first to fail is the one
/// at fault.
const CASES: [(&str, Case); 13] = [
    ("copy", copy),
    ("matrix product", product),
    ("activation function", map),
    ("elementwise arithmetic", combine),
    ("gather", shuffle),
    ("norm", standardize),
    ("softmax", attention),
    ("RoPE", rotate),
    ("convolution", convolve),
    ("delta rule", delta_rule),
    ("selective scan", selective_scan),
    ("sum of squares", summarize),
    ("rounding of activations", fake_quant),
];

/// Fails unless every operation agrees with the CPU's.
pub fn tested_runner(gpu: &Gpu) -> Result<GpuRunner> {
    let device = GpuRunner::untested(gpu)?;
    for (name, case) in CASES {
        let expected = case(On(None))?;
        let found = case(On(Some(&device)))?;
        for (expected, found) in expected.into_iter().zip(found) {
            if !agree(expected.host(), &found.into_values()?) {
                let failure = format!("its {name} disagrees with the CPU's in the self-test");
                return Err(blame(device.stream.gpu().name(), failure));
            }
        }
    }
    Ok(device)
}

/// Runs the same tests as [`tested_runner`], for a GPU that is being listed and will not run a
/// model.
pub fn check_operations(gpu: &Gpu) -> Result<()> {
    tested_runner(gpu).map(drop)
}

fn agree(expected: &[f32], found: &[f32]) -> bool {
    let mean = expected.iter().map(|value| value.abs()).sum::<f32>() / expected.len() as f32;
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= TOLERANCE * (a.abs() + mean);
    expected.iter().zip(found).all(is_close)
}

/// Returns pseudo-random values from −1 to 1.
fn random(count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

impl<'a> On<'a> {
    fn stream(self) -> Option<&'a Arc<Stream>> {
        self.0.map(|device| &device.stream)
    }

    fn place(self, rows: Rows) -> Rows {
        rows.on(self.stream())
    }

    fn random(self, tokens: usize, width: usize) -> Rows {
        self.place(Rows::new(random(tokens * width), width))
    }

    /// Returns values far enough from 0 to reach the clamps, and to overflow an unguarded `exp`.
    fn large(self) -> Rows {
        let values = random(TOKENS * 5).into_iter().map(|value| 100.0 * value.powi(7));
        self.place(Rows::new(Vec::from_iter(values), 5))
    }
}

fn copy(on: On) -> Result<Vec<Rows>> {
    let x = on.random(TOKENS, 7);
    Ok(vec![x.clone(), x])
}

/// Tests the matrix product with weights, and the transposed product that sums a Hessian.
fn product(on: On) -> Result<Vec<Rows>> {
    let rows = 130;
    let columns = 21;
    let bytes = Span::owned(Format::BF16.to_bytes(&random(rows * columns)));
    let weights = Matrix::stored(bytes, Format::BF16, rows, columns);
    let x = on.random(TOKENS, columns);
    let y = match on.0 {
        Some(device) => device.multiply(&x, "", &weights)?,
        None => rows::multiply(&x, "", &weights)?,
    };
    let mut gram = Gram::new(Some(rows), columns, on.stream());
    gram.add(&on.random(27, rows), &on.random(27, columns));
    Ok(vec![y, Rows::new(gram.into_values()?, columns)])
}

fn map(on: On) -> Result<Vec<Rows>> {
    use Unary::*;
    let formulas = [Silu, Gelu, Sigmoid, Softplus, SquaredRelu, Times(0.3), SoftCap(0.5)];
    let results =
        formulas.map(|formula| [on.random(TOKENS, 5), on.large()].map(|x| x.map(formula)));
    Ok(results.into_iter().flatten().chain([on.random(TOKENS, 5).map(Exp)]).collect())
}

/// Tests the element-wise operations, with a matrix, a vector, and one number for each token as the
/// other operand.
fn combine(on: On) -> Result<Vec<Rows>> {
    Ok(vec![
        on.random(TOKENS, 5).plus(&on.random(1, 5)),
        on.random(TOKENS, 5).minus(&on.large()),
        on.random(TOKENS, 5).times(&on.random(TOKENS, 1)),
        on.large().combine(Binary::ClampedSwiglu, &on.large()),
    ])
}

fn shuffle(on: On) -> Result<Vec<Rows>> {
    let mut x = on.random(TOKENS, 9);
    let (left, right) = x.split(2);
    let tokens: Vec<_> = (0..TOKENS).rev().step_by(3).collect();
    let chosen = x.gather(&tokens);
    x.add_to(&tokens, &on.random(tokens.len(), 9));
    Ok(vec![Rows::join(&[right, left]), chosen, x])
}

fn standardize(on: On) -> Result<Vec<Rows>> {
    let layer_norm = on.random(5, 150).standardize(150, true, 0.1);
    let rms_norm_of_heads = on.random(5, 150).standardize(25, false, 0.1);
    Ok(vec![layer_norm, rms_norm_of_heads])
}

fn attention(on: On) -> Result<Vec<Rows>> {
    let q = on.random(TOKENS, HEADS.query_width());
    let k = on.random(TOKENS, HEADS.kv_width());
    // As in MLA, a head's V has another length than its K.
    let v = on.random(TOKENS, HEADS.keys * (HEADS.len + 1));
    let plain = Attention {
        heads: HEADS,
        sequences: Sequences(&[SEQUENCE_LEN; 2]),
        scale: 2.0,
        window: Window::causal(None),
        softcap: None,
        sinks: None,
        has_alibi: false,
    };
    let sinks = Some(random(HEADS.queries));
    let window = Window::causal(Some(9));
    let with_everything = Attention { window, softcap: Some(1.5), sinks, has_alibi: true, ..plain };
    let of_encoder = Attention {
        sequences: Sequences(&[3, TOKENS - 3]),
        window: Window::symmetric(Some(8)),
        sinks: None,
        ..plain
    };
    Ok([plain, with_everything, of_encoder].map(|attention| attention.attend(&q, &k, &v)).into())
}

fn rotate(on: On) -> Result<Vec<Rows>> {
    let rotated = |pairs| {
        let rope = Rope { base: 100.0, len: HEADS.len - 2, pairs, scaling: RopeScaling::None };
        let angles = Angles::new(&rope, SEQUENCE_LEN, false).on(on.stream());
        angles.rotate(
            on.random(TOKENS, HEADS.query_width()),
            HEADS.len,
            Sequences(&[SEQUENCE_LEN; 2]),
        )
    };
    Ok(vec![rotated(Pairs::Neighbours), rotated(Pairs::Halves)])
}

fn convolve(on: On) -> Result<Vec<Rows>> {
    Ok(vec![rows::convolve(&on.random(TOKENS, 7), &on.random(7, 4), SEQUENCE_LEN)])
}

fn delta_rule(on: On) -> Result<Vec<Rows>> {
    let heads = DeltaHeads { keys: 2, values: 4, len: 10 };
    // Short keys and gates from 0 to 1 keep the state from growing.
    let qkv = on.random(TOKENS, heads.qkv_width()).scaled(0.4);
    let gates = on.random(TOKENS, 2 * heads.values).map(Unary::Sigmoid);
    let run =
        |are_tiled| DeltaRule { heads, are_tiled, sequence_len: SEQUENCE_LEN }.run(&qkv, &gates);
    Ok(vec![run(false), run(true)])
}

fn selective_scan(on: On) -> Result<Vec<Rows>> {
    let heads = MambaHeads { count: 6, len: 7, groups: 2, state_len: 5 };
    let xbc = on.random(TOKENS, heads.xbc_width());
    // Decays from 0 to 1 keep the state from growing.
    let steps = on.random(TOKENS, 2 * heads.count).map(Unary::Sigmoid);
    Ok(vec![SelectiveScan { heads, sequence_len: SEQUENCE_LEN }.run(&xbc, &steps)])
}

/// Tests the column statistics over two batches, since the second has to keep what the first found.
fn summarize(on: On) -> Result<Vec<Rows>> {
    let mut observer = Observer::new(19, false, on.0);
    observer.add(&on.random(TOKENS, 19));
    observer.add(&on.random(3, 19));
    let found = observer.finish()?;
    let squares = found.squares.iter().map(|&sum| sum as f32).collect();
    Ok([squares, found.least, found.greatest].map(|values| Rows::new(values, 19)).into())
}

/// A GPU's division may round a tie the other way, so no value here is near a tie. For that reason
/// the largest magnitude is positive: a negative one would scale to exactly a tie.
fn fake_quant(on: On) -> Result<Vec<Rows>> {
    let group = [1.83, -0.61, 0.137, 0.0, 1.31, -1.07, 0.043, 0.779];
    let groups = [1.0, 0.011, 37.0].map(|size| group.map(|value| size * value).repeat(9));
    let [e2m1, e4m3] = [Minifloat::E2M1, Minifloat::E4M3].map(CodeGrid::of_float);
    let formulas = [
        FakeQuant { grid: CodeGrid::of_integers(4), group_len: None, scale: Scale::Absmax },
        FakeQuant { grid: e4m3, group_len: None, scale: Scale::Static(0.03) },
        FakeQuant { grid: e2m1, group_len: Some(8), scale: Scale::Mx },
        FakeQuant { grid: e2m1, group_len: Some(8), scale: Scale::Nvfp4(7.0) },
    ];
    let x = on.place(Rows::new(groups.concat(), 72));
    Ok(formulas.map(|formula| x.clone().fake_quant(formula)).into())
}
