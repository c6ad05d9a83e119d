//! The projections, norms and rotations around attention.

use super::Block;
use crate::backend::formula::Unary;
use crate::error::Result;
use crate::model::{Heads, Latent, Mixer, Positions, Role};
use crate::runtime::rows::{Attention, Rows};

impl Block<'_, '_> {
    pub(super) fn self_attention(
        &self,
        x: &Rows,
        shared: &mut [Option<[Rows; 2]>; 2],
    ) -> Result<Rows> {
        let (model, shape) = (&self.operations.model.hyperparameters, self.shape());
        if let Some(latent) = model.latent {
            return self.latent_attention(x, latent);
        }
        let ([queries, keys, _], len) = (shape.heads.widths(), shape.heads.len);
        let fused = self.modules().get(Role::Qkv).map(|_| self.linear(Role::Qkv, x)).transpose()?;
        let project = |role, columns| match &fused {
            Some(fused) => Ok(fused.columns(columns)),
            None => self.linear(role, x),
        };

        let (mut q, mut gate) = (project(Role::Query, 0..queries)?, None);
        if q.width > queries {
            // Each head's query is followed by a gate for its output.
            let (own, gates) = q.recut(2 * len).split(len);
            (q, gate) = (own.recut(queries), Some(gates.recut(queries)));
        }
        let q = self.rotate(self.norm(Role::QueryNorm, q)?, len);

        let kv = &mut shared[usize::from(shape.mixer == Mixer::Sliding)];
        let [k, v] = match kv.take().filter(|_| shape.shares_kv) {
            Some(earlier) => earlier,
            None => {
                let k = project(Role::Key, queries..queries + keys)?;
                let mut v = if shape.keys_are_values {
                    k.clone()
                } else {
                    project(Role::Value, queries + keys..queries + 2 * keys)?
                };
                if self.operations.constants.normalizes_values {
                    v = self.operations.standardize(v, len);
                }
                [self.rotate(self.norm(Role::KeyNorm, k)?, len), v]
            }
        };
        let mut attended = self.attend(shape.heads, [&q, &k, &v])?;
        let is_shared_later = model.layers[self.index + 1..].iter().any(|it| it.shares_kv);
        *kv = is_shared_later.then_some([k, v]);
        if let Some(gate) = gate {
            attended = attended.times(&gate.map(Unary::Sigmoid));
        }
        self.linear(Role::AttentionOutput, &attended)
    }

    /// All heads share one latent as their keys and values. So the keys' matrix goes to the queries,
    /// and the values' matrix to the result.
    fn latent_attention(
        &self,
        x: &Rows,
        Latent { query_rank, kv_rank, rope_len, .. }: Latent,
    ) -> Result<Rows> {
        let Heads { queries: heads, len, .. } = self.shape().heads;
        let q = match query_rank {
            0 => self.linear(Role::Query, x)?,
            _ => self.linear(
                Role::QueryB,
                &self.norm(Role::QueryANorm, self.linear(Role::QueryA, x)?)?,
            )?,
        };
        let query = |head: usize| {
            let (plain, turned) = q.columns(head * len..(head + 1) * len).split(len - rope_len);
            Ok(Rows::join(&[self.member(Role::KeyB, head, &plain)?, self.rotate(turned, rope_len)]))
        };
        let q = Rows::join(&(0..heads).map(query).collect::<Result<Vec<_>>>()?);

        let (latent, turned) = self.linear(Role::KvA, x)?.split(kv_rank);
        let latent = self.norm(Role::KvANorm, latent)?;
        // `kv_b_proj` is absorbed into the queries and the output, but its input is still the latent.
        let latent = self.operations.as_input_of(&self.modules()[Role::KeyB], &latent).into_owned();
        let k = Rows::join(&[latent.clone(), self.rotate(turned, rope_len)]);
        let attended =
            self.attend(Heads { queries: heads, keys: 1, len: k.width }, [&q, &k, &latent])?;

        let value = |head| {
            self.member(Role::ValueB, head, &attended.columns(head * kv_rank..(head + 1) * kv_rank))
        };
        self.linear(
            Role::AttentionOutput,
            &Rows::join(&(0..heads).map(value).collect::<Result<Vec<_>>>()?),
        )
    }

    fn rotate(&self, x: Rows, head_len: usize) -> Rows {
        let [full, sliding] = &self.operations.angles;
        match sliding.as_ref().filter(|_| self.shape().mixer == Mixer::Sliding).or(full.as_ref()) {
            Some(angles) => angles.rotate(x, head_len),
            None => x,
        }
    }

    fn attend(&self, heads: Heads, parts: [&Rows; 3]) -> Result<Rows> {
        let (operations, constants) = (self.operations, &self.operations.constants);
        let attention = Attention {
            heads,
            sequence_len: operations.sequence_len,
            scale: constants.attention_scale,
            window: if self.shape().mixer == Mixer::Sliding {
                constants.window
            } else {
                usize::MAX
            },
            cap: constants.attention_cap,
            sinks: self.modules().get(Role::Sinks).map(|it| it.read_rows(0..1)).transpose()?,
            has_alibi: operations.model.family.positions == Positions::Alibi,
        };
        Ok(attention.attend(parts))
    }
}
