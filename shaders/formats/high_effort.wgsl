// Encodes a block with the search of `Effort::High`. Each format supplies only its bit layout.
//
// The search sums over all weights that share a scale, so here one invocation takes them all. The
// host passes each column's error weight (`column_costs`) in place of the imatrix.

// A longer sub-block would not fit in registers, and is loaded again for each candidate.
const IS_HELD = SUB_BLOCK_LEN <= 32u;

var<private> held: array<Terms, select(1u, SUB_BLOCK_LEN / 4u, IS_HELD)>;
var<private> inverse_rms: f32;

fn encode_high_effort() {
    if UNEVEN {
        tabulate_uneven_levels();
    }
    var seen = NO_MAGNITUDES;
    var sum_xx = 0.0;
    for (var i = loop_start(); i < SUB_BLOCK_LEN; i += 4u) {
        let x = load_quad(i);
        seen = including(seen, x);
        for (var k = 0u; k < 4u; k++) {
            sum_xx = add(sum_xx, mul(x[k], x[k]));
        }
    }
    check_values(seen);
    inverse_rms = ratio(1.0, root(div(sum_xx, f32(SUB_BLOCK_LEN))));
    for (var i = 0u; IS_HELD && i < SUB_BLOCK_LEN; i += 4u) {
        held[i / 4u] = load_terms(i);
    }

    let surveyed = survey(sub_block);
    var line = fit_line(surveyed);
    if SCALES_CODED {
        let factors = fit_factors(surveyed, &line, true);
        line = store_codes(sub_block, fit_codes(surveyed, line, factors), factors);
    } else {
        line = store_line(sub_block, line);
    }

    let multiplier = ratio(1.0, line.scale);
    for (var i = loop_start(); i < SUB_BLOCK_LEN; i += 4u) {
        let x = terms(sub_block, i).x;
        var codes: vec4<u32>;
        for (var k = 0u; k < 4u; k++) {
            codes[k] = code_of(line, level(line, x[k], multiplier));
        }
        put_codes(sub_block * SUB_BLOCK_LEN + i, codes);
    }
}

fn terms(own: u32, i: u32) -> Terms {
    if IS_HELD {
        return held[i / 4u];
    }
    return load_terms(i);
}

// Multiplies each `w` by 1 + |x| / rms: clipping an outlier hurts more than its squared error says.
fn load_terms(i: u32) -> Terms {
    var quad = Terms(load_quad(i), vec4(1.0));
    if WEIGHTED {
        quad.w = importance_quad(i);
    }
    for (var k = 0u; k < 4u; k++) {
        let raise = add(mul(abs(quad.x[k]), inverse_rms), 1.0);
        quad.w[k] = select(raise, mul(quad.w[k], raise), WEIGHTED);
    }
    return quad;
}
