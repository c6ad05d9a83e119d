// What the shaders that run a model share. Each defines its own `Arguments`.
//
// Their results need not have the CPU's bits, so they alone use plain float arithmetic.

@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read> x: array<f32>;
@group(0) @binding(2) var<storage, read> side: array<u32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@group(0) @binding(4) var<storage, read_write> state: array<f32>;

const LANES = 64u;

// A dispatch has this many workgroups in each row, since one dimension takes at most 65,535.
const GROUPS_ACROSS = 32768u;

var<workgroup> parts: array<f32, LANES>;

fn group_of(id: vec3<u32>) -> u32 {
    return id.y * GROUPS_ACROSS + id.x;
}

fn invocation_of(id: vec3<u32>) -> u32 {
    return id.y * GROUPS_ACROSS * LANES + id.x;
}

fn side_float(index: u32) -> f32 {
    return bitcast<f32>(side[index]);
}

// The sum or the maximum of every lane's `own`.
fn reduce(lane: u32, own: f32, is_maximum: bool) -> f32 {
    workgroupBarrier();
    parts[lane] = own;
    for (var step = LANES / 2u; step > 0u; step /= 2u) {
        workgroupBarrier();
        if lane < step {
            let other = parts[lane + step];
            parts[lane] = select(parts[lane] + other, max(parts[lane], other), is_maximum);
        }
    }
    workgroupBarrier();
    return parts[0];
}

fn sigmoid(value: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-value, 80.0)));
}

// Some drivers' tanh is NaN for large arguments.
fn soft_cap(value: f32, cap: f32) -> f32 {
    return cap * tanh(clamp(value / cap, -15.0, 15.0));
}
