// y ← side, bit for bit, or zeros. A copy command would end the compute pass, and leave no receipt.

struct Arguments { clears: u32 }

fn run(group: u32, lane: u32) {
    let i = group * LANES + lane;
    if i < y_len() {
        var word = 0u;
        if args.clears == 0u {
            word = side(i);
        }
        y_words[header.y[0] + i] = word;
    }
}
