//! A Llama or a Mixtral with random weights, for the benchmark and the tests.

use super::tokens::Tokens;
use crate::backend::synthetic::weights;
use crate::container::gguf::{DEFAULT_ALIGNMENT, Gguf, GgufTensor, Metadata, Value};
use crate::format::Format;
use crate::io::Span;
use crate::model::gguf_keys::GgufKeys;
use crate::model::{Role, Transformer, import};

const ARCHITECTURE: &str = "llama";
const VOCABULARY: usize = 256;
const HEAD_LEN: usize = 64;

#[derive(Clone, Copy)]
pub struct SyntheticModel {
    /// The hidden size, which has to be a multiple of 64.
    pub width: usize,
    pub layers: usize,
    /// The number of experts, or 0 for a dense model. Each token goes to two of them.
    pub experts: usize,
}

impl SyntheticModel {
    pub fn build(self) -> Transformer {
        self.build_with(|_, _| ())
    }

    /// `change` may alter the values of each tensor.
    pub(super) fn build_with(self, change: impl Fn(Role, &mut [f32])) -> Transformer {
        let Self { width, layers, experts } = self;
        let units = if experts == 0 { 3 * width } else { width };
        let mut in_layer = vec![
            (Role::AttentionNorm, vec![width]),
            (Role::Query, vec![width, width]),
            (Role::Key, vec![width, width]),
            (Role::Value, vec![width, width]),
            (Role::AttentionOutput, vec![width, width]),
            (Role::FfnNorm, vec![width]),
        ];
        if experts == 0 {
            in_layer.extend([
                (Role::Gate, vec![width, units]),
                (Role::Up, vec![width, units]),
                (Role::Down, vec![units, width]),
            ]);
        } else {
            in_layer.extend([
                (Role::Router, vec![width, experts]),
                (Role::ExpertGate, vec![width, units, experts]),
                (Role::ExpertUp, vec![width, units, experts]),
                (Role::ExpertDown, vec![units, width, experts]),
            ]);
        }

        let mut tensors = Vec::new();
        let mut add = |role: Role, layer, shape: Vec<usize>| {
            let count = shape.iter().product();
            let mut values = if role.is_norm() {
                vec![1.0; count]
            } else {
                weights(tensors.len() as u64, count)
            };
            change(role, &mut values);
            let span = Span::owned(Format::BF16.to_bytes(&values));
            tensors.push(GgufTensor::stored(
                role.gguf_name(layer).into(),
                shape,
                Format::BF16,
                span,
            ));
        };
        add(Role::Embedding, None, vec![width, VOCABULARY]);
        add(Role::FinalNorm, None, vec![width]);
        for layer in 0..layers {
            for (role, shape) in &in_layer {
                add(*role, Some(layer), shape.clone());
            }
        }
        let gguf = Gguf {
            path: "a generated model".into(),
            name: "generated".into(),
            shards: Vec::new(),
            metadata: self.metadata(),
            alignment: DEFAULT_ALIGNMENT,
            tensors,
        };
        import::from_gguf(&gguf).unwrap_or_else(|_| unreachable!("it has a Llama's tensors"))
    }

    fn metadata(self) -> Metadata {
        let mut keys = GgufKeys::new(ARCHITECTURE);
        keys.block_count.set(self.layers);
        keys.embedding_length.set(self.width);
        keys.head_count.set(self.width / HEAD_LEN);
        keys.rms_norm_epsilon.set(1e-5);
        keys.expert_count.set(self.experts);
        keys.expert_used_count.set(self.experts.min(2));
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", Value::text(ARCHITECTURE));
        keys.write(&mut metadata);
        metadata
    }

    pub fn tokens(sequences: usize, sequence_len: usize) -> Tokens {
        let mut random = fastrand::Rng::with_seed(0);
        let ids = (0..sequences * sequence_len).map(|_| random.u32(..VOCABULARY as u32));
        Tokens::new(ids.collect(), sequence_len)
    }
}
