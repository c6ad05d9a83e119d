// Includes the rows of x in Σx², the minimum and the maximum of each column. y has these three rows
// for each of `shares` shares of the tokens.

struct Arguments { width: u32, shares: u32, is_first: u32 }

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let i = invocation_of(id);
    if i >= args.shares * args.width {
        return;
    }
    let at = vec3(i / args.width * 3u * args.width + i % args.width) + vec3(0u, 1u, 2u) * args.width;
    var found = select(vec3(0.0, y[at.y], y[at.z]), vec3(0.0, 3e38, -3e38), args.is_first == 1u);
    for (var k = i; k < arrayLength(&x); k += args.shares * args.width) {
        found = vec3(found.x + x[k] * x[k], min(found.y, x[k]), max(found.z, x[k]));
    }
    y[at.x] += found.x;
    y[at.y] = found.y;
    y[at.z] = found.z;
}
