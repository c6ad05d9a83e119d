// RMSNorm or LayerNorm without the gain. A workgroup takes one stretch of `len` values.

struct Arguments { len: u32, is_centred: u32, epsilon: f32 }

fn run(group: u32, lane: u32) {
    let first = group * args.len;
    let end = first + args.len;
    var sum = 0.0;
    for (var i = first + lane; i < end; i += LANES) {
        sum += y(i);
    }
    let centre = f32(args.is_centred) * reduce(lane, sum, false) / f32(args.len);
    var squares = 0.0;
    for (var i = first + lane; i < end; i += LANES) {
        squares += (y(i) - centre) * (y(i) - centre);
    }
    let scale = inverseSqrt(reduce(lane, squares, false) / f32(args.len) + args.epsilon);
    for (var i = first + lane; i < end; i += LANES) {
        set_y(i, (y(i) - centre) * scale);
    }
}
