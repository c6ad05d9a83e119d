//! Runs a layer's modules, and passes each linear module's input to an observer if there is one.

use std::sync::{Mutex, OnceLock, PoisonError};

use crate::error::{Error, Result};
use crate::model::{Family, Hyperparameters, LayerShape, Modules, Role};
use crate::runtime::observer::Observers;
use crate::runtime::operations::Operations;
use crate::runtime::rows::{Rows, Sequences};

#[derive(Clone, Copy)]
pub enum Watch<'a> {
    Nothing,
    Observers(&'a Mutex<Observers>),
    /// Saves the input of the module with this role, and stops the layer there with
    /// [`Error::Interrupted`].
    Until(Role, &'a OnceLock<Rows>),
    /// Stops the layer with [`Error::Interrupted`] once the router has run.
    UntilRouted,
}

#[derive(Clone, Copy)]
pub struct Layer<'a, 'model> {
    pub operations: &'a Operations<'model>,
    pub index: usize,
    pub watch: Watch<'a>,
    /// The sequences of the batch, for the operations that reach from one token to another.
    pub sequences: Sequences<'a>,
}

impl<'model> Layer<'_, 'model> {
    pub fn family(self) -> &'static Family {
        self.operations.model.family
    }

    pub fn hyperparameters(self) -> &'model Hyperparameters {
        &self.operations.model.hyperparameters
    }

    pub fn shape(self) -> LayerShape {
        self.hyperparameters().layers[self.index]
    }

    pub fn modules(self) -> &'model Modules {
        &self.operations.model.layers[self.index]
    }

    pub fn has(self, role: Role) -> bool {
        self.modules().has(role)
    }

    /// Returns the values of a small module, on the device that runs the model.
    pub fn table(self, role: Role) -> Result<Rows> {
        let module = &self.modules()[role];
        self.operations.table(&module.name, &module.weights)
    }

    /// The values of a vector on the host, if the layer has it.
    pub fn vector(self, role: Role) -> Result<Option<Vec<f32>>> {
        self.modules().get(role).map(|module| module.read_rows(0..1)).transpose()
    }

    pub fn norm(self, role: Role, x: Rows) -> Result<Rows> {
        self.operations.normalize(&self.modules()[role], x)
    }

    pub fn norm_if(self, role: Option<Role>, x: Rows) -> Result<Rows> {
        match role {
            Some(role) => self.norm(role, x),
            None => Ok(x),
        }
    }

    pub fn convolve(self, role: Role, x: &Rows) -> Result<Rows> {
        self.operations.convolve(&self.modules()[role], x, self.sequences)
    }

    pub fn linear(self, role: Role, x: &Rows) -> Result<Rows> {
        self.observe(role, 0, x)?;
        self.operations.linear_over(&self.modules()[role], x, self.sequences)
    }

    /// Applies one matrix of a stack, such as one expert's, to `x`.
    pub fn linear_member(self, role: Role, member: usize, x: &Rows) -> Result<Rows> {
        self.observe(role, member, x)?;
        self.operations.linear_over(&self.modules()[role].member(member), x, self.sequences)
    }

    pub fn observe(self, role: Role, member: usize, x: &Rows) -> Result<()> {
        match self.watch {
            Watch::Observers(observers) => {
                let mut observers = observers.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some(observer) = observers.get_mut(&(role, member)) {
                    observer.add(x);
                }
                Ok(())
            }
            Watch::Until(wanted, input) if wanted == role => {
                input.get_or_init(|| x.clone());
                Err(Error::Interrupted)
            }
            _ => Ok(()),
        }
    }
}
