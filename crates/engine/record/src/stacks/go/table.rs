//! Reads the function table of Go 1.18 and later, `.gopclntab`, which `runtime/symtab.go` defines.

use std::ffi::CStr;

use bytes::Bytes;

/// The maximum depth of inlined calls at one address.
const MAX_INLINED: usize = 32;
/// The number of functions on which a candidate for the address of the function data is tested.
const TESTED_FUNCTIONS: usize = 16;
/// The index of the value table that gives the inlined call at each address.
const INLINE_INDEX_TABLE: usize = 2;
/// The index of the function data that lists the inlined calls.
const INLINE_TREE_DATA: usize = 3;
/// The flag of a function that is always the outermost on its stack.
const TOP_FRAME_FLAG: u8 = 1;

/// The offsets of the fields that every version has in a function's record.
const NAME: usize = 4;
const FRAME_SIZE_TABLE: usize = 16;
const FILE_TABLE: usize = 20;
const LINE_TABLE: usize = 24;
const TABLE_COUNT: usize = 28;
const UNIT: usize = 32;

/// The sizes and offsets that differ between versions.
#[derive(Clone, Copy)]
struct PclntabLayout {
    /// The size of the fixed part of a function's record. It ends with the function's id, its
    /// flags, a byte of padding, and the number of its data offsets.
    function_bytes: usize,
    inlined_call_bytes: usize,
    /// The offset of an inlined call's name. The position of its call site follows that.
    inlined_name: usize,
}

const GO_1_18: PclntabLayout =
    PclntabLayout { function_bytes: 40, inlined_call_bytes: 20, inlined_name: 12 };
const GO_1_20: PclntabLayout =
    PclntabLayout { function_bytes: 44, inlined_call_bytes: 16, inlined_name: 4 };

pub(super) struct FunctionTable {
    format: PclntabLayout,
    /// The unit of a distance between instructions, in bytes.
    instruction_bytes: u64,
    function_count: usize,
    names_offset: u64,
    names: Bytes,
    /// For each compilation unit, the offsets of its files in `files`.
    units: Bytes,
    files: Bytes,
    /// The tables that give a value for each instruction of a function.
    values: Bytes,
    /// A sorted list of each function's entry and the offset of its record, and then the records.
    functions: Bytes,
    /// The address that the functions' entries are relative to.
    text: u64,
    /// The data that holds the lists of inlined calls, or nothing if it was not found.
    function_data: Bytes,
}

/// One function of a [`FunctionTable`].
pub(in crate::stacks) struct Function<'a> {
    table: &'a FunctionTable,
    entry: u64,
    len: u64,
    record: &'a [u8],
}

/// A function that is running, and its current line.
pub(super) struct GoCall {
    pub(super) function: Option<String>,
    pub(super) file: String,
    pub(super) line: u32,
}

impl FunctionTable {
    /// Parses the header at the start of `data`. Call [`Self::locate`] next.
    pub(super) fn parse(data: Bytes) -> Option<Self> {
        let format = match data.first_chunk()? {
            [0xf0, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8] => GO_1_18,
            [0xf1, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 8] => GO_1_20,
            _ => return None,
        };
        let words = data.as_chunks().0.first_chunk::<9>()?.map(usize::from_le_bytes);
        let [_, function_count, _, _, names, units, files, values, functions] = words;
        let part = |start: usize, end: usize| Some(data.slice_ref(data.get(start..end)?));
        let functions_part = part(functions, data.len())?;
        (function_count < functions_part.len() / 8).then_some(Self {
            format,
            instruction_bytes: u64::from(data[6]),
            function_count,
            names_offset: names as u64,
            names: part(names, units)?,
            units: part(units, files)?,
            files: part(files, values)?,
            values: part(values, functions)?,
            functions: functions_part,
            text: 0,
            function_data: Bytes::new(),
        })
    }

    /// The offset of the list of names from the header.
    pub(super) fn names_offset(&self) -> u64 {
        self.names_offset
    }

