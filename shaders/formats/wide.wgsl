// Any integer format by the wide search, with or without error feedback. The format's own file
// says only where its codes and scales go, in `put_code` and `put_scales`.

// Even a column that no input reaches counts for this much of the block's most important one.
const LEAST_COST = 0x1p-16f;

fn encode_wide() {
    find_costs();
    if !FEEDBACK {
        favour_large_values();
    }
    var factors: Line;
    if SCALES_CODED {
        factors = fit_factors();
        put(FACTORS_AT, 0u, stored_bits(factors.scale));
        // Where a format has no minimums, this is zero.
        put(FACTORS_AT + 2u, 0u, stored_bits(neg(factors.offset)));
    }

    for (var j = 0u; j < SUB_BLOCKS; j++) {
        let line = store_line(j, factors);
        let multiplier = ratio(1.0, line.scale);
        for (var i = j * SUB_BLOCK_LEN; i < (j + 1u) * SUB_BLOCK_LEN; i++) {
            let q = level(line, values[i], multiplier);
            put_code(i, code_of(add(q, line.zero_point)));
            let error = residual(line, values[i], q);
            for (var later = i + 1u; FEEDBACK && later < BLOCK_LEN; later++) {
                values[later] = sub(values[later], mul_checked(error, side_inputs[i * BLOCK_LEN + later]));
            }
        }
    }
}

// Settles the line of sub-block `j`, and returns it as a decoder will read it.
fn store_line(j: u32, factors: Line) -> Line {
    if !SCALES_GIVEN && (!SCALES_CODED || (FEEDBACK && j > 0u)) {
        lines[j] = fit_line(j);
    }
    if SCALES_CODED {
        let codes = fit_codes(j, factors);
        put_scales(j, to_code(sub(codes.scale, LOW_CODE)), to_code(codes.offset));
        return product(codes, factors);
    }
    var line = as_stored(lines[j]);
    if SCALES_GIVEN {
        line = Line(row_input(0u), 0.0, select(0.0, sub(row_input(1u), GIVEN_ORIGIN), SHIFT_ZERO_POINT));
    }
    put_scales(j, stored_bits(line.scale), stored_bits(line.offset) | to_code(line.zero_point));
    return line;
}

fn find_costs() {
    var greatest = 0.0;
    for (var i = 0u; WEIGHTED && i < BLOCK_LEN; i++) {
        greatest = max(greatest, importance(i));
    }
    for (var i = 0u; i < BLOCK_LEN; i++) {
        values[i] = load(i);
        costs[i] = 1.0;
        if greatest > 0.0 {
            costs[i] = add(div(importance(i), greatest), LEAST_COST);
        }
    }
}

// A model suffers more from a clipped outlier than its squared error says. Feedback makes up for
// that error in other columns, and needs no such bias.
fn favour_large_values() {
    for (var first = 0u; first < BLOCK_LEN; first += SUB_BLOCK_LEN) {
        let multiplier = ratio(1.0, root(div(sum_of_squares(first, SUB_BLOCK_LEN), f32(SUB_BLOCK_LEN))));
        for (var i = first; i < first + SUB_BLOCK_LEN; i++) {
            costs[i] = mul(costs[i], add(mul(abs(values[i]), multiplier), 1.0));
        }
    }
}

// Counted from the lowest level.
fn code_of(level: f32) -> u32 {
    return select(to_code(sub(level, LOW_LEVEL)), nearest_code(level), UNEVEN);
}
