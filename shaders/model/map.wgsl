// y ← f(y). The cases are in the order of `Unary` in src/backend/formula.rs.

struct Arguments { formula: u32, factor: f32 }

fn f(value: f32) -> f32 {
    switch args.formula {
        case 0u: { return value * sigmoid(value); }
        case 1u: { return value * sigmoid(1.595769 * (value + 0.044715 * value * value * value)); }
        case 2u: { return sigmoid(value); }
        case 3u: { return max(value, 0.0) + log(1.0 + exp(-abs(value))); }
        case 4u: { return exp(value); }
        case 5u: { return select(value * value, 0.0, value < 0.0); }
        case 6u: { return value * args.factor; }
        default: { return soft_cap(value, args.factor); }
    }
}

fn run(group: u32, lane: u32) {
    let i = group * LANES + lane;
    if i < y_len() {
        set_y(i, f(y(i)));
    }
}
