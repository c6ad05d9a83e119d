// RMSNorm or LayerNorm without the gain. A workgroup takes one stretch of `len` values.

struct Arguments { len: u32, is_centred: u32, epsilon: f32 }

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let first = group_of(id) * args.len;
    let end = min(first + args.len, arrayLength(&y));
    var sum = 0.0;
    for (var i = first + lane; i < end; i += LANES) {
        sum += y[i];
    }
    let centre = f32(args.is_centred) * reduce(lane, sum, false) / f32(args.len);
    var squares = 0.0;
    for (var i = first + lane; i < end; i += LANES) {
        squares += (y[i] - centre) * (y[i] - centre);
    }
    let scale = inverseSqrt(reduce(lane, squares, false) / f32(args.len) + args.epsilon);
    for (var i = first + lane; i < end; i += LANES) {
        y[i] = (y[i] - centre) * scale;
    }
}
