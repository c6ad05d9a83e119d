// y += scale · A Bᵀ, for several members at once, such as the heads of attention. A is in x and B in
// `side`, each with any strides.

struct Strides { first: u32, row: u32, column: u32, member: u32 }

struct Arguments {
    a: Strides, b: Strides, y: Strides,
    rows: u32, columns: u32, depth: u32,
    // How many members in a row have the same B.
    sharing: u32,
    scale: f32,
}

// A workgroup fills SIDE by SIDE sums, and takes in STEP columns of A and B at a time.
const SIDE = 128u;
const STEP = 8u;
// A column is 32 vectors. Another pads it against bank conflicts.
const LINE = SIDE / 4u + 1u;

var<workgroup> left: array<vec4<f32>, STEP * LINE>;
var<workgroup> right: array<vec4<f32>, STEP * LINE>;

var<private> sums: array<mat4x4<f32>, 4>;

// The four rows of one column that an invocation brings in at each step.
struct Load { at: vec4<u32>, column: u32, slot: u32 }

// Neighbouring lanes read neighbouring addresses. Past the last row they read that row again.
fn load_of(lane: u32, strides: Strides, member: u32, top: u32, rows: u32) -> Load {
    let column = select(lane / 32u, lane % STEP, strides.column == 1u) % STEP;
    let quad = select(lane, lane / STEP, strides.column == 1u) % 32u;
    let own = min(top + 4u * quad + vec4(0u, 1u, 2u, 3u), vec4(rows - 1u));
    let first = strides.first + member * strides.member + column * strides.column;
    return Load(first + own * strides.row, column, column * LINE + quad);
}

fn add_outer(to: mat4x4<f32>, a: vec4<f32>, b: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(fma(a.xxxx, b, to[0]), fma(a.yyyy, b, to[1]), fma(a.zzzz, b, to[2]), fma(a.wwww, b, to[3]));
}

fn add_column(a: u32, b: u32) {
    sums[0] = add_outer(sums[0], left[a], right[b]);
    sums[1] = add_outer(sums[1], left[a], right[b + 16u]);
    sums[2] = add_outer(sums[2], left[a + 16u], right[b]);
    sums[3] = add_outer(sums[3], left[a + 16u], right[b + 16u]);
}

fn store(square: mat4x4<f32>, member: u32, top: u32, first_column: u32) {
    for (var i = 0u; i < 16u; i++) {
        let row = top + i / 4u;
        let column = first_column + i % 4u;
        if row < args.rows && column < args.columns {
            add_to_y(args.y.first + member * args.y.member + row * args.y.row + column, args.scale * square[i / 4u][i % 4u]);
        }
    }
}

// Each of the 256 invocations has 64 sums, in four squares that are half a tile apart.
fn run(group: u32, lane: u32) {
    let tiles = (vec2(args.rows, args.columns) + SIDE - 1u) / SIDE;
    let member = group / (tiles.x * tiles.y);
    let top = group / tiles.y % tiles.x * SIDE;
    let first_column = group % tiles.y * SIDE;
    var a = load_of(lane, args.a, member, top, args.rows);
    var b = load_of(lane, args.b, member / args.sharing, first_column, args.columns);
    let row = lane / 16u % 16u;
    let column = lane % 16u;

    for (var first = 0u; first < args.depth; first += STEP) {
        let of_a = vec4(x(a.at.x), x(a.at.y), x(a.at.z), x(a.at.w));
        let of_b = bitcast<vec4<f32>>(vec4(side(b.at.x), side(b.at.y), side(b.at.z), side(b.at.w)));
        left[a.slot] = select(vec4(0.0), of_a, a.column < args.depth - first);
        right[b.slot] = select(vec4(0.0), of_b, b.column < args.depth - first);
        a.at += STEP * args.a.column;
        b.at += STEP * args.b.column;
        workgroupBarrier();
        // Written out, since a driver that unrolls a loop may keep its tests.
        add_column(row, column);
        add_column(row + 1u * LINE, column + 1u * LINE);
        add_column(row + 2u * LINE, column + 2u * LINE);
        add_column(row + 3u * LINE, column + 3u * LINE);
        add_column(row + 4u * LINE, column + 4u * LINE);
        add_column(row + 5u * LINE, column + 5u * LINE);
        add_column(row + 6u * LINE, column + 6u * LINE);
        add_column(row + 7u * LINE, column + 7u * LINE);
        workgroupBarrier();
    }
    let corner = vec2(top + 4u * row, first_column + 4u * column);
    store(sums[0], member, corner.x, corner.y);
    store(sums[1], member, corner.x, corner.y + SIDE / 2u);
    store(sums[2], member, corner.x + SIDE / 2u, corner.y);
    store(sums[3], member, corner.x + SIDE / 2u, corner.y + SIDE / 2u);
}
