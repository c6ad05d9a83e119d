// GPTQ for IQ1, IQ2 and IQ3. Its twin is `encode_with_feedback` in src/backend/cpu/formats/lattice.rs.

const OCTETS = SUB_BLOCK_LEN / 8u;

// Eight values take two searches of the grid in IQ1 (each shift) and IQ3 (each group), and one in IQ2.
const SEARCHES = SHIFTS * 8u / GROUP_LEN;

struct Octet {
    costs: vec2<f32>,
    points: vec2<u32>,
    signs: u32,
}

// What a sub-block's trials settle.
struct Settled {
    scale_code: f32,
    is_down: bool,
}

// The cost above which a column is salient. Member 0 also has the two sums for `refit_d`.
var<private> salient: f32;
var<private> pull: f32;
var<private> sum_qq: f32;

fn encode_panel() {
    enter_panel();
    let d = first_d();
    let stored_step = mul(d, UNIT);
    let step = mul(stored_step, SEARCHED_PER_STORED);

    for (var j = params.zero; j < SUB_BLOCKS; j++) {
        let first_quad = j * SUB_BLOCK_LEN / 4u;
        let guess = div(absmax_of(first_quad, SUB_BLOCK_LEN / 4u), ABSMAX_LEVEL);
        let centre = sub(mul(guess, ratio(0.5, step)), 0.5 * f32(WINDOW));
        let first_code = nearest_level(centre, 0.0, f32(SCALE_CODES - WINDOW));
        var settled = Settled(add(first_code, f32(member / OCTETS)), false);
        var signs = 0u;
        // In turn 0 each member tries one scale on one octet. Then member 0 rounds them in order.
        // It is one loop, so that the large `nearest_point` is compiled once.
        for (var turn = params.zero; turn <= OCTETS; turn++) {
            let quad = first_quad + 2u * select(turn - 1u, member % OCTETS, turn == 0u);
            var found: Octet;
            if member < select(1u, WINDOW * OCTETS, turn == 0u) {
                found = search_octet(quad, mul(step, odd_multiple(settled.scale_code)));
            }
            if turn == 0u {
                board[lane] = found.costs.x;
                board[WORKGROUP_SIZE + lane] = found.costs.y;
                workgroupBarrier();
                settled = best_scale(first_code);
                continue;
            }
            if member == 0u {
                let is_down = select(settled.is_down, found.costs.y < found.costs.x, SHIFTED_GROUP);
                round_octet(quad, found, is_down, mul(stored_step, odd_multiple(settled.scale_code)));
                signs |= found.signs << (8u * turn - 8u);
            }
            pass_octet_on(quad);
        }
        if member == 0u {
            put_scale(j, to_code(settled.scale_code), signs);
        }
    }
    refit_d(d);
    store_strip();
}

fn first_d() -> f32 {
    var total = 0.0;
    for (var quad = params.zero; quad < QUADS; quad++) {
        let w = side_quad(COSTS_AT / 4u + quad);
        total = add(add(add(add(total, w.x), w.y), w.z), w.w);
    }
    salient = mul(total, SALIENT_PER_SUM);
    var found = vec4(0.0);
    for (var quad = params.zero; quad < QUADS; quad++) {
        let is_salient = side_quad(COSTS_AT / 4u + quad) > vec4(salient);
        found = max(found, select(vec4(0.0), abs(values[quad * ROWS + row]), is_salient));
    }
    let reaching = mul(max(max(found.x, found.y), max(found.z, found.w)), D_PER_SALIENT);
    return bitcast<f32>(widen_half(checked_half(max(mul(absmax_of(0u, QUADS), D_PER_ABSMAX), reaching))));
}

// Stores `d`, and rescales the dequantized `values`. Each is `d` times a short number, so that is exact.
fn refit_d(d: f32) {
    if member == 0u {
        let change = min(max(ratio(pull, sum_qq), -0.5), 1.0);
        let half = checked_half(mul(d, add(change, 1.0)));
        put_d(half);
        board[row] = bitcast<f32>(widen_half(half));
    }
    workgroupBarrier();
    for (var quad = 2u * member; quad < 2u * member + 2u; quad++) {
        var x = values[quad * ROWS + row];
        for (var k = 0u; k < 4u; k++) {
            x[k] = mul(ratio(x[k], d), board[row]);
        }
        values[quad * ROWS + row] = x;
    }
}

