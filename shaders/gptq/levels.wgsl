// GPTQ for the formats with levels. Its twin is src/backend/cpu/formats/high_effort.rs.

// As in `fit_line_again` on the CPU: no polishing, and one candidate fewer.
const REFIT_CANDIDATES = CANDIDATES - 1u;

fn encode_panel() {
    if UNEVEN {
        tabulate_uneven_levels();
    }
    enter_panel();

    // A super-block is a whole panel. Its `d` and `dmin` are fitted before any column is rounded.
    var factors: Line;
    var first_line: Line;
    if SCALES_CODED {
        sub_block = member;
        var surveyed: Survey;
        var line: Line;
        if member < SUB_BLOCKS {
            surveyed = survey(member);
            line = fit_line(surveyed);
        }
        factors = fit_factors(surveyed, &line, member < SUB_BLOCKS);
        first_line = Line(gather(line.scale)[0], gather(line.offset)[0], 0.0);
    }

    for (var j = params.zero; j < PANEL / SUB_BLOCK_LEN; j++) {
        work_for(row * (PANEL / BLOCK_LEN) + j / SUB_BLOCKS);
        var line: Line;
        if SCALES_CODED {
            line = settle_codes(j, first_line, factors);
        } else if SCALES_GIVEN {
            line = settle_given(j);
        } else {
            line = settle_floats(j);
        }
        round_sub_block(j, line);
    }
    store_strip();
}

// Here and below, a redundant `%` shows the compiler that an index needs no bounds clamp.
fn terms(j: u32, i: u32) -> Terms {
    let quad = j % (PANEL / SUB_BLOCK_LEN) * (SUB_BLOCK_LEN / 4u) + i / 4u;
    return Terms(values[quad * ROWS + row], side_quad(COSTS_AT / 4u + quad));
}

// Each member leaves its trial on the board, where `best_trial` finds it after a barrier.
fn post_trial(trial: Refit) {
    board[lane] = trial.error;
    board[WORKGROUP_SIZE + lane] = trial.line.scale;
    board[2u * WORKGROUP_SIZE + lane] = trial.line.offset;
    board[3u * WORKGROUP_SIZE + lane] = trial.line.zero_point;
}

// The best trial of the row's first `count` members, the first on a tie.
fn best_trial(count: u32) -> Refit {
    var least = board[row];
    var best = 0u;
    for (var other = 1u; other < count; other++) {
        let error = board[other * ROWS + row];
        best = select(best, other, error < least);
        least = min(least, error);
    }
    let at = best * ROWS + row;
    let line = Line(board[WORKGROUP_SIZE + at], board[2u * WORKGROUP_SIZE + at], board[3u * WORKGROUP_SIZE + at]);
    return Refit(line, least);
}

fn try_candidates(j: u32, count: u32) {
    if member < count {
        let surveyed = survey(j);
        let start = candidate(member, surveyed.range);
        post_trial(refit(start, measure(surveyed, start)));
    }
    workgroupBarrier();
}

// Each `settle_*` stores the scale and offset of sub-block `j`, and returns them to member 0.

fn settle_codes(j: u32, first_line: Line, factors: Line) -> Line {
    var line = first_line;
    if j > 0u {
        try_candidates(j, REFIT_CANDIDATES);
        if member < NEIGHBOURS {
            line = best_trial(REFIT_CANDIDATES).line;
        }
        workgroupBarrier();
    }
    if member < NEIGHBOURS {
        let codes = neighbour(member, in_codes(line, factors));
        post_trial(Refit(codes, measure(survey(j), product(codes, factors)).rr));
    }
    workgroupBarrier();
    if member == 0u {
        line = store_codes(j, best_trial(NEIGHBOURS).line, factors);
    }
    return line;
}

fn settle_floats(j: u32) -> Line {
    try_candidates(j, CANDIDATES);
    if member > 0u {
        return Line();
    }
    let surveyed = survey(j);
    var best = best_trial(CANDIDATES);
    for (var turn = params.zero; turn < POLISHING_ROUNDS; turn++) {
        let trial = refit(best.line, measure(surveyed, best.line));
        if trial.error < best.error {
            best = trial;
        }
    }
    return store_line(j % SUB_BLOCKS, best.line);
}

fn settle_given(j: u32) -> Line {
    let at = ROW_INPUTS_AT + 2u * row_index;
    let zero_point = select(0.0, sub(checked_row_input(at + 1u), GIVEN_ORIGIN), SHIFT_ZERO_POINT);
    let line = Line(checked_row_input(at), 0.0, zero_point);
    put_scales(j % SUB_BLOCKS, stored_bits(line.scale), to_code(zero_point));
    return line;
}

// Member 0 rounds eight columns, and then all members propagate those errors.
fn round_sub_block(j: u32, line: Line) {
    var multiplier = 0.0;
    if member == 0u {
        multiplier = ratio(1.0, line.scale);
    }
    var seen = NO_MAGNITUDES;
    for (var step = j * (SUB_BLOCK_LEN / 8u); step < (j + 1u) * (SUB_BLOCK_LEN / 8u); step++) {
        let quad = 2u * step % QUADS;
        if member == 0u {
            let first = round_quad(quad, values[quad * ROWS + row], line, multiplier);
            let next = pass_errors_on(first, quad, quad + 1u, values[(quad + 1u) * ROWS + row]);
            let second = round_quad(quad + 1u, next, line, multiplier);
            errors[row] = first;
            errors[ROWS + row] = second;
            seen = including(including(seen, first), second);
        }
        pass_octet_on(quad);
    }
    // No entry of U is under 2⁻⁴⁰ unless it is zero, so with this no product was subnormal.
    need(are_within(seen, -54, 32));
}

// Rounds four columns in turn, each updated by the errors before it. Returns their errors.
fn round_quad(quad: u32, corrected: vec4<f32>, line: Line, multiplier: f32) -> vec4<f32> {
    var x = corrected;
    var codes: vec4<u32>;
    var own: vec4<f32>;
    var stored = line;
    if SCALES_GIVEN {
        stored = as_stored(line);
    }
    for (var k = 0u; k < 4u; k++) {
        let q = level(line, x[k], multiplier);
        codes[k] = code_of(line, q);
        own[k] = shortened(sub(x[k], value_of(line, q)));
        x[k] = value_of(stored, q);
        let shares = side_quad(quad * PANEL + quad + k * QUADS);
        for (var later = k + 1u; later < 4u; later++) {
            x[later] = sub_short_product(x[later], own[k], shares[later]);
        }
    }
    put_codes(4u * quad % BLOCK_LEN, codes);
    values[quad * ROWS + row] = x;
    return own;
}
