// y ← f(y, x), where x repeats to the size of y. The cases are in the order of `Binary` in
// src/backend/formula.rs.

struct Arguments { formula: u32, width: u32, x_width: u32 }

fn f(a: f32, b: f32) -> f32 {
    switch args.formula {
        case 0u: { return a + b; }
        case 1u: { return a - b; }
        case 2u: { return a * b; }
        default: {
            let gate = min(a, 7.0);
            return gate * sigmoid(1.702 * gate) * (clamp(b, -7.0, 7.0) + 1.0);
        }
    }
}

fn run(group: u32, lane: u32) {
    let i = group * LANES + lane;
    if i < y_len() {
        set_y(i, f(y(i), x((i / args.width * args.x_width + i % args.x_width) % x_len())));
    }
}