fn absmax_of(first_quad: u32, quads: u32) -> f32 {
    var found = vec4(0.0);
    for (var quad = first_quad; quad < first_quad + quads; quad++) {
        found = max(found, abs(values[quad * ROWS + row]));
    }
    return max(max(found.x, found.y), max(found.z, found.w));
}

fn search_octet(quad: u32, scale: f32) -> Octet {
    var x: SubBlock;
    var w: SubBlock;
    for (var i = 0u; i < 2u; i++) {
        let bits = bitcast<vec4<u32>>(values[(quad + i) * ROWS + row]);
        set_quad(&x, 4u * i, bitcast<vec4<f32>>(select(bits, vec4(0u), bits == vec4(SIGN))));
        set_quad(&w, 4u * i, side_quad(COSTS_AT / 4u + quad + i));
    }
    var found: Octet;
    found.signs = split_signs(&x, &w) & 0xffu;
    for (var search = params.zero; search < SEARCHES; search++) {
        let is_second = search == 1u;
        let is_upper = is_second && GROUP_LEN == 4u;
        var group: Group;
        for (var i = 0u; i < GROUP_LEN; i++) {
            let sign = (found.signs >> select(i, i + 4u, is_upper)) << 31u;
            group.x[i] = bitcast<f32>(bitcast<u32>(select(x[i], x[i + 4u], is_upper)) ^ sign);
            group.w[i] = select(w[i], w[i + 4u], is_upper);
        }
        var costs = costs_at(scale, select(SHIFT, -SHIFT, is_second), &group);
        let nearest = nearest_point(&costs);
        found.costs = vec2(select(nearest.cost, found.costs.x, is_second), nearest.cost);
        found.points = vec2(select(nearest.point, found.points.x, is_second), nearest.point) & vec2(0xffffu);
    }
    return found;
}

// The scale and shift with the least cost on the board, the first on a tie.
fn best_scale(first_code: f32) -> Settled {
    var best: Settled;
    var least = GREATEST_COST;
    for (var k = 0u; k < WINDOW; k++) {
        var up = 0.0;
        var down = 0.0;
        for (var octet = 0u; octet < OCTETS; octet++) {
            let at = (k * OCTETS + octet) * ROWS + row;
            let second = board[WORKGROUP_SIZE + at];
            up = add(up, select(board[at], min(board[at], second), SHIFTED_GROUP));
            down = add(down, second);
            if GROUP_LEN == 4u {
                up = add(up, second);
            }
        }
        let is_down = SHIFTS == 2u && down < up;
        if select(up, down, is_down) < least {
            least = select(up, down, is_down);
            best = Settled(add(first_code, f32(k)), is_down);
        }
    }
    return best;
}

// Stores the points, and leaves the octet's dequantized `values` and its `errors`.
fn round_octet(quad: u32, found: Octet, is_down: bool, scale: f32) {
    let points = select(found.points, found.points.yy | vec2(SHIFTED_DOWN), is_down);
    let grid = ROW_INPUTS_AT + 2u * row_count() + params.earlier_panels * PANEL * STRIP_VECTORS * 4u;
    for (var g = 0u; g < 8u / GROUP_LEN; g++) {
        put_point(4u * quad / GROUP_LEN + g, position_of(points[g], grid), points[g] >> 16u);
    }
    for (var own = quad; own < quad + 2u; own++) {
        var x = values[own * ROWS + row];
        if own > quad {
            x = pass_errors_on(errors[row], quad, own, x);
        }
        var error: vec4<f32>;
        for (var k = 0u; k < 4u; k++) {
            let i = 4u * (own - quad) + k;
            let magnitude = mul(scale, level_of(points[i / GROUP_LEN], i % GROUP_LEN));
            let stored = bitcast<f32>(bitcast<u32>(magnitude) ^ ((found.signs >> i) << 31u));
            let w = side_quad(COSTS_AT / 4u + own)[k];
            let missed = sub(x[k], stored);
            sum_qq = add(sum_qq, mul(mul(stored, w), stored));
            if w > salient {
                pull = add(pull, mul(mul(stored, w), missed));
            }
            error[k] = shortened(missed);
            x[k] = stored;
            let shares = side_quad(own * PANEL + own + k * QUADS);
            for (var later = k + 1u; later < 4u; later++) {
                x[later] = sub_short_product(x[later], error[k], shares[later]);
            }
        }
        values[own * ROWS + row] = x;
        errors[(own - quad) * ROWS + row] = error;
        need(are_within(including(NO_MAGNITUDES, error), -54, 32));
    }
}
