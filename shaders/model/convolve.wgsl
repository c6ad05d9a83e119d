// A causal convolution of each channel of x by itself. `side` has `taps` weights for each channel.

struct Arguments { width: u32, taps: u32, sequence_len: u32 }

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = invocation_of(id);
    if i < arrayLength(&y) {
        let position = i / args.width % args.sequence_len;
        for (var back = 0u; back < min(args.taps, position + 1u); back++) {
            y[i] += x[i - back * args.width] * side_float((i % args.width + 1u) * args.taps - 1u - back);
        }
    }
}
