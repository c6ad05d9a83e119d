// Adds `len` columns of some rows of x to some rows of y. `side` may list the rows of either.

struct Arguments {
    rows: u32, len: u32,
    x_width: u32, x_column: u32, x_is_listed: u32,
    y_width: u32, y_column: u32, y_is_listed: u32,
}

fn row_of(index: u32, is_listed: u32) -> u32 {
    if is_listed == 1u {
        return side[index];
    }
    return index;
}

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = invocation_of(id) / args.len;
    let column = invocation_of(id) % args.len;
    if row < args.rows {
        y[row_of(row, args.y_is_listed) * args.y_width + args.y_column + column] +=
            x[row_of(row, args.x_is_listed) * args.x_width + args.x_column + column];
    }
}
