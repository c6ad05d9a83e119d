// Coordinate descent on q in x ≈ scale · q, as in ggml's `make_q3_quants` and `make_qp_quants`.

const PASSES = 5;

// Rounds each value again with the least-squares scale of all the others, and keeps the new code if
// the error falls. Returns the final scale, Σw·x·q / Σw·q².
fn descend(
    x: ptr<function, Scales>,
    w: ptr<function, Scales>,
    q: ptr<function, Scales>,
    low: f32,
    high: f32,
) -> f32 {
    var sum_xq = 0.0;
    var sum_qq = 0.0;
    for (var i = 0u; i < SUB_BLOCKS; i++) {
        sum_xq = add(sum_xq, mul(mul(w[i], x[i]), q[i]));
        sum_qq = add(sum_qq, mul(mul(w[i], q[i]), q[i]));
    }
    var changed = true;
    for (var sweep = 0; sweep < PASSES && changed; sweep++) {
        changed = false;
        for (var i = 0u; i < SUB_BLOCKS; i++) {
            let wx = mul(w[i], x[i]);
            let others_xq = sub(sum_xq, mul(wx, q[i]));
            let others_qq = sub(sum_qq, mul(mul(w[i], q[i]), q[i]));
            if others_xq <= 0.0 || (low == 0.0 && others_qq <= 0.0) {
                continue;
            }
            let moved = nearest_level_wrapping(div(mul_checked(x[i], others_qq), others_xq), low, high);
            let new_xq = add(others_xq, mul(wx, moved));
            let new_qq = add(others_qq, mul(mul(w[i], moved), moved));
            if moved != q[i] && new_qq > 0.0 && square_times(new_xq, sum_qq) > square_times(sum_xq, new_qq) {
                q[i] = moved;
                sum_xq = new_xq;
                sum_qq = new_qq;
                changed = true;
            }
        }
    }
    return ratio(sum_xq, sum_qq);
}

fn square_times(a: f32, b: f32) -> f32 {
    return mul_checked(mul_checked(a, a), b);
}
