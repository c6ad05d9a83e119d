//! The CPU kernels on one thread, through the public API: `cargo bench -- Q4_K`.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};

const COLUMNS: usize = 2048;
const ROWS: usize = 128;

fn encoders(criterion: &mut Criterion) {
    let mut random = fastrand::Rng::with_seed(0);
    let weights: Vec<_> =
        (0..ROWS * COLUMNS).map(|_| 0.05 * (random.f32() - random.f32())).collect();
    let importance: Vec<_> = (0..COLUMNS).map(|_| random.f32()).collect();

    for (group, importance) in [("plain", None), ("imatrix", Some(&importance[..]))] {
        let mut group = criterion.benchmark_group(group);
        group.throughput(Throughput::Elements(weights.len() as u64));
        for format in
            ["F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
        {
            group.bench_function(format, |bencher| {
                bencher.iter(|| requant::encode(format, &weights, COLUMNS, importance).unwrap());
            });
        }
    }
}

criterion_group!(benches, encoders);
criterion_main!(benches);
