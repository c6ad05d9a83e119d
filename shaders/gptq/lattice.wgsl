// GPTQ for IQ1, IQ2 and IQ3. Its twin is `encode_with_feedback` in src/backend/cpu/formats/lattice.rs.

// Two in IQ3, and one otherwise.
const OCTET_GROUPS = 8u / GROUP_LEN;

// A group with GPTQ's updates so far, and the signs of its octet.
struct SignedGroup {
    group: Group,
    signs: u32,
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
        let scaling = scaling_of(absmax_of(first_quad, SUB_BLOCK_LEN / 4u), step);
        let shortlist = shortlist_together(first_quad, scaling);
        var fit = trial_of(shortlist, member / GROUPS % TRIALS);
        var signs = 0u;
        var points = vec2(0u);
        // In turn 0 each member makes one trial on one group. Then member 0 rounds them in order.
        for (var turn = params.zero; turn <= GROUPS; turn++) {
            let g = select(turn - 1u, member % GROUPS, turn == 0u);
            var own: SignedGroup;
            var found: GroupFit;
            if member < select(1u, TRIALS * GROUPS, turn == 0u) {
                own = corrected_group(first_quad, g);
                var group = own.group;
                found = fit_group(g, &group, scaling, fit, turn == 0u);
            }
            if turn == 0u {
                board[lane] = found.cost;
                workgroupBarrier();
                fit = best_trial(posted_ranking(), shortlist, scaling);
                continue;
            }
            points = vec2(select(points.y, found.point, OCTET_GROUPS == 1u), found.point);
            if turn % OCTET_GROUPS != 0u {
                continue;
            }
            let octet = turn / OCTET_GROUPS - 1u;
            if member == 0u {
                round_octet(first_quad + 2u * octet, points, own.signs, mul(stored_step, odd_multiple(fit.code)));
                signs |= own.signs << (8u * octet);
            }
            pass_octet_on(first_quad + 2u * octet);
        }
        if member == 0u {
            put_scale(j, fit.code, signs);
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

// Group `g` of the sub-block that starts at `first_quad`.
fn corrected_group(first_quad: u32, g: u32) -> SignedGroup {
    let quad = first_quad + 2u * (g / OCTET_GROUPS);
    var x: SubBlock;
    var w: SubBlock;
    for (var i = 0u; i < 2u; i++) {
        let bits = bitcast<vec4<u32>>(values[(quad + i) * ROWS + row]);
        set_quad(&x, 4u * i, bitcast<vec4<f32>>(select(bits, vec4(0u), bits == vec4(SIGN))));
        set_quad(&w, 4u * i, side_quad(COSTS_AT / 4u + quad + i));
    }
    var own: SignedGroup;
    own.signs = split_signs(&x, &w) & 0xffu;
    let is_upper = g % OCTET_GROUPS == 1u;
    for (var i = 0u; i < GROUP_LEN; i++) {
        let sign = (own.signs >> select(i, i + 4u, is_upper)) << 31u;
        own.group.x[i] = bitcast<f32>(bitcast<u32>(select(x[i], x[i + 4u], is_upper)) ^ sign);
        own.group.w[i] = select(w[i], w[i + 4u], is_upper);
    }
    return own;
}

// Each member rounds one group at a few scales. Then one member for each scale adds up its groups.
fn shortlist_together(first_quad: u32, scaling: Scaling) -> Shortlist {
    let g = member % GROUPS;
    var group = corrected_group(first_quad, g).group;
    var weights = group_weights(&group);
    for (var code = member / GROUPS; code < SCALE_CODES; code += MEMBERS / GROUPS) {
        board[(g * SCALE_CODES + code) * ROWS + row] = screen_group(&group, &weights, scaling, code);
    }
    workgroupBarrier();
    if member < SCALE_CODES {
        var total = board[lane];
        for (var other = 1u; other < GROUPS; other++) {
            total = add(total, board[other * SCALE_CODES * ROWS + lane]);
        }
        board[lane] = total;
    }
    workgroupBarrier();
    var shortlist = EMPTY_SHORTLIST;
    for (var code = 0u; code < SCALE_CODES; code++) {
        shortlist = with_scale(shortlist, scaling, code, board[code * ROWS + row]);
    }
    workgroupBarrier();
    return shortlist;
}

// From the cost of each member's trial on the board.
fn posted_ranking() -> Ranking {
    var ranking: Ranking;
    for (var g = 0u; g < GROUPS; g++) {
        var costs: vec4<f32>;
        for (var trial = 0u; trial < TRIALS; trial++) {
            costs[trial] = board[(trial * GROUPS + g) * ROWS + row];
        }
        ranking = with_group(ranking, g, costs);
    }
    return ranking;
}

// Stores the points, and leaves the octet's dequantized `values` and its `errors`.
fn round_octet(quad: u32, points: vec2<u32>, signs: u32, scale: f32) {
    let grid = ROW_INPUTS_AT + 2u * row_count() + params.earlier_panels * PANEL * STRIP_VECTORS * 4u;
    for (var g = 0u; g < OCTET_GROUPS; g++) {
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
            let stored = bitcast<f32>(bitcast<u32>(magnitude) ^ ((signs >> i) << 31u));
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
