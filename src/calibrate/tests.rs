use std::collections::BTreeSet;

use super::edit::{Edit, EditedTensor, Quantization, Rescaling};
use super::input::{Input, Needs};
use super::schedule::Schedule;
use super::statistics::{FEW_TOKENS, LayerStatistics, Statistics, starved_experts, statistics_of};
use super::step::{Deferred, Step};
use crate::backend::effort::Effort;
use crate::backend::synthetic::{importance, weights};
use crate::engine::{Destination, Encoding, Task};
use crate::format::scheme::{Granularity, Method, Number, fitted};
use crate::format::{Code, Format, Precision, Rtn, Rule, Scaling};
use crate::io::Span;
use crate::method::rescale::Rescale;
use crate::model::folds::ScaledOutputs;
use crate::model::{Group, InputId, Role};
use crate::runtime::{EXPERTS_AT_ONCE, Pass, SyntheticModel};
use crate::tensor::Matrix;

const WIDTH: usize = 64;

fn input(layer: usize, member: Option<usize>) -> Input {
    let id = InputId { layer, group: 0, member };
    Input { id, columns: WIDTH, tokens: 100, has_hessian: true, timesteps: 1 }
}

fn matrix(values: &[f32], format: Format) -> Matrix {
    Matrix::stored(Span::owned(format.to_bytes(values)), format, values.len() / WIDTH, WIDTH)
}

fn encoding(to: Format) -> Encoding {
    Encoding::blocks(to, None, Destination::default())
}

fn deferred(input: Input, needs: Needs) -> Step {
    let task =
        Task::new("w".into(), matrix(&weights(0, WIDTH), Format::F32), encoding(Format::Q4_0));
    Step::Encode(Deferred { task, input, needs })
}

#[test]
fn experts_take_turns_only_for_their_hessians() {
    let experts = (0..2 * EXPERTS_AT_ONCE + 1).map(|expert| input(1, Some(expert)));
    let mut steps: Vec<_> = experts.map(|input| deferred(input, Needs::Hessian)).collect();
    steps.push(deferred(input(1, None), Needs::Hessian));
    steps.push(deferred(input(1, Some(9)), Needs::MeanSquares));
    let mut schedule = Schedule::new(None, Effort::Reference);
    schedule.add(steps, 0);

    let layers: Vec<_> = schedule.layers(&[0]).collect();
    assert!(layers[0].steps.is_empty());
    let turns: Vec<_> =
        layers[1].turns().map(|turn| (turn.first_expert, turn.steps.len())).collect();
    assert_eq!(turns, [(None, 2), (Some(0), 8), (Some(8), 8), (Some(16), 1)]);
}

#[test]
fn outputs_share_a_pass_but_not_a_student() {
    for (effort, expected) in
        [(Effort::High, vec![vec![0, 3]]), (Effort::Best, vec![vec![0], vec![3]])]
    {
        let mut schedule = Schedule::new(None, effort);
        schedule.add(vec![deferred(input(0, None), Needs::Hessian)], 0);
        schedule.add(Vec::new(), 1);
        schedule.add(vec![deferred(input(0, None), Needs::Hessian)], 3);
        assert_eq!(Vec::from_iter(schedule.rounds()), expected);
    }
}

#[test]
fn an_expert_without_tokens_gets_the_mean_squares_of_its_layer() {
    let model = SyntheticModel { width: WIDTH, layers: 1, experts: 64 }.build();
    let tokens = SyntheticModel::tokens(1, 16);
    let mut pass = Pass::new(&model, &tokens, None).unwrap();
    let observations = pass.observe_next(&|_| false, &|_| Ok(())).unwrap();
    let groups = Group::in_layer(&model, 0);
    assert_eq!(starved_experts(&groups, &observations), BTreeSet::from_iter(0..64));

    // Each token goes to two experts, so their average is what the router takes in.
    let experts = groups.iter().find(|group| group.is_experts()).unwrap();
    let idle = experts.inputs().find(|input| observations[input].tokens == 0).unwrap();
    let router = groups.iter().find(|group| group.role() == Role::Router).unwrap();
    let statistics = statistics_of(&groups, observations, pass.multiplier()).unwrap();
    let expected = &statistics[&router.inputs().next().unwrap()].mean_squares;
    assert_eq!(statistics[&idle].tokens, FEW_TOKENS);
    for (found, expected) in statistics[&idle].mean_squares.iter().zip(expected.iter()) {
        assert!((found / expected - 1.0).abs() < 1e-5);
    }
}

/// The values of a BF16 norm, of the quantized module that reads it and of a float one, once rescaled.
fn rescale(method: Rescale, gains: &[f32], is_one_plus: bool, linear: &[f32]) -> [Vec<f32>; 3] {
    let format = Rtn {
        code: Code::int(4, true, true),
        scaling: Scaling::Group(32),
        precision: Precision::F32,
        rule: Rule::LlmCompressor,
    };
    let tensor = |values: &[f32], from, quantization| EditedTensor {
        name: String::new(),
        matrix: matrix(values, from),
        is_transposed: false,
        encoding: Some(encoding(from)),
        quantization,
    };
    let input = input(0, None);
    let quantization = Quantization {
        scheme: fitted(Number::Int(4), Granularity::Group(32), Method::Awq),
        format,
        input: Some(input),
        bias: None,
        tensor_scale: None,
        measured: Vec::new(),
    };
    let edit = Edit {
        tensors: vec![
            tensor(gains, Format::BF16, None),
            tensor(linear, Format::F32, Some(quantization)),
            tensor(linear, Format::F32, None),
        ],
        rescalings: vec![Rescaling {
            method,
            producer: 0,
            producer_bias: None,
            outputs: ScaledOutputs::Gains { is_one_plus },
            consumers: vec![1, 2],
            channels: (0..WIDTH).collect(),
        }],
    };
    let mean_squares = importance(0, WIDTH);
    let greatest: Vec<_> = mean_squares.iter().map(|mean| 3.0 * mean.sqrt()).collect();
    let least = greatest.iter().map(|value| -value).collect();
    let statistics =
        Statistics { mean_squares: mean_squares.into(), least, greatest, ..Statistics::default() };
    let tasks = edit.tasks(&LayerStatistics::from([(input.id, statistics)])).unwrap();
    let stored = |task: &Task| task.matrix.clone().cast(task.encodings[0].to).read_all("").unwrap();
    [stored(&tasks[0]), stored(&tasks[1]), stored(&tasks[2])]
}

#[test]
fn a_fold_keeps_the_product_of_a_rounded_gain_and_its_weights() {
    let stored: Vec<_> =
        (0..WIDTH).map(|at| Precision::BF16.round(0.3 + at as f32 / 50.0)).collect();
    let linear = weights(1, 8 * WIDTH);
    for method in [Rescale::Awq, Rescale::SmoothQuant] {
        for offset in [0.0, 1.0] {
            let [gains, quantized, float] = rescale(method, &stored, offset == 1.0, &linear);
            assert_ne!(gains, stored);
            assert_eq!(quantized, float);
            for (at, (before, after)) in linear.iter().zip(quantized).enumerate() {
                let expected = before * (stored[at % WIDTH] + offset);
                let found = after * (gains[at % WIDTH] + offset);
                assert!((found - expected).abs() <= 1e-6 * expected.abs());
            }
        }
    }
}
