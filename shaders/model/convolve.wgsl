// A causal convolution of each channel of x by itself. `side` has `taps` weights for each channel.

struct Arguments { width: u32, taps: u32, sequence_len: u32 }

fn run(group: u32, lane: u32) {
    let i = group * LANES + lane;
    if i < y_len() {
        let position = i / args.width % args.sequence_len;
        for (var back = 0u; back < min(args.taps, position + 1u); back++) {
            add_to_y(i, x(i - back * args.width) * side_float((i % args.width + 1u) * args.taps - 1u - back));
        }
    }
}
