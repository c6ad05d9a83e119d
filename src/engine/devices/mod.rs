//! Which GPUs a run has, and what part they take in it.

mod background;
mod device;
mod slots;

use std::sync::{Arc, Mutex, OnceLock};

use super::settings::{Backend, Hardware, thread_pool};
use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Gpu, adapter};
use crate::error::terms::{BACKEND, DEVICE};
use crate::error::{Error, Result, catch_panic, lock};
pub use device::ManagedGpu;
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
pub struct UnopenedGpu {
    pub info: wgpu::AdapterInfo,
    pub open: Box<dyn FnOnce() -> Result<Gpu> + Send>,
}

type Enumerate = Box<dyn FnOnce() -> Vec<UnopenedGpu> + Send>;

pub struct Gpus {
    pub duty: Duty,
    devices: Arc<OnceLock<Vec<ManagedGpu>>>,
    /// Taken by the first call of [`Gpus::look`].
    enumerate: Mutex<Option<Enumerate>>,
    /// What the user should know of the adapters, once they have been listed.
    notes: Arc<OnceLock<Vec<String>>>,
}

impl Gpus {
    /// Devices that the caller asked for are opened now, so that a bad choice is an error.
    /// `spare_memory` tells how much of the host's an integrated GPU may take.
    pub fn for_hardware(
        hardware: &Hardware,
        cpu: Cpu,
        spare_memory: impl FnOnce() -> u64 + Send + 'static,
    ) -> Result<Self> {
        match (hardware.backend, hardware.device.as_deref()) {
            (Backend::Gpu, wanted) => Self::chosen(Duty::Alone, wanted, cpu, spare_memory()),
            (Backend::Auto, wanted @ Some(_)) => {
                Self::chosen(Duty::Helper, wanted, cpu, spare_memory())
            }
            (Backend::Auto, None) => Ok(Self::of_machine(spare_memory)),
            (Backend::Cpu, Some(_)) => {
                Err(Error::Usage(format!("{DEVICE} cannot be used with {BACKEND} cpu")))
            }
            (Backend::Cpu, None) => Ok(Self::none()),
        }
    }

    fn chosen(duty: Duty, wanted: Option<&str>, cpu: Cpu, spare_memory: u64) -> Result<Self> {
        let all = adapter::adapters();
        let mut devices = Vec::new();
        let mut notes = Vec::new();
        for adapter in adapter::choose_among(&all, wanted)? {
            let gpu = open(&adapter, spare_memory)?;
            if adapter::is_software(&adapter) {
                notes.push(format!(
                    "{} is no GPU but a software driver, which is far slower than {BACKEND} cpu",
                    gpu.name()
                ));
            }
            devices.push(ManagedGpu::of(cpu, gpu)?);
        }
        if wanted.is_none() {
            notes.extend(adapter::missing_drivers(&all));
        }
        Ok(Self { notes: Arc::new(notes.into()), ..Self::given(duty, devices) })
    }

    fn of_machine(spare_memory: impl FnOnce() -> u64 + Send + 'static) -> Self {
        let notes = Arc::new(OnceLock::new());
        let found_notes = notes.clone();
        let enumerate = move || {
            let adapters = adapter::adapters();
            found_notes.get_or_init(|| adapter::missing_drivers(&adapters));
            let spare_memory = spare_memory();
            let candidate = |adapter: wgpu::Adapter| UnopenedGpu {
                info: adapter.get_info(),
                open: Box::new(move || open(&adapter, spare_memory)),
            };
            adapters.into_iter().map(candidate).collect()
        };
        Self { notes, ..Self::auto(GPU_START_SECONDS, enumerate) }
    }

    pub fn none() -> Self {
        Self::given(Duty::Helper, Vec::new())
    }

    pub fn given(duty: Duty, devices: Vec<ManagedGpu>) -> Self {
        Self {
            duty,
            devices: Arc::new(devices.into()),
            enumerate: Mutex::new(None),
            notes: Arc::default(),
        }
    }

    pub fn auto(
        start_seconds: f64,
        enumerate: impl FnOnce() -> Vec<UnopenedGpu> + Send + 'static,
    ) -> Self {
        Self {
            duty: Duty::Auto { start_seconds },
            devices: Arc::default(),
            enumerate: Mutex::new(Some(Box::new(enumerate))),
            notes: Arc::default(),
        }
    }

    /// None until the background search of [`Gpus::look`] has finished.
    pub fn devices(&self) -> Option<&[ManagedGpu]> {
        self.devices.get().map(Vec::as_slice)
    }

