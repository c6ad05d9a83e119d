//! Arrays that stay on a GPU, and the queue of work on them. Nothing waits for the device but a
//! download, which is also where an earlier failure shows.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{Buffer, BufferUsages as Usage, CommandEncoder, SubmissionIndex};

use super::operations::Operation;
use super::slot::{bind, describe};
use super::{Failure, Gpu, Kernel, blame};
use crate::error::{Result, catch_panic};

/// As in `model/common.wgsl`.
const GROUPS_ACROSS: usize = 32768;

/// Work is submitted once it has allocated this much, since only finished work frees its arrays.
const SUBMISSION_BYTES: u64 = 64 << 20;

/// Or once it has this many multiply-adds, which keeps it far from a driver's watchdog.
const SUBMISSION_WORK: u64 = 1 << 34;

pub struct Stream {
    gpu: Gpu,
    pending: Mutex<Pending>,
    /// For the bindings that an operation does not use: one to read, and one to write.
    unused: [Buffer; 2],
    uploaded: AtomicU64,
}

#[derive(Default)]
struct Pending {
    commands: Option<CommandEncoder>,
    bytes: u64,
    work: u64,
    /// The submission that the device is busy with.
    running: Option<SubmissionIndex>,
}

/// Four-byte values on the device.
pub struct Array {
    pub stream: Arc<Stream>,
    buffer: Buffer,
}

/// One dispatch. `arguments` are the words of the shader's `Arguments`.
pub struct Launch<'a> {
    pub operation: Operation,
    pub arguments: &'a [usize],
    pub x: Option<&'a Array>,
    pub side: Option<&'a Array>,
    pub state: Option<&'a Array>,
    pub groups: usize,
    pub multiply_adds: usize,
}

impl Stream {
    /// What it holds for work that is queued or running.
    pub const OVERHEAD: u64 = 4 * SUBMISSION_BYTES;

    pub fn new(gpu: &Gpu) -> Result<Arc<Self>> {
        let unused = [(); 2].map(|()| allocate(gpu, 4, Usage::STORAGE));
        let (pending, uploaded) = Default::default();
        let stream = Arc::new(Self { gpu: gpu.clone(), pending, unused, uploaded });
        match stream.multiplies_rightly()? {
            true => Ok(stream),
            false => Err(blame(&gpu.name, "its matrix product is wrong in the self-test".into())),
        }
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn longest_array(&self) -> usize {
        let limits = self.gpu.device.limits();
        limits.max_storage_buffer_binding_size.min(limits.max_buffer_size) as usize / 4
    }

    /// How many of the `wanted` bytes the device has free. wgpu does not tell, so this tries.
    pub fn free_bytes(&self, wanted: u64) -> u64 {
        let piece = |_| {
            let scope = self.gpu.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
            let buffer = allocate(&self.gpu, SUBMISSION_BYTES, Usage::STORAGE);
            pollster::block_on(scope.pop()).is_none().then_some(buffer)
        };
        let pieces: Vec<_> = (0..wanted.div_ceil(SUBMISSION_BYTES)).map_while(piece).collect();
        pieces.len() as u64 * SUBMISSION_BYTES
    }

    #[cfg(test)]
    pub fn uploaded_bytes(&self) -> u64 {
        self.uploaded.load(Relaxed)
    }

    pub fn zeros(self: &Arc<Self>, len: usize) -> Array {
        self.hold(allocate(
            &self.gpu,
            4 * len as u64,
            Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST,
        ))
    }

    pub fn upload<T: bytemuck::Pod>(self: &Arc<Self>, values: &[T]) -> Array {
        self.uploaded.fetch_add(size_of_val(values) as u64, Relaxed);
        self.hold(self.filled(bytemuck::cast_slice(values), Usage::STORAGE | Usage::COPY_SRC))
    }

    fn hold(self: &Arc<Self>, buffer: Buffer) -> Array {
        self.record(buffer.size(), 0, |_| {});
        Array { stream: self.clone(), buffer }
    }

    fn filled(&self, contents: &[u8], usage: Usage) -> Buffer {
        // wgpu panics if the allocation fails, and the latch then has the cause.
        let descriptor = BufferInitDescriptor { label: None, contents, usage };
        let buffer = catch_panic(|| self.gpu.device.create_buffer_init(&descriptor));
        buffer.unwrap_or_else(|failure| {
            self.gpu.fail(failure);
            self.unused[0].clone()
        })
    }

    fn record(&self, bytes: u64, work: u64, record: impl FnOnce(&mut CommandEncoder)) {
        let mut pending = self.pending.lock().unwrap_or_else(PoisonError::into_inner);
        let begin = || self.gpu.device.create_command_encoder(&Default::default());
        record(pending.commands.get_or_insert_with(begin));
        (pending.bytes, pending.work) = (pending.bytes + bytes, pending.work + work);
        if pending.bytes > SUBMISSION_BYTES || pending.work > SUBMISSION_WORK {
            self.submit(&mut pending);
        }
    }

    /// Submits what is pending, and waits for the submission before it.
    fn submit(&self, pending: &mut Pending) {
        let Pending { commands, running: earlier, .. } = std::mem::take(pending);
        let submit = || -> Result<(), Failure> {
            let index = self.gpu.queue.submit(commands.map(CommandEncoder::finish));
            pending.running = Some(index.ok_or("a submission was refused")?);
            if earlier.is_some() {
                let wait = wgpu::PollType::Wait { submission_index: earlier, timeout: None };
                self.gpu.device.poll(wait).map_err(describe)?;
            }
            Ok(())
        };
        catch_panic(submit).flatten().unwrap_or_else(|failure| self.gpu.fail(failure));
    }

    /// Fails if the device has.
    pub fn check(&self) -> Result<()> {
        self.gpu.check().map_err(|failure| blame(&self.gpu.name, failure))
    }
}

impl Array {
    pub fn len(&self) -> usize {
        self.buffer.size() as usize / 4
    }

