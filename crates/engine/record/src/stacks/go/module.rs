//! Locates the Go runtime's tables in an ELF file that may have no symbols.
//!
//! The runtime's `moduledata` holds the addresses that the function table lacks. It is recognised
//! by its first two words, which point to that table and to the table's list of names.

use std::collections::HashMap;

use bytes::Bytes;
use memchr::memmem;
use object::{Object, ObjectSection};

use super::table::FunctionTable;
use crate::stacks::binary::data_from;

/// The sections that can hold the function table. An external linker merges it into the last.
const TABLE_SECTIONS: [&str; 3] = [".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro"];
const MODULE_SECTIONS: [&str; 3] = [".go.module", ".noptrdata", ".data"];
/// The position of `moduledata.text`, in words.
const TEXT_WORD: usize = 22;
/// The positions that `moduledata.gofunc` may have. It is 38 in Go 1.18, and 40 from 1.20.
const FUNCTION_DATA_WORDS: std::ops::Range<usize> = 38..MODULE_WORDS;
const MODULE_WORDS: usize = 48;

/// Whether the Go toolchain built `elf`.
pub(in crate::stacks) fn has_go_sections(elf: &object::File<'_>) -> bool {
    [".go.buildinfo", ".gopclntab"].iter().any(|name| elf.section_by_name(name).is_some())
}

/// The path of the main module, from the build information.
pub(super) fn main_module(elf: &object::File<'_>) -> Option<String> {
    let info = elf.section_by_name(".go.buildinfo")?.data().ok()?;
    let label = b"\nmod\t";
    let path =
        info[memmem::find(info, label)? + label.len()..].split(|&byte| byte == b'\t').next()?;
    Some(str::from_utf8(path).ok()?.to_owned())
}

pub(super) fn find_table(image: &Bytes, elf: &object::File<'_>) -> Option<FunctionTable> {
    for section in TABLE_SECTIONS.iter().filter_map(|name| elf.section_by_name(name)) {
        let Ok(data) = section.data() else { continue };
        // A header's magic number ends with three 0xff bytes, and two bytes of padding follow it.
        for found in memmem::find_iter(data, b"\xff\xff\xff\0\0") {
            let Some(start) = found.checked_sub(1) else { continue };
            let Some(mut table) = FunctionTable::parse(image.slice_ref(&data[start..])) else {
                continue;
            };
            let header = section.address().wrapping_add(start as u64);
            let pointers = [header, header.wrapping_add(table.names_offset())];
            let Some(module) = find_module(elf, pointers) else { continue };
            let candidates =
                module[FUNCTION_DATA_WORDS].iter().filter_map(|&at| data_from(elf, at));
            table.locate(module[TEXT_WORD], candidates.map(|data| image.slice_ref(data)));
            return Some(table);
        }
    }
    None
}

/// The first words of the `moduledata` that starts with `pointers`.
fn find_module(elf: &object::File<'_>, pointers: [u64; 2]) -> Option<[u64; MODULE_WORDS]> {
    for section in MODULE_SECTIONS.iter().filter_map(|name| elf.section_by_name(name)) {
        let Ok(data) = section.data() else { continue };
        if let Some(start) = memmem::find(data, pointers.map(u64::to_le_bytes).as_flattened()) {
            let words = data[start..].as_chunks().0.first_chunk::<MODULE_WORDS>()?;
            return Some(words.map(u64::from_le_bytes));
        }
    }
    // In a position-independent binary, a linker may leave the pointers only in the relocations.
    let pointer_at: HashMap<u64, u64> = elf
        .dynamic_relocations()?
        .map(|(address, relocation)| (address, relocation.addend().cast_unsigned()))
        .collect();
    let word = |start: u64, position: usize| {
        pointer_at.get(&start.wrapping_add(8 * position as u64)).copied().unwrap_or(0)
    };
    let start = pointer_at.keys().find(|&&start| [word(start, 0), word(start, 1)] == pointers)?;
    Some(std::array::from_fn(|position| word(*start, position)))
}
