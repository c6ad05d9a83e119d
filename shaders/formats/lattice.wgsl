// The i-quants IQ1, IQ2 and IQ3. src/backend/cpu/formats/lattice.rs lists their layouts.

fn encode() {
    var x = load_sub_block();
    var w: SubBlock;
    let has_importance = load_importance(&w);
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = select(1.0, w[i], has_importance);
    }
    let signs = split_signs(&x, &w);
    let own_absmax = abs(absmax(&x));
    let scaling = scaling_of(own_absmax, mul(block_absmax(own_absmax), STEP_PER_ABSMAX));
    let shortlist = shortlist_scales(scaling, signs, has_importance);

    var ranking: Ranking;
    var costs: vec4<f32>;
    var fit: ScaleFit;
    // Σw·x·q and Σw·q², with q in units of the step. The least-squares step is their quotient.
    var own_xq = 0.0;
    var own_qq = 0.0;
    // Each group's trials, and then each group's point, in one loop that cannot be unrolled.
    for (var turn = params.zero; turn < (TRIALS + 1u) * GROUPS; turn++) {
        let is_trial = turn < TRIALS * GROUPS;
        let g = select(turn % GROUPS, turn / TRIALS, is_trial);
        let trial = turn % TRIALS;
        if is_trial {
            fit = trial_of(shortlist, trial);
        } else if g == 0u {
            fit = best_trial(ranking, shortlist, scaling);
        }
        var group = load_group(g, signs, has_importance);
        let found = fit_group(g, &group, scaling, fit, is_trial);
        if is_trial {
            costs = vec4(costs.yzw, found.cost);
            if trial + 1u == TRIALS {
                ranking = with_group(ranking, g, costs);
            }
            continue;
        }
        put_point(sub_block * GROUPS + g, position_of(found.point, 0u), found.point >> 16u);
        for (var i = 0u; i < GROUP_LEN; i++) {
            let q = mul(odd_multiple(fit.code), level_of(found.point, i));
            own_xq = add(own_xq, mul(mul(group.w[i], q), group.x[i]));
            own_qq = add(own_qq, mul(mul(group.w[i], q), q));
        }
    }
    put_scale(sub_block, fit.code, signs);

    let sum_xq = block_sum(own_xq);
    let sum_qq = block_sum(own_qq);
    // A sum that starts from zero is never −0, but a compiler may drop that first addition.
    let half = select(checked_half(mul(ratio(sum_xq, sum_qq), GAIN_PER_UNIT)), 0u, magnitude_bits(sum_xq) == 0u);
    put_d(half);
}

// The costs of a grid's low bytes fill the registers, so each turn loads its group again.
fn load_group(g: u32, all_signs: u32, has_importance: bool) -> Group {
    var group: Group;
    let signs = all_signs >> (g * GROUP_LEN);
    for (var i = 0u; i < GROUP_LEN; i += 4u) {
        let x = bitcast<vec4<u32>>(load_quad(g * GROUP_LEN + i));
        var w = vec4(1.0);
        if WEIGHTED {
            w = select(w, importance_quad(g * GROUP_LEN + i), has_importance);
        }
        for (var k = 0u; k < 4u; k++) {
            group.x[i + k] = bitcast<f32>(x[k] ^ ((signs >> (i + k)) << 31u));
            group.w[i + k] = w[k];
        }
    }
    return group;
}

fn shortlist_scales(scaling: Scaling, signs: u32, has_importance: bool) -> Shortlist {
    var totals: array<f32, SCALE_CODES>;
    for (var g = params.zero; g < GROUPS; g++) {
        var group = load_group(g, signs, has_importance);
        var weights = group_weights(&group);
        for (var code = 0u; code < SCALE_CODES; code++) {
            totals[code] = add(totals[code], screen_group(&group, &weights, scaling, code));
        }
    }
    var shortlist = EMPTY_SHORTLIST;
    for (var code = 0u; code < SCALE_CODES; code++) {
        shortlist = with_scale(shortlist, scaling, code, totals[code]);
    }
    return shortlist;
}

fn put_d(half: u32) {
    if FORMAT_IQ1_M {
        for (var nibble = 0u; nibble < 4u; nibble++) {
            put(49u + 2u * nibble, 4u, (half >> (4u * nibble)) & 15u);
        }
    } else {
        put(0u, 0u, half);
    }
}

// Stores the grid index of group `g` of the block, and in IQ1 the sign of its shift.
fn put_point(g: u32, position: u32, down: u32) {
    let low = position & 0xffu;
    let high = position >> 8u;
    if FORMAT_IQ1_M {
        put(g, 0u, low);
    } else if FORMAT_IQ2_XXS {
        put(2u + g / 4u * 8u + g % 4u, 0u, low);
    } else if FORMAT_IQ2_XS {
        put(2u + 2u * g, 0u, position);
    } else {
        put(2u + g, 0u, low);
    }
    if FORMAT_IQ1_S {
        put(34u + g / 4u * 2u, 0u, (high << (g % 4u * 3u)) | (down << 15u));
    } else if FORMAT_IQ1_M {
        put(32u + g / 2u, g % 2u * 4u, high | (down << 3u));
    } else if FORMAT_IQ2_S {
        put(66u + g / 4u, g % 4u * 2u, high);
    } else if FORMAT_IQ3_S {
        put(66u + g / 8u, g % 8u, high);
    }
}

fn put_scale(j: u32, scale: u32, signs: u32) {
    if FORMAT_IQ1_S {
        put(34u + 2u * j, 12u, scale);
    } else if FORMAT_IQ1_M {
        put(48u + j / 4u * 2u, j % 4u * 3u, scale);
    } else if FORMAT_IQ2_XS {
        put(66u + j / 2u, j % 2u * 4u, scale);
        put(2u + 4u * j, 9u, signs & 0x7fu);
        put(4u + 4u * j, 9u, (signs >> 8u) & 0x7fu);
    } else if FORMAT_IQ2_S {
        put(74u + j / 2u, j % 2u * 4u, scale);
        put(34u + 2u * j, 0u, signs);
    } else if FORMAT_IQ3_S {
        put(106u + j / 2u, j % 2u * 4u, scale);
        put(74u + 4u * j, 0u, signs);
    } else {
        var word = scale << 28u;
        for (var octet = 0u; octet < 4u; octet++) {
            word |= ((signs >> (8u * octet)) & 0x7fu) << (7u * octet);
        }
        put(select(66u + 4u * j, 6u + 8u * j, FORMAT_IQ2_XXS), 0u, word);
    }
}
