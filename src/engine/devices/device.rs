//! One GPU of a run. A background thread opens it and compiles its kernels, so that no worker sits
//! on a piece while it waits for the driver.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::background;
use crate::backend::cpu::Cpu;
use crate::backend::gpu::{Encoder, Gpu, Kernel};
use crate::error::{Error, Result, catch_panic, lock};

pub struct ManagedGpu {
    state: Arc<GpuState>,
    requests: Sender<Kernel>,
}

/// Shared by the workers and the device's thread. That thread holds it only while busy, so the end
/// of a run closes an idle device, which lets the driver save its shader cache.
#[derive(Default)]
struct GpuState {
    gpu: OnceLock<Gpu>,
    /// For the self-tests. It is made early and kept, since a run may fill the device's memory.
    tester: Mutex<Option<Encoder>>,
    /// These have also passed their self-test.
    compiled: Mutex<HashSet<Kernel>>,
    /// The first failure. The device takes no work after it.
    failure: OnceLock<String>,
}

impl ManagedGpu {
    /// Returns at once, and opens the GPU in the background.
    pub fn start(cpu: Cpu, open: impl FnOnce() -> Result<Gpu> + Send + 'static) -> Result<Self> {
        Self::start_with(cpu, None, |state| open().map(|gpu| _ = state.gpu.set(gpu)))
    }

    pub fn of(cpu: Cpu, gpu: Gpu) -> Result<Self> {
        Self::start_with(cpu, Some(gpu), |_| Ok(()))
    }

    /// An open device that compiles nothing until the sender is dropped.
    #[cfg(test)]
    pub fn stalled(cpu: Cpu, gpu: Gpu) -> (Self, Sender<()>) {
        let (sender, receiver) = mpsc::channel();
        let wait = move |_: &GpuState| {
            _ = receiver.recv();
            Ok(())
        };
        (Self::start_with(cpu, Some(gpu), wait).unwrap(), sender)
    }

    fn start_with(
        cpu: Cpu,
        gpu: Option<Gpu>,
        first: impl FnOnce(&GpuState) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let gpu = gpu.map(OnceLock::from).unwrap_or_default();
        let state = Arc::new(GpuState { gpu, ..GpuState::default() });
        let (requests, received) = mpsc::channel();
        let opening = state.clone();
        let shared = Arc::downgrade(&state);
        background::spawn(move || {
            let open = move || first(&opening);
            let failure = match catch_panic(|| open().and_then(|()| serve(cpu, &shared, &received)))
            {
                Ok(Ok(())) => return,
                Ok(Err(Error::Gpu(failure))) => failure,
                Ok(Err(error)) => error.to_string(),
                Err(panic) => format!("a GPU's driver failed: {panic}"),
            };
            if let Some(state) = shared.upgrade() {
                _ = state.failure.set(failure);
            }
        })?;
        Ok(Self { state, requests })
    }

    /// None until it is open.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.state.gpu.get()
    }

    /// Waits until it is open or has failed.
    pub fn opens(&self) -> bool {
        while self.gpu().is_none() && self.failure().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        self.failure().is_none()
    }

    /// Queues these kernels for compiling in the background, in order.
    pub fn request(&self, kernels: &[Kernel]) {
        // Sending fails only once the thread has recorded a failure and ended.
        for &kernel in kernels {
            _ = self.requests.send(kernel);
        }
    }

    pub fn has_compiled(&self, kernels: &[Kernel]) -> bool {
        self.state.has_compiled(kernels)
    }

    pub fn failure(&self) -> Option<&String> {
        self.state.failure.get()
    }

    pub fn fail(&self, failure: String) {
        _ = self.state.failure.set(failure);
    }
}

impl GpuState {
    fn has_compiled(&self, kernels: &[Kernel]) -> bool {
        let compiled = lock(&self.compiled);
        kernels.iter().all(|kernel| compiled.contains(kernel))
    }
}

/// Compiles what is requested, until the run is over.
fn serve(cpu: Cpu, shared: &Weak<GpuState>, requests: &Receiver<Kernel>) -> Result<()> {
    for kernel in requests {
        let Some(state) = shared.upgrade() else { break };
        let Some(gpu) = state.gpu.get() else { continue };
        if state.has_compiled(&[kernel]) {
            continue;
        }
        let mut tester = lock(&state.tester);
        let tester = match &mut *tester {
            Some(tester) => tester,
            none => none.insert(Encoder::for_self_tests(gpu, cpu)?),
        };
        tester.prepare(kernel)?;
        lock(&state.compiled).insert(kernel);
    }
    Ok(())
}