    /// What is wrong with the adapters, and which devices have failed.
    pub fn warnings(&self) -> Vec<String> {
        let failures = self.devices().unwrap_or_default().iter().filter_map(ManagedGpu::failure);
        let failures = failures.map(|failure| format!("{failure}; the CPU did its share"));
        self.notes.get().into_iter().flatten().cloned().chain(failures).collect()
    }

    /// The devices that could run a model, for which the CPU would take about `seconds`. This waits
    /// until they are open.
    pub fn open_for_model(&self, cpu: Cpu, seconds: f64) -> Result<Vec<&ManagedGpu>> {
        if matches!(self.duty, Duty::Auto { start_seconds } if seconds <= start_seconds) {
            return Ok(Vec::new());
        }
        self.look(cpu)?;
        Ok(self.devices.wait().iter().filter(|device| device.opens()).collect())
    }

    /// Whether the user has left it to requant which backend runs a model.
    pub fn may_choose(&self) -> bool {
        matches!(self.duty, Duty::Auto { .. })
    }

    /// Which of the `open` devices should run the model. A model runs on one backend while the other
    /// waits, so under `auto` it is the first whose matrix product beats that of the CPU's `threads`.
    /// `product_speed` times that product on a GPU, or on the current threads.
    pub fn choose_for_model<'a>(
        &self,
        open: &[&'a ManagedGpu],
        threads: usize,
        product_speed: fn(Option<&Gpu>) -> Result<f64>,
    ) -> Result<Option<&'a ManagedGpu>> {
        if open.is_empty() || !self.may_choose() {
            return Ok(open.first().copied());
        }
        let pool = thread_pool(threads)?;
        first_faster(open, |gpu| pool.install(|| product_speed(gpu)))
    }

    /// Does `work` on that device, or on the CPU if there is none. If the device fails, the CPU starts
    /// the work again, unless the user asked for GPUs alone.
    pub fn attempt<T>(
        &self,
        device: Option<&ManagedGpu>,
        mut work: impl FnMut(Option<&Gpu>) -> Result<T>,
    ) -> Result<T> {
        match (work(device.and_then(ManagedGpu::gpu)), device) {
            (Err(Error::Gpu(failure)), Some(device)) if self.duty != Duty::Alone => {
                device.fail(failure);
                work(None)
            }
            (result, _) => result,
        }
    }

    /// Starts every hardware GPU in the background, unless that has happened before.
    pub fn look(&self, cpu: Cpu) -> Result<()> {
        let enumerate = lock(&self.enumerate).take();
        let Some(enumerate) = enumerate else { return Ok(()) };
        let devices = self.devices.clone();
        background::spawn(move || {
            let started = match catch_panic(enumerate) {
                Ok(candidates) => start_hardware(cpu, candidates),
                Err(panic) => {
                    let failure = Error::Gpu(format!("the GPUs could not be listed: {panic}"));
                    ManagedGpu::start(cpu, || Err(failure)).into_iter().collect()
                }
            };
            _ = devices.set(started);
        })
    }
}

/// A device that fails as it is timed takes no further part.
pub fn first_faster<'a>(
    devices: &[&'a ManagedGpu],
    speed: impl Fn(Option<&Gpu>) -> Result<f64>,
) -> Result<Option<&'a ManagedGpu>> {
    let of_cpu = speed(None)?;
    for &device in devices {
        match speed(device.gpu()) {
            Ok(of_gpu) if of_gpu > of_cpu => return Ok(Some(device)),
            Ok(_) => {}
            Err(Error::Gpu(failure)) => device.fail(failure),
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

fn open(adapter: &wgpu::Adapter, spare_memory: u64) -> Result<Gpu> {
    let gpu = Gpu::open(adapter)?;
    gpu.limit_host_memory(spare_memory);
    Ok(gpu)
}

/// A device whose thread cannot start is left out, since the CPU can finish without it.
fn start_hardware(cpu: Cpu, candidates: Vec<UnopenedGpu>) -> Vec<ManagedGpu> {
    let infos: Vec<_> = candidates.iter().map(|candidate| candidate.info.clone()).collect();
    let distinct = adapter::distinct_hardware(&infos);
    let wanted = candidates.into_iter().enumerate().filter(|(index, _)| distinct.contains(index));
    wanted.filter_map(|(_, candidate)| ManagedGpu::start(cpu, candidate.open).ok()).collect()
}
