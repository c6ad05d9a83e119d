// The matmul for calibration: `side_inputs` · `source`ᵀ.
//
// The result need not match the CPU's bits, so this is the one shader with plain float arithmetic.
// The host pads the rows of both to a multiple of SIDE, and the columns to a multiple of STEP.

const SIDE = 64u;
const STEP = 16u;

// STEP columns of the tile's rows in each matrix, column-major.
var<workgroup> left: array<f32, SIDE * STEP>;
var<workgroup> right: array<f32, SIDE * STEP>;

// Each invocation sums four rows by four columns.
@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let width = params.block_count;
    let depth = params.blocks_per_row;
    let top = group.x / (width / SIDE) * SIDE;
    let first_column = group.x % (width / SIDE) * SIDE;
    let row = lane / 16u * 4u;
    let column = lane % 16u * 4u;

    var sums: mat4x4<f32>;
    for (var first = 0u; first < depth; first += STEP) {
        let line = lane / 4u;
        let of_left = bitcast<vec4<f32>>(side_inputs[((top + line) * depth + first) / 4u + lane % 4u]);
        let of_right = bitcast<vec4<f32>>(source[((first_column + line) * depth + first) / 4u + lane % 4u]);
        for (var k = 0u; k < 4u; k++) {
            left[(lane % 4u * 4u + k) * SIDE + line] = of_left[k];
            right[(lane % 4u * 4u + k) * SIDE + line] = of_right[k];
        }
        workgroupBarrier();
        for (var k = 0u; k < STEP; k++) {
            let a = k * SIDE + row;
            let b = k * SIDE + column;
            let across = vec4(right[b], right[b + 1u], right[b + 2u], right[b + 3u]);
            sums += mat4x4(left[a] * across, left[a + 1u] * across, left[a + 2u] * across, left[a + 3u] * across);
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < 16u; i++) {
        encoded[(top + row + i / 4u) * width + first_column + column + i % 4u] = bitcast<u32>(sums[i / 4u][i % 4u]);
    }
    storageBarrier();
    if lane == 0u {
        reports[group.x] = Report(params.serial, array<u32, 8>());
    }
}
