// Fits x ≈ scale · q with q from 0 to top, for the scales and minimums of sub-blocks.

struct PositiveFit {
    scale: f32,
    q: Scales,
}

fn greatest(x: ptr<function, Scales>) -> f32 {
    var found = 0.0;
    for (var i = 0u; i < SUB_BLOCKS; i++) {
        found = choose(x[i] > found, x[i], found);
    }
    return found;
}

fn positive_codes(x: ptr<function, Scales>, multiplier: f32, top: f32) -> Scales {
    var q: Scales;
    for (var i = 0u; i < SUB_BLOCKS; i++) {
        q[i] = scaled_level(multiplier, x[i], 0.0, top);
    }
    return q;
}

// Round-to-nearest with scale = max / top, as ggml does without an imatrix.
fn round_positive(x: ptr<function, Scales>, top: f32) -> PositiveFit {
    let largest = greatest(x);
    return PositiveFit(div(largest, top), positive_codes(x, ratio(top, largest), top));
}

// ggml's `make_qp_quants`: maps the maximum to top − 0.4 … top + 0.4, and refines the best fit.
fn fit_positive(x: ptr<function, Scales>, w: ptr<function, Scales>, top: f32) -> PositiveFit {
    let largest = greatest(x);
    if largest < NEGLIGIBLE {
        return PositiveFit();
    }
    var best_multiplier = 0.0;
    var best_error = 0.0;
    for (var k = 0; k < 9; k++) {
        let multiplier = div(add(mul(0.1, centre_first(k, 4)), top), largest);
        let scale = div(1.0, multiplier);
        var error = 0.0;
        for (var i = 0u; i < SUB_BLOCKS; i++) {
            let difference = sub(x[i], mul(scale, scaled_level(multiplier, x[i], 0.0, top)));
            error = add(error, mul_checked(mul_checked(w[i], difference), difference));
        }
        if k == 0 || error < best_error {
            best_multiplier = multiplier;
            best_error = error;
        }
    }
    var q = positive_codes(x, best_multiplier, top);
    let scale = descend(x, w, &q, 0.0, top);
    return PositiveFit(scale, q);
}
