mod device;
mod operations;
mod shader_text;
mod translation;
