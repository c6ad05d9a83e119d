// Fits x ≈ scale · q + offset, with q from 0 to top and an offset that is not positive: ggml's
// `make_qkx2_quants` and `make_qkx3_quants`.

// ggml's `rmin`, `rdelta` and `nstep` + 1. Candidate k multiplies x − offset by
// (top + first + step · k) / (max − offset).
struct Sweep {
    first: f32,
    step: f32,
    count: u32,
    // ggml's `use_mad`: minimize Σw·|error| instead of Σw·error².
    absolute_error: bool,
}

// What ggml passes to `make_qkx3_quants`, in every format with an imatrix.
const WEIGHTED_SWEEP = Sweep(-0.9, 0.05, 37u, false);

struct AffineFit {
    scale: f32,
    offset: f32,
    // The winning candidate's codes are round((x − origin) · multiplier).
    origin: f32,
    multiplier: f32,
}

fn affine_code(fit: AffineFit, x: f32, top: f32) -> f32 {
    return scaled_level(fit.multiplier, sub(x, fit.origin), 0.0, top);
}

// Each candidate rounds the values, then refits scale and offset by least squares. The least error
// wins. A winner's offset is where the next candidate starts, so the order matters.
fn fit_affine(x: ptr<function, SubBlock>, w: ptr<function, SubBlock>, top: f32, sweep: Sweep) -> AffineFit {
    let range = extremes(x);
    let start = choose(range.min <= 0.0, range.min, 0.0);
    let span = sub(range.max, start);
    let multiplier = ratio(top, span);
    var fit = AffineFit(ratio(1.0, multiplier), start, start, multiplier);

    var q: SubBlock;
    var sum_w = 0.0;
    var sum_x = 0.0;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        q[i] = affine_code(fit, x[i], top);
        sum_w = add(sum_w, w[i]);
        sum_x = add(sum_x, mul(w[i], x[i]));
    }
    var best_error = affine_error(x, w, &q, fit, sweep);
    // An error of one rounding step, 2⁻²⁵ of the span, must not vanish when it is squared.
    need(is_zero(span) || exponent(sum_w) + 2 * exponent(span) >= -70);

    // With an imatrix the count can vary between blocks, but a loop of constant length is cheaper.
    for (var k = 0u; k < select(sweep.count, WEIGHTED_SWEEP.count, WEIGHTED); k++) {
        let levels = add(add(sweep.first, mul(sweep.step, f32(k))), top);
        var trial = AffineFit(0.0, 0.0, fit.offset, ratio(levels, sub(range.max, fit.offset)));
        var sum_q = 0.0;
        var sum_qq = 0.0;
        var sum_xq = 0.0;
        for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
            q[i] = affine_code(trial, x[i], top);
            let wq = mul(w[i], q[i]);
            sum_q = add(sum_q, wq);
            sum_qq = add(sum_qq, mul(wq, q[i]));
            sum_xq = add(sum_xq, mul(wq, x[i]));
        }
        let determinant = cross_difference(sum_w, sum_qq, sum_q, sum_q);
        if (determinant <= 0.0) | (k >= sweep.count) {
            continue;
        }
        let offset = div(cross_difference(sum_qq, sum_x, sum_q, sum_xq), determinant);
        // A positive offset cannot be stored, and the line then goes through zero.
        let through_zero = offset > 0.0;
        trial.offset = choose(!through_zero, offset, 0.0);
        trial.scale = div(
            select(cross_difference(sum_w, sum_xq, sum_x, sum_q), sum_xq, through_zero),
            select(determinant, sum_qq, through_zero),
        );
        let error = affine_error(x, w, &q, trial, sweep);
        if error < best_error {
            best_error = error;
            fit = trial;
        }
    }
    return fit;
}

fn affine_error(
    x: ptr<function, SubBlock>,
    w: ptr<function, SubBlock>,
    q: ptr<function, SubBlock>,
    fit: AffineFit,
    sweep: Sweep,
) -> f32 {
    var error = 0.0;
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        let difference = sub(add(mul(fit.scale, q[i]), fit.offset), x[i]);
        let size = select(mul(difference, difference), abs(difference), sweep.absolute_error);
        error = add(error, mul(w[i], size));
    }
    return error;
}
