//! What goes wrong on a device.

use crate::error::Error;

/// A clause about the device, such as "it has too little memory free".
pub type GpuFailure = String;

pub const NO_ROOM: &str = "it has too little memory free";

pub fn blame(device: &str, failure: GpuFailure) -> Error {
    Error::Gpu(format!("the GPU {device} failed: {}", failure.trim_end_matches('.')))
}

pub fn describe(error: impl std::error::Error) -> GpuFailure {
    error.to_string()
}
