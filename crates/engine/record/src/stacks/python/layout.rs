//! The offsets of the fields that the reader needs in CPython's structures, on a 64-bit machine.
//!
//! Every number here is an `offsetof` from the headers of that version. From 3.13, the interpreter
//! publishes the offsets in `_Py_DebugOffsets`, but the layout of that table changes with each minor
//! version. So the numbers for those versions are positions in the table.

use super::field;
use super::lines::LineFormat;
use crate::stacks::binary::data_from;

pub(super) const KNOWN_VERSIONS: &str = "3.9 to 3.15";

/// No structure that the reader uses is this large, so a larger published offset is corrupt.
const MAX_OFFSET: u64 = 1 << 20;
/// The `owner` of a frame that marks a call from C is at least this, from 3.12.
const FIRST_MARKER_OWNER: u8 = 3;

pub(super) struct Layout {
    pub(super) threads: ThreadLayout,
    pub(super) frame: FrameLayout,
    pub(super) code: CodeLayout,
}

/// The path from `_PyRuntime` to a thread's innermost frame.
pub(super) struct ThreadLayout {
    pub(super) first_interpreter: u64,
    pub(super) next_interpreter: u64,
    pub(super) first_state: u64,
    pub(super) next_state: u64,
    pub(super) id: u64,
    pub(super) frame: u64,
    /// In 3.11 and 3.12, `frame` leads to a `_PyCFrame`, which has the frame at this offset.
    pub(super) frame_in_cframe: Option<u64>,
}

/// A `PyFrameObject`, or from 3.11 a `_PyInterpreterFrame`.
pub(super) struct FrameLayout {
    pub(super) previous: u64,
    pub(super) code: u64,
    pub(super) position: InstructionEncoding,
    owner: Option<u64>,
}

/// How a frame records its current instruction, in the field `at`.
#[derive(Clone, Copy)]
pub(super) enum InstructionEncoding {
    /// An `int` that counts units from the start of the bytecode.
    Index { at: u64, unit_bytes: u64 },
    /// A pointer into the code object, whose instructions start at `bytecode`.
    Pointer { at: u64, bytecode: u64 },
    /// A pointer into one of the code object's `copies`, which the frame's `index` selects.
    ThreadLocalPointer { at: u64, index: u64, copies: u64 },
}

/// A `PyCodeObject`, and the strings and bytes that it refers to.
pub(super) struct CodeLayout {
    pub(super) object_type: u64,
    pub(super) file: u64,
    pub(super) name: u64,
    pub(super) line_table: u64,
    pub(super) first_line: u64,
    pub(super) line_format: LineFormat,
    /// The length field of a string or of bytes.
    pub(super) length: u64,
    pub(super) bytes_data: u64,
    pub(super) string_state: u64,
    /// The position of the `kind` bits in a string's state. `compact` and `ascii` follow them.
    pub(super) kind_shift: u32,
    pub(super) ascii_data: u64,
    pub(super) non_ascii_data: u64,
}

impl FrameLayout {
    /// The number of bytes that hold all the fields.
    pub(super) fn len(&self) -> usize {
        let position_end = match self.position {
            InstructionEncoding::Index { at, .. } => at + 4,
            InstructionEncoding::Pointer { at, .. } => at + 8,
            InstructionEncoding::ThreadLocalPointer { at, index, .. } => (at + 8).max(index + 4),
        };
        let owner_end = self.owner.map_or(0, |owner| owner + 1);
        position_end.max(owner_end).max(self.previous + 8).max(self.code + 8) as usize
    }

    /// Whether the frame in `bytes` only marks a call from C, and so runs no code of the program.
    pub(super) fn is_entry_marker(&self, bytes: &[u8]) -> bool {
        let owner = self.owner.and_then(|owner| field(bytes, owner));
        owner.is_some_and(|[owner]| owner >= FIRST_MARKER_OWNER)
    }
}

impl Layout {
    /// The layout of the interpreter `elf`, if it is a known release. `symbol` gives the address of
    /// a symbol that it defines.
    pub(super) fn of(elf: &object::File<'_>, symbol: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let data = |name: &str| data_from(elf, symbol(name)?);
        let Some(version) = data("Py_Version") else {
            // `Py_Version` is new in 3.11. These functions are new in 3.10 and in 3.9.
            let minor = if symbol("Py_NewRef").is_some() { 10 } else { 9 };
            let is_known =
                symbol("PyFrame_GetCode").is_some() && symbol("PyFrame_GetLasti").is_none();
            return Self::from_headers(minor).filter(|_| is_known);
        };
        let [major, minor, _, level] =
            (u64::from_ne_bytes(field(version, 0)?) as u32).to_be_bytes();
        // The structures can change until the first release candidate, whose level is 0xc1.
        if major != 3 || level < 0xc0 {
            return None;
        }
        Self::from_headers(minor).or_else(|| Self::from_debug_offsets(minor, data("_PyRuntime")?))
    }