    /// Sets the address of the code, and takes the first of `candidates` that holds function data.
    pub(super) fn locate(&mut self, text: u64, candidates: impl Iterator<Item = Bytes>) {
        self.text = text;
        for candidate in candidates {
            self.function_data = candidate;
            let functions = (0..self.function_count).filter_map(|index| self.function(index));
            let inlining = functions.filter(|function| function.inline_tree_offset().is_some());
            if inlining.take(TESTED_FUNCTIONS).all(|function| function.inlined_call(0).is_some()) {
                return;
            }
        }
        self.function_data = Bytes::new();
    }

    pub(super) fn file_names(&self) -> impl Iterator<Item = &[u8]> {
        self.files.split(|&byte| byte == 0)
    }

    pub(super) fn function_at(&self, address: u64) -> Option<Function<'_>> {
        let offset = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let entries = self.functions.as_chunks::<8>().0.get(..self.function_count)?;
        let after =
            entries.partition_point(|entry| number(entry, 0).is_some_and(|at| at <= offset));
        let function = self.function(after.checked_sub(1)?)?;
        (address.checked_sub(function.entry)? < function.len).then_some(function)
    }

    fn function(&self, index: usize) -> Option<Function<'_>> {
        // The list has one more entry than there are functions, which marks the end of the last.
        let [start, record, end] =
            [0, 4, 8].map(|offset| number(&self.functions, 8 * index + offset));
        Some(Function {
            table: self,
            entry: self.text.checked_add(u64::from(start?))?,
            len: u64::from(end?.checked_sub(start?)?),
            record: self.functions.get(record? as usize..)?,
        })
    }
}

impl Function<'_> {
    pub(super) fn name(&self) -> Option<&[u8]> {
        string_at(&self.table.names, number(self.record, NAME)?)
    }

    pub(super) fn is_outermost(&self) -> bool {
        let flags = self.record.get(self.table.format.function_bytes - 3);
        flags.is_some_and(|flags| flags & TOP_FRAME_FLAG != 0)
    }

    /// How far the function has moved the stack pointer when it reaches `address`.
    pub(super) fn frame_bytes(&self, address: u64) -> Option<u32> {
        self.value_at(FRAME_SIZE_TABLE, address)
    }

    /// The calls that are running at `address`: those that were inlined, and then this function.
    pub(super) fn calls_at(&self, mut address: u64) -> Vec<GoCall> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut calls = Vec::new();
        for _ in 0..MAX_INLINED {
            let Some(file) = self.file_at(address) else { break };
            let Some(line) = self.value_at(LINE_TABLE, address) else { break };
            let (name, call_site) = match self.inline_index(address) {
                Some(index) => self.inlined_call(index).unzip(),
                None => (self.name(), None),
            };
            calls.push(GoCall { function: name.map(text), file: text(file), line });
            let Some(call_site) = call_site else { break };
            address = call_site;
        }
        calls
    }

    fn file_at(&self, address: u64) -> Option<&[u8]> {
        let index =
            number(self.record, UNIT)? as usize + self.value_at(FILE_TABLE, address)? as usize;
        string_at(&self.table.files, number(&self.table.units, 4 * index)?)
    }

    /// The position in the list of inlined calls of the innermost one at `address`.
    fn inline_index(&self, address: u64) -> Option<u32> {
        if number(self.record, TABLE_COUNT)? as usize <= INLINE_INDEX_TABLE {
            return None;
        }
        self.value_at(self.table.format.function_bytes + 4 * INLINE_INDEX_TABLE, address)
    }

    fn inline_tree_offset(&self) -> Option<usize> {
        let fixed_bytes = self.table.format.function_bytes;
        if usize::from(*self.record.get(fixed_bytes - 1)?) <= INLINE_TREE_DATA {
            return None;
        }
        let position = number(self.record, TABLE_COUNT)? as usize + INLINE_TREE_DATA;
        let offset = number(self.record, fixed_bytes + 4 * position)?;
        (offset != u32::MAX).then_some(offset as usize)
    }

    /// The name of the inlined call `index`, and an address whose line is its call site.
    fn inlined_call(&self, index: u32) -> Option<(&[u8], u64)> {
        let FunctionTable { format, names, function_data, .. } = self.table;
        let start = self.inline_tree_offset()? + index as usize * format.inlined_call_bytes;
        let name = number(function_data, start + format.inlined_name)?;
        let call_site = u64::from(number(function_data, start + format.inlined_name + 4)?);
        let starts_a_name = names.get((name as usize).checked_sub(1)?) == Some(&0);
        if !starts_a_name || call_site >= self.len {
            return None;
        }
        Some((string_at(names, name)?, self.entry.checked_add(call_site)?))
    }

    /// The value at `address` in the table whose offset is in the record's `field`, unless that
    /// value is negative. A table is pairs of a change to the value and the length that it covers.
    fn value_at(&self, field: usize, address: u64) -> Option<u32> {
        let start = number(self.record, field).filter(|&start| start != 0)?;
        let mut bytes = self.table.values.get(start as usize..)?;
        let (mut value, mut end) = (-1_i32, self.entry);
        loop {
            let change = read_varint(&mut bytes)?;
            // Only the first pair can have no change. Later, that marks the end of the table.
            if change == 0 && end != self.entry {
                return None;
            }
            // The lowest bit is the sign.
            value = value.wrapping_add((change >> 1).cast_signed() ^ -(change & 1).cast_signed());
            let len = u64::from(read_varint(&mut bytes)?) * self.table.instruction_bytes;
            end = end.checked_add(len)?;
            if address < end {
                return u32::try_from(value).ok();
            }
        }
    }
}

