//! Reads a pickle, which is a program for a stack machine. Python's `pickletools` documents the
//! opcodes. Only those that a state_dict needs are here, for protocols 2 to 5.

use std::collections::HashMap;

use super::globals::Global;
use super::objects::{Objects, Value, damaged};
use crate::container::Problem;
use crate::container::cursor::Cursor;

/// The most bytes of pickles in one file.
pub const LARGEST_PICKLE: usize = 64 << 20;
/// A tensor takes about 35, so this allows for 100,000 in one file. An opcode adds at most one
/// object, so it also bounds the memory.
const MOST_OPCODES: usize = 4_000_000;

pub const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const STOP: u8 = b'.';
const MARK: u8 = b'(';

const NONE: u8 = b'N';
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const BININT: u8 = b'J';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const LONG1: u8 = 0x8a;
const BINFLOAT: u8 = b'G';
const BINUNICODE: u8 = b'X';
const SHORT_BINUNICODE: u8 = 0x8c;
const BINSTRING: u8 = b'T';
const SHORT_BINSTRING: u8 = b'U';

const EMPTY_TUPLE: u8 = b')';
const TUPLE: u8 = b't';
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const EMPTY_LIST: u8 = b']';
const APPEND: u8 = b'a';
const APPENDS: u8 = b'e';
const EMPTY_DICT: u8 = b'}';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';

const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const MEMOIZE: u8 = 0x94;
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';

const GLOBAL: u8 = b'c';
const STACK_GLOBAL: u8 = 0x93;
const REDUCE: u8 = b'R';
const BUILD: u8 = b'b';
const BINPERSID: u8 = b'Q';

pub struct Pickle<'a> {
    pub root: Value<'a>,
    pub objects: Objects<'a>,
}

/// Leaves the cursor after the pickle's last opcode.
pub fn read<'a>(cursor: &mut Cursor<'a>) -> Result<Pickle<'a>, Problem> {
    let mut machine = Machine::default();
    for _ in 0..MOST_OPCODES {
        match cursor.read()? {
            STOP => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
            opcode => machine.step(opcode, cursor)?,
        }
    }
    Err(format!("its pickle has more than the limit of {MOST_OPCODES} opcodes"))
}

