//! Which GPUs a run has, and what part they take in it.

mod background;
mod device;
mod slots;

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::{Backend, Hardware};
use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Gpu, adapter};
use crate::error::terms::{BACKEND, DEVICE};
use crate::error::{Error, Result, catch_panic};
pub use device::Device;
pub use slots::Slots;

/// A driver takes about this long to start and to compile a kernel, so a GPU cannot shorten a job
/// that the CPU would finish sooner.
const GPU_START_SECONDS: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Duty {
    /// The GPUs encode every piece, and the job fails if one of them does.
    Alone,
    /// They share the formats that need a scale search with the CPU, which carries on if one fails.
    Helper,
    /// As `Helper`, but they are opened only if the CPU has more than `start_seconds` of searching
    /// left, and they take no piece that would make the run longer.
    Auto { start_seconds: f64 },
}

/// An adapter that has not been opened.
pub struct Candidate {
    pub info: wgpu::AdapterInfo,
    pub open: Box<dyn FnOnce() -> Result<Gpu> + Send>,
}

type Enumerate = Box<dyn FnOnce() -> Vec<Candidate> + Send>;

pub struct Gpus {
    pub duty: Duty,
    devices: Arc<OnceLock<Vec<Device>>>,
    /// Taken by the first call of [`Gpus::look`].
    enumerate: Mutex<Option<Enumerate>>,
}

impl Gpus {
    /// Devices that the caller asked for are opened now, so that a bad choice is an error.
    pub fn for_hardware(hardware: &Hardware, cpu: Cpu) -> Result<Self> {
        let open = |duty| {
            let adapters = adapter::choose_all(hardware.device.as_deref())?;
            let devices = adapters.iter().map(|adapter| Device::of(cpu, Gpu::open(adapter)?));
            Ok(Self::given(duty, devices.collect::<Result<_>>()?))
        };
        let candidate = |adapter: wgpu::Adapter| Candidate {
            info: adapter.get_info(),
            open: Box::new(move || Gpu::open(&adapter)),
        };
        match (hardware.backend, &hardware.device) {
            (Backend::Gpu, _) => open(Duty::Alone),
            (Backend::Auto, Some(_)) => open(Duty::Helper),
            (Backend::Auto, None) => Ok(Self::auto(GPU_START_SECONDS, move || {
                adapter::adapters().into_iter().map(candidate).collect()
            })),
            (Backend::Cpu, Some(_)) => {
                Err(Error::Usage(format!("{DEVICE} cannot be used with {BACKEND} cpu")))
            }
            (Backend::Cpu, None) => Ok(Self::none()),
        }
    }

    pub fn none() -> Self {
        Self::given(Duty::Helper, Vec::new())
    }

    pub fn given(duty: Duty, devices: Vec<Device>) -> Self {
        Self { duty, devices: Arc::new(devices.into()), enumerate: Mutex::new(None) }
    }

    pub fn auto(
        start_seconds: f64,
        enumerate: impl FnOnce() -> Vec<Candidate> + Send + 'static,
    ) -> Self {
        Self {
            duty: Duty::Auto { start_seconds },
            devices: Arc::default(),
            enumerate: Mutex::new(Some(Box::new(enumerate))),
        }
    }

    /// None until the background search of [`Gpus::look`] has finished.
    pub fn devices(&self) -> Option<&[Device]> {
        self.devices.get().map(Vec::as_slice)
    }

    /// The device that should run a model, for which the CPU would take about `seconds`. This waits
    /// until it is open.
    pub fn for_model(&self, cpu: Cpu, seconds: f64) -> Result<Option<&Device>> {
        if matches!(self.duty, Duty::Auto { start_seconds } if seconds <= start_seconds) {
            return Ok(None);
        }
        self.look(cpu)?;
        Ok(self.devices.wait().iter().find(|device| device.opens()))
    }

    /// Does `work` on that device, or else with none. Unless GPUs have to do everything, it is done
    /// again with none if the device fails.
    pub fn attempt<T>(
        &self,
        device: Option<&Device>,
        mut work: impl FnMut(Option<&Gpu>) -> Result<T>,
    ) -> Result<T> {
        match (work(device.and_then(Device::gpu)), device) {
            (Err(Error::Gpu(failure)), Some(device)) if self.duty != Duty::Alone => {
                device.fail(failure);
                work(None)
            }
            (result, _) => result,
        }
    }

    /// Starts every hardware GPU in the background, unless that has happened before.
    pub fn look(&self, cpu: Cpu) -> Result<()> {
        let enumerate = self.enumerate.lock().unwrap_or_else(PoisonError::into_inner).take();
        let (Some(enumerate), devices) = (enumerate, self.devices.clone()) else { return Ok(()) };
        background::spawn(move || {
            let started = match catch_panic(enumerate) {
                Ok(candidates) => start_hardware(cpu, candidates),
                Err(panic) => {
                    let failure = Error::Gpu(format!("the GPUs could not be listed: {panic}"));
                    Device::start(cpu, || Err(failure)).into_iter().collect()
                }
            };
            _ = devices.set(started);
        })
    }
}

/// A device whose thread cannot start is left out, since the CPU can finish without it.
fn start_hardware(cpu: Cpu, candidates: Vec<Candidate>) -> Vec<Device> {
    let infos: Vec<_> = candidates.iter().map(|candidate| candidate.info.clone()).collect();
    let distinct = adapter::distinct_hardware(&infos);
    let wanted = candidates.into_iter().enumerate().filter(|(index, _)| distinct.contains(index));
    wanted.filter_map(|(_, candidate)| Device::start(cpu, candidate.open).ok()).collect()
}
