mod device;
mod shader_text;