fn number(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn string_at(strings: &[u8], offset: u32) -> Option<&[u8]> {
    CStr::from_bytes_until_nul(strings.get(offset as usize..)?).ok().map(CStr::to_bytes)
}

/// Consumes groups of seven bits, lowest first.
fn read_varint(bytes: &mut &[u8]) -> Option<u32> {
    let mut value = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = *bytes.split_off_first()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A table with `main.f` at 0x1000..0x1010, which inlines `main.g` in its second half.
    fn sample() -> Vec<u8> {
        let numbers = |numbers: &[u32]| numbers.iter().flat_map(|n| n.to_le_bytes()).collect();
        let record = [0, 0, 0, 0, 0, 1, 4, 3, 0, 0, 4 << 24, 0, 0, 9, !0, !0, !0, 0];
        let parts: [Vec<u8>; 5] = [
            b"main.f\0main.g\0".to_vec(),
            numbers(&[0]),
            b"a.go\0".to_vec(),
            vec![0, 2, 16, 0, 22, 8, 13, 8, 0, 0, 8, 2, 8, 0],
            numbers(&[&[0, 12, 16][..], &record].concat()),
        ];
        let mut table = vec![0xf1, 0xff, 0xff, 0xff, 0, 0, 1, 8];
        table.extend([1_u64, 1, 0].map(u64::to_le_bytes).as_flattened());
        let mut offset = 72;
        for part in &parts {
            table.extend(u64::to_le_bytes(offset));
            offset += part.len() as u64;
        }
        [table, parts.concat()].concat()
    }

    fn calls(table: Vec<u8>, address: u64) -> Option<Vec<String>> {
        let mut table = FunctionTable::parse(table.into())?;
        let tree = Bytes::from_static(&[0, 0, 0, 0, 7, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0]);
        table.locate(0x1000, [Bytes::from_static(&[0; 16]), tree].into_iter());
        let describe = |call: GoCall| {
            format!("{} {}:{}", call.function.unwrap_or_default(), call.file, call.line)
        };
        Some(table.function_at(address)?.calls_at(address).into_iter().map(describe).collect())
    }

    #[test]
    fn an_address_has_its_inlined_calls_and_a_damaged_table_causes_no_panic() {
        assert_eq!(calls(sample(), 0x1007).unwrap(), ["main.f a.go:10"]);
        assert_eq!(calls(sample(), 0x1008).unwrap(), ["main.g a.go:3", "main.f a.go:10"]);
        assert_eq!(calls(sample(), 0x1010), None);
        for position in 0..sample().len() {
            for byte in [0, 1, 0x7f, 0x80, 0xff] {
                let mut table = sample();
                table[position] = byte;
                assert!(calls(table, 0x1008).is_none_or(|calls| calls.len() <= MAX_INLINED));
            }
        }
    }
}
