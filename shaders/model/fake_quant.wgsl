// Rounds activations as a quantized layer does. A workgroup takes the `len` values that share a scale.
// The twin of src/backend/fake_quant.rs.

struct Grid { lowest: f32, highest: f32, least_power: i32, mantissa_bits: i32 }

struct Arguments {
    grid: Grid,
    len: u32,
    // In the order of `Scale`.
    rule: u32,
    // The static scale, or NVFP4's global one.
    given: f32,
    mx_rounding_bits: u32,
}

const E4M3 = Grid(-448.0, 448.0, -6, 3);

fn exponent(value: f32) -> i32 {
    return i32(extractBits(bitcast<u32>(value), 23u, 8u)) - 127;
}

fn power_of_two(power: i32) -> f32 {
    return bitcast<f32>(u32(max(power, -126) + 127) << 23u);
}

fn nearest(grid: Grid, unclamped: f32) -> f32 {
    let value = clamp(unclamped, grid.lowest, grid.highest);
    let power = max(exponent(value), grid.least_power) - grid.mantissa_bits;
    return round(value * power_of_two(-power)) * power_of_two(power);
}

fn scale_for(absmax: f32) -> f32 {
    let plain = absmax / ((args.grid.highest - args.grid.lowest) / 2.0);
    switch args.rule {
        case 0u: { return args.given; }
        case 1u: { return plain; }
        case 2u: {
            let rounded = bitcast<f32>(bitcast<u32>(absmax) + (1u << (22u - args.mx_rounding_bits)));
            return power_of_two(exponent(rounded) - exponent(args.grid.highest));
        }
        default: { return nearest(E4M3, args.given * plain) / args.given; }
    }
}

fn run(group: u32, lane: u32) {
    let first = group * args.len;
    var absmax = 0.0;
    for (var i = first + lane; i < first + args.len; i += LANES) {
        absmax = max(absmax, abs(y(i)));
    }
    let scale = max(scale_for(reduce(lane, absmax, true)), power_of_two(-126));
    for (var i = first + lane; i < first + args.len; i += LANES) {
        set_y(i, nearest(args.grid, y(i) / scale) * scale);
    }
}
