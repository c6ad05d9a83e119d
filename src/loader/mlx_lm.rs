//! mlx-lm, which LM Studio also runs MLX models with. `model::mlx` has its classes, and a model that
//! it lacks is refused before it comes here.

use super::assignment::QuantizedModel;
use super::interface::{Answer, Loader, Obstacle};
use crate::container::checkpoint::Tensor;
use crate::model::anatomy::{Anatomy, TensorKind};
use crate::model::mlx::MlxClass;

const NAME: &str = "mlx-lm";

pub struct MlxLm;

impl Loader for MlxLm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn answer(&self, _: &QuantizedModel) -> Answer {
        Answer::Loads
    }
}

pub fn obstacle(anatomy: &Anatomy, tensor: &Tensor) -> Option<Obstacle> {
    let is_bare = anatomy.kind_of(tensor) == TensorKind::Router
        && MlxClass::of(anatomy.model).is_ok_and(|class| class.text.has_bare_router);
    is_bare.then_some(Obstacle::OnlyFloatIn(NAME))
}
