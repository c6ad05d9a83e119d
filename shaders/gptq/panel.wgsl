// GPTQ on one panel of 256 columns. Its twin is src/backend/cpu/formats/high_effort.rs.
//
// Columns depend on each other, so 32 invocations, the members, share a row: each takes one
// candidate in a search, and four later columns when an error is propagated. Rows vary fastest, so
// that a step which needs few members leaves whole waves idle.

const ROWS = WORKGROUP_BLOCKS * BLOCK_LEN / PANEL;
const MEMBERS = WORKGROUP_SIZE / ROWS;
const QUADS = PANEL / 4u;

// As in `fit_line_again` on the CPU: no polishing, and one candidate fewer.
const REFIT_CANDIDATES = CANDIDATES - 1u;

// The panel with GPTQ's updates so far. Once rounded, a quad holds its dequantized values.
var<workgroup> values: array<vec4<f32>, QUADS * ROWS>;
// The errors of the two quads that were rounded last.
var<workgroup> errors: array<vec4<f32>, 2u * ROWS>;
// For the unit of each row's strip: the bits of the largest magnitude, and a sum of squares.
var<workgroup> strip_absmaxes: array<atomic<u32>, ROWS>;
var<workgroup> strip_squares: array<atomic<u32>, ROWS>;

// The row's index within the workgroup, and within the batch.
var<private> row: u32;
var<private> row_index: u32;
var<private> member: u32;

fn encode_panel() {
    row = lane % ROWS;
    row_index = group_index * ROWS + row;
    member = lane / ROWS;
    own_block = row * (PANEL / BLOCK_LEN);
    if UNEVEN {
        tabulate_uneven_levels();
    }
    load_panel();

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

fn weights_of(quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(source_bits(row_index * PANEL + 4u * quad));
}

fn load_panel() {
    var seen = NO_MAGNITUDES;
    for (var quad = member; quad < QUADS; quad += MEMBERS) {
        let x = weights_of(quad);
        let owed = bitcast<vec4<f32>>(source[owed_at(row_index) / 4u + quad]);
        values[quad * ROWS + row] = vec4(add(x.x, owed.x), add(x.y, owed.y), add(x.z, owed.z), add(x.w, owed.w));
        // A corrected value that is out of range shows in its error.
        seen = including(seen, x);
    }
    check_values(seen);
    workgroupBarrier();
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
        workgroupBarrier();
        for (var later = quad + 2u + member; later < QUADS; later += MEMBERS) {
            let x = pass_errors_on(errors[row], quad, later, values[later * ROWS + row]);
            values[later * ROWS + row] = pass_errors_on(errors[ROWS + row], quad + 1u, later, x);
        }
        workgroupBarrier();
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

// The nearest number with 12 significant bits, ties away from zero.
fn shortened(x: f32) -> f32 {
    return bitcast<f32>((bitcast<u32>(x) + 0x800u) & ~0xfffu);
}

// x[i] −= Σ error[k] · U[k, i], for k in quad `rounded` and i in quad `later`.
fn pass_errors_on(own: vec4<f32>, rounded: u32, later: u32, uncorrected: vec4<f32>) -> vec4<f32> {
    var x = uncorrected;
    for (var k = 0u; k < 4u; k++) {
        let shares = side_quad(rounded * PANEL + later + k * QUADS);
        for (var i = 0u; i < 4u; i++) {
            x[i] = sub_short_product(x[i], own[k], shares[i]);
        }
    }
    return x;
}

// Writes W − Q of the row as a strip, behind the blocks. Each member has eight values of it.
fn store_strip() {
    var error: array<f32, 8>;
    var absmax = 0u;
    for (var i = 0u; i < 8u; i++) {
        let quad = 2u * member + i / 4u;
        error[i] = sub(weights_of(quad)[i % 4u], values[quad * ROWS + row][i % 4u]);
        absmax = max(absmax, magnitude_bits(error[i]));
    }
    atomicMax(&strip_absmaxes[row], absmax);
    workgroupBarrier();
    let power = max(i32(atomicLoad(&strip_absmaxes[row]) >> 23u) - 127, -40);
    var total = 0u;
    for (var i = 0u; i < 8u; i++) {
        let bound = to_code(round_product(abs(error[i]), power_of_two(6 - power))) + 1u;
        total += bound * bound;
    }
    atomicAdd(&strip_squares[row], total);
    workgroupBarrier();
    let unit_power = power - 6 - (i32(countLeadingZeros(atomicLoad(&strip_squares[row]))) - 8) / 2;

    let strip = row_count() * PANEL / 2u + row_index * STRIP_VECTORS * 4u;
    for (var pair = 0u; pair < 4u; pair++) {
        let low = to_code(round_product(error[2u * pair], power_of_two(-unit_power)));
        let high = to_code(round_product(error[2u * pair + 1u], power_of_two(-unit_power)));
        encoded[strip + 4u * member + pair] = (low & 0xffffu) | (high << 16u);
    }
    if member == 0u {
        encoded[strip + PANEL / 2u] = bitcast<u32>(power_of_two(unit_power));
    }
}

fn power_of_two(power: i32) -> f32 {
    return bitcast<f32>(u32(power + 127) << 23u);
}