#[derive(Default)]
struct Machine<'a> {
    stack: Vec<Value<'a>>,
    /// The height of the stack at each `MARK` that is still open.
    marks: Vec<usize>,
    memo: HashMap<u32, Value<'a>>,
    objects: Objects<'a>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Result<(), Problem> {
        match opcode {
            PROTO => _ = cursor.read::<u8>()?,
            FRAME => _ = cursor.read::<u64>()?,
            MARK => self.marks.push(self.stack.len()),
            BINPUT => self.memoize(cursor.read::<u8>()?.into())?,
            LONG_BINPUT => self.memoize(cursor.read()?)?,
            MEMOIZE => self.memoize(self.memo.len() as u32)?,
            APPEND | APPENDS => {
                let items = if opcode == APPEND { self.pop_last(1) } else { self.pop_to_mark() }?;
                let Value::Sequence(list) = self.top()? else {
                    return Err(damaged("it appends to something that is not a list"));
                };
                self.objects.collections[list].extend(items);
            }
            SETITEM | SETITEMS => {
                let items = if opcode == SETITEM { self.pop_last(2) } else { self.pop_to_mark() }?;
                let (Value::Dict(dict), true) = (self.top()?, items.len().is_multiple_of(2)) else {
                    return Err(damaged("it sets items that are no pairs, or not in a dict"));
                };
                self.objects.collections[dict].extend(items);
            }
            // A state_dict has the attribute `_metadata`, with the versions of its modules.
            BUILD => {
                self.pop()?;
                if !matches!(self.top()?, Value::Dict(_)) {
                    return Err(damaged("it sets attributes of something that is not a dict"));
                }
            }
            _ => {
                let value = self.value(opcode, cursor)?;
                self.stack.push(value);
            }
        }
        Ok(())
    }

    /// Runs one of the opcodes that push a value.
    fn value(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Result<Value<'a>, Problem> {
        Ok(match opcode {
            NONE => Value::None,
            NEWTRUE | NEWFALSE => Value::Ignored,
            BINFLOAT => cursor.take(size_of::<f64>()).map(|_| Value::Ignored)?,
            BININT => Value::Int(cursor.read::<i32>()?.into()),
            BININT1 => Value::Int(cursor.read::<u8>()?.into()),
            BININT2 => Value::Int(cursor.read::<u16>()?.into()),
            LONG1 => {
                let len = cursor.read::<u8>()?;
                long(cursor.take(len.into())?)
            }
            BINUNICODE | BINSTRING => {
                let len = cursor.read::<u32>()?;
                Value::Text(text(cursor.take(len as usize)?)?)
            }
            SHORT_BINUNICODE | SHORT_BINSTRING => {
                let len = cursor.read::<u8>()?;
                Value::Text(text(cursor.take(len.into())?)?)
            }
            EMPTY_DICT => self.objects.new_dict(Vec::new()),
            EMPTY_TUPLE | EMPTY_LIST => self.objects.new_sequence(Vec::new()),
            TUPLE1..=TUPLE3 => {
                let items = self.pop_last(usize::from(opcode - TUPLE1) + 1)?;
                self.objects.new_sequence(items)
            }
            TUPLE => {
                let items = self.pop_to_mark()?;
                self.objects.new_sequence(items)
            }
            BINGET => self.recall(cursor.read::<u8>()?.into())?,
            LONG_BINGET => self.recall(cursor.read()?)?,
            GLOBAL => {
                let module = line(cursor)?;
                let name = line(cursor)?;
                Value::Global(Global::named(module, name)?)
            }
            STACK_GLOBAL => {
                let [Value::Text(module), Value::Text(name)] = self.pop_last(2)?[..] else {
                    return Err(damaged("the name of a global is not text"));
                };
                Value::Global(Global::named(module, name)?)
            }
            REDUCE => {
                let arguments = self.pop()?;
                let callable = self.pop()?;
                self.objects.reduce(callable, arguments)?
            }
            BINPERSID => {
                let id = self.pop()?;
                self.objects.load_storage(id)?
            }
            _ => {
                return Err(format!(
                    "its pickle has the opcode {opcode:#04x}, which no plain state_dict has"
                ));
            }
        })
    }

    fn top(&self) -> Result<Value<'a>, Problem> {
        self.stack.last().copied().ok_or_else(underflow)
    }

    fn pop(&mut self) -> Result<Value<'a>, Problem> {
        self.stack.pop().ok_or_else(underflow)
    }

    /// Gives them in the order in which they were pushed.
    fn pop_last(&mut self, count: usize) -> Result<Vec<Value<'a>>, Problem> {
        let first = self.stack.len().checked_sub(count).ok_or_else(underflow)?;
        Ok(self.stack.drain(first..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value<'a>>, Problem> {
        let mark = self.marks.pop().ok_or_else(underflow)?;
        self.pop_last(self.stack.len().checked_sub(mark).ok_or_else(underflow)?)
    }

    fn memoize(&mut self, key: u32) -> Result<(), Problem> {
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&self, key: u32) -> Result<Value<'a>, Problem> {
        self.memo.get(&key).copied().ok_or_else(|| damaged("it refers to an object that it lacks"))
    }
}

fn underflow() -> Problem {
    damaged("it takes more from its stack than it has put there")
}

/// An integer of any length, in two's complement.
fn long(bytes: &[u8]) -> Value<'_> {
    let is_negative = bytes.last().is_some_and(|last| last.cast_signed() < 0);
    let mut extended = [if is_negative { 0xff } else { 0 }; 8];
    let Some(low) = extended.get_mut(..bytes.len()) else { return Value::BigInt(bytes) };
    low.copy_from_slice(bytes);
    Value::Int(i64::from_le_bytes(extended))
}

fn text(bytes: &[u8]) -> Result<&str, Problem> {
    str::from_utf8(bytes).map_err(|_| damaged("a string is not UTF-8"))
}

fn line<'a>(cursor: &mut Cursor<'a>) -> Result<&'a str, Problem> {
    let start = cursor.position();
    while cursor.read::<u8>()? != b'\n' {}
    Ok(text(cursor.since(start))?.trim_end_matches('\n'))
}
