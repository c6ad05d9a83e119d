// Each operation of exact.wgsl on one pair of values, for the host to compare with its own.

fn encode() {
    let operands = load_quad(0u);
    let a = operands.x;
    let b = operands.y;
    var results = array(
        add(a, b),
        sub(a, b),
        mul(a, b),
        // Zero unless the product is fused with the subtraction.
        sub(mul(a, b), mul(b, a)),
        div(a, b),
        root(abs(a)),
        round(a),
        round_away(a),
        bitcast<f32>(widen_half(to_half(a))),
    );
    for (var i = 0u; i < BLOCK_BYTES / 4u; i++) {
        put(4u * i, 0u, bitcast<u32>(results[i]));
    }
}