    /// Queues an operation that has this array as its y.
    pub(super) fn launch(&self, launch: Launch) {
        let Launch { operation, arguments, x, side, state, groups, multiply_adds } = launch;
        let (Stream { gpu, unused, .. }, mut words) = (&*self.stream, [0; 20]);
        let pipeline = match gpu.pipeline(Kernel::Model(operation), |_| Ok(())) {
            Ok(pipeline) => pipeline,
            Err(failure) => return gpu.fail(failure),
        };
        words.iter_mut().zip(arguments).for_each(|(word, &it)| *word = it as u32);
        let arguments = self.stream.filled(bytemuck::cast_slice(&words), Usage::UNIFORM);
        let [x, side, state] = [(x, 0), (side, 0), (state, 1)]
            .map(|(array, otherwise)| array.map_or(&unused[otherwise], |it| &it.buffer));
        let bind_group = bind(gpu, [&arguments, x, side, &self.buffer, state]);
        // An operation that is small still takes the device some microseconds.
        self.stream.record(0, multiply_adds.max(1 << 25) as u64, |commands| {
            let mut pass = commands.begin_compute_pass(&Default::default());
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &bind_group, &[]);
            pass.dispatch_workgroups(
                groups.min(GROUPS_ACROSS) as u32,
                groups.div_ceil(GROUPS_ACROSS) as u32,
                1,
            );
        });
    }

    pub fn download(&self) -> Result<Vec<f32>> {
        let (stream, size, (sender, mapped)) = (&self.stream, self.buffer.size(), mpsc::channel());
        let readback = allocate(&stream.gpu, size, Usage::MAP_READ | Usage::COPY_DST);
        stream.record(0, u64::MAX / 2, |commands| {
            commands.copy_buffer_to_buffer(&self.buffer, 0, &readback, 0, size);
            let send = move |result| drop(sender.send(result));
            commands.map_buffer_on_submit(&readback, wgpu::MapMode::Read, .., send);
        });
        let read = || {
            stream.gpu.check()?;
            stream.gpu.device.poll(wgpu::PollType::wait_indefinitely()).map_err(describe)?;
            stream.gpu.check()?;
            mapped.recv().map_err(describe)?.map_err(describe)?;
            Ok(bytemuck::pod_collect_to_vec(&readback.get_mapped_range(..).map_err(describe)?))
        };
        catch_panic(read).flatten().map_err(|failure| blame(&stream.gpu.name, failure))
    }
}

impl Clone for Array {
    fn clone(&self) -> Self {
        let copy = self.stream.zeros(self.len());
        let size = self.buffer.size();
        self.stream
            .record(0, 0, |it| it.copy_buffer_to_buffer(&self.buffer, 0, &copy.buffer, 0, size));
        copy
    }
}

fn allocate(gpu: &Gpu, size: u64, usage: Usage) -> Buffer {
    gpu.device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}