    pub(super) fn from_headers(minor: u8) -> Option<Self> {
        let mut layout = Self {
            threads: ThreadLayout {
                first_interpreter: 32,
                next_interpreter: 0,
                first_state: 8,
                next_state: 8,
                id: 176,
                frame: 24,
                frame_in_cframe: None,
            },
            frame: FrameLayout {
                previous: 24,
                code: 32,
                position: InstructionEncoding::Index { at: 104, unit_bytes: 1 },
                owner: None,
            },
            code: CodeLayout {
                object_type: 8,
                file: 104,
                name: 112,
                line_table: 120,
                first_line: 40,
                line_format: LineFormat::Increments,
                length: 16,
                bytes_data: 32,
                string_state: 32,
                kind_shift: 2,
                ascii_data: 48,
                non_ascii_data: 72,
            },
        };
        // The values above are those of 3.9. Each later version changes those of the one before.
        let Self { threads, frame, code } = &mut layout;
        if minor >= 10 {
            frame.position = InstructionEncoding::Index { at: 96, unit_bytes: 2 };
            code.line_format = LineFormat::Ranges;
        }
        if minor >= 11 {
            (threads.first_interpreter, threads.first_state, threads.id) = (40, 16, 152);
            (threads.frame, threads.frame_in_cframe) = (56, Some(8));
            (frame.previous, frame.position) =
                (48, InstructionEncoding::Pointer { at: 56, bytecode: 184 });
            (code.file, code.name, code.line_table, code.first_line) = (112, 120, 136, 72);
            code.line_format = LineFormat::Locations;
        }
        if minor >= 12 {
            (threads.first_state, threads.id, threads.frame_in_cframe) = (72, 136, Some(0));
            (frame.previous, frame.code, frame.owner) = (8, 0, Some(70));
            frame.position = InstructionEncoding::Pointer { at: 56, bytecode: 192 };
            (code.first_line, code.ascii_data, code.non_ascii_data) = (68, 40, 56);
        }
        (9..=12).contains(&minor).then_some(layout)
    }

    /// Reads the `_Py_DebugOffsets` with which `runtime`, the contents of `_PyRuntime`, starts.
    fn from_debug_offsets(minor: u8, runtime: &[u8]) -> Option<Self> {
        let table = DebugOffsetPositions::of(minor).filter(|_| runtime.starts_with(b"xdebugpy"))?;
        let offset = |position: u64| {
            field(runtime, 8 * position).map(u64::from_ne_bytes).filter(|&word| word < MAX_OFFSET)
        };
        // From 3.14, a free-threaded build has a copy of the bytecode for each thread, and gives a
        // whole byte to the first field of a string's state.
        let has_copies = offset(2)? != 0 && minor >= 14;
        let at = offset(table.frame_previous + 2)?;
        let position = match has_copies {
            true => InstructionEncoding::ThreadLocalPointer {
                at,
                index: offset(table.frame_previous + 6)?,
                copies: offset(table.code_file + 9)?,
            },
            false => InstructionEncoding::Pointer { at, bytecode: offset(table.code_file + 8)? },
        };
        let ascii_data = offset(table.string_state + 2)?;
        Some(Self {
            threads: ThreadLayout {
                first_interpreter: offset(5)?,
                next_interpreter: offset(8)?,
                first_state: offset(9)?,
                next_state: offset(table.next_state)?,
                id: offset(table.thread_id)?,
                frame: offset(table.next_state + 2)?,
                frame_in_cframe: None,
            },
            frame: FrameLayout {
                previous: offset(table.frame_previous)?,
                code: offset(table.frame_previous + 1)?,
                position,
                owner: Some(offset(table.frame_previous + 4)?),
            },
            code: CodeLayout {
                object_type: offset(table.object_type)?,
                file: offset(table.code_file)?,
                name: offset(table.code_file + 1)?,
                line_table: offset(table.code_file + 3)?,
                first_line: offset(table.code_file + 4)?,
                line_format: LineFormat::Locations,
                length: offset(table.string_state + 1)?,
                bytes_data: offset(table.bytes_data)?,
                string_state: offset(table.string_state)?,
                kind_shift: if has_copies { 8 } else { 2 },
                ascii_data,
                non_ascii_data: ascii_data + 16,
            },
        })
    }
}

/// The positions of some entries in `_Py_DebugOffsets`, in words. The other entries that the reader
/// needs are at the same distance from these in every known version.
struct DebugOffsetPositions {
    next_state: u64,
    thread_id: u64,
    frame_previous: u64,
    code_file: u64,
    object_type: u64,
    bytes_data: u64,
    string_state: u64,
}

impl DebugOffsetPositions {
    fn of(minor: u8) -> Option<Self> {
        let [
            next_state,
            thread_id,
            frame_previous,
            code_file,
            object_type,
            bytes_data,
            string_state,
        ] = match minor {
            13 => [21, 24, 29, 35, 45, 66, 68],
            14 => [24, 27, 32, 40, 51, 76, 78],
            15 => [24, 30, 40, 48, 59, 88, 90],
            _ => return None,
        };
        Some(Self {
            next_state,
            thread_id,
            frame_previous,
            code_file,
            object_type,
            bytes_data,
            string_state,
        })
    }
}
