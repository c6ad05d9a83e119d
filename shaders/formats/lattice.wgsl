// The i-quants IQ1, IQ2 and IQ3. src/backend/cpu/formats/lattice.rs lists their layouts.

fn encode() {
    var x = load_sub_block();
    var w: SubBlock;
    let has_importance = load_importance(&w);
    for (var i = 0u; i < SUB_BLOCK_LEN; i++) {
        w[i] = select(1.0, w[i], has_importance);
    }
    let guess = div(abs(absmax(&x)), ABSMAX_LEVEL);
    let signs = split_signs(&x, &w);
    let step = div(block_absmax(guess), f32(2u * SCALE_CODES - 1u));

    let fit = fit_lattice(step, guess, Targets(signs, has_importance));
    put_scale(sub_block, to_code(fit.scale_code), signs);
    for (var g = 0u; g < GROUPS; g++) {
        let point = best_points[of_group(g)];
        put_point(sub_block * GROUPS + g, position_of(point, 0u), point >> 16u);
    }

    let sum_xq = block_sum(fit.sum_xq);
    let sum_qq = block_sum(fit.sum_qq);
    // A sum that starts from zero is never −0, but a compiler may drop that first addition.
    let half = select(checked_half(mul(ratio(sum_xq, sum_qq), GAIN_PER_UNIT)), 0u, magnitude_bits(sum_xq) == 0u);
    put_d(half);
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
