//! Loads the executables and libraries that stacks pass through.
//!
//! A binary that cannot be read or parsed only costs a report some frames, so every failure here is
//! `None`.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;

use brownout_sys::page_bytes;
use bytes::Bytes;
use framehop::{ExplicitModuleSectionInfo, Module};
use object::{Object, ObjectSection, ObjectSegment};

use crate::tracee::MemoryMapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BinaryId(usize);

/// An executable or shared library, mapped into our memory.
pub(super) struct ElfBinary {
    pub(super) path: PathBuf,
    pub(super) image: Bytes,
}

/// Every binary that has been loaded, so that each is mapped only once.
#[derive(Default)]
pub(super) struct BinaryCache {
    all: Vec<ElfBinary>,
    ids: HashMap<(String, PathBuf), Option<BinaryId>>,
}

impl BinaryCache {
    pub(super) fn get(&self, id: BinaryId) -> &ElfBinary {
        &self.all[id.0]
    }

    pub(super) fn load(&mut self, mapping: &MemoryMapping) -> Option<BinaryId> {
        *self.ids.entry((mapping.file_key.clone(), mapping.path.clone())).or_insert_with(|| {
            // brownout: allow(exists) the binary's frames are only left unnamed
            let path = Some(&mapping.path).filter(|path| path.is_absolute() && path.is_file())?;
            // brownout: allow(error-as-fact) the binary's frames are only left unnamed
            let image = brownout_sys::map_file(&File::open(path).ok()?).ok()?;
            self.all.push(ElfBinary { path: path.clone(), image });
            Some(BinaryId(self.all.len() - 1))
        })
    }
}

impl ElfBinary {
    /// The unwind tables for `mapping` of this binary, and the mapping's load bias.
    pub(super) fn module(&self, mapping: &MemoryMapping) -> Option<(Module<Bytes>, u64)> {
        let elf = object::File::parse(&*self.image).ok()?;
        // Segments can share a page of the file. The executable one is the last to start in it.
        let starts_by_here = |offset: u64| offset - offset % page_bytes() <= mapping.offset;
        let is_code = |segment: &object::Segment<'_, '_>| segment.permissions().executable();
        let segment = elf
            .segments()
            .filter(|segment| is_code(segment) && starts_by_here(segment.file_range().0))
            .last()?;
        let file_start = mapping.addresses.start.wrapping_sub(mapping.offset);
        let bias = file_start.wrapping_add(segment.file_range().0).wrapping_sub(segment.address());
        let addresses = |name: &str| {
            elf.section_by_name(name)
                .map(|section| section.address()..section.address() + section.size())
        };
        let data = |name: &str| Some(self.image.slice_ref(elf.section_by_name(name)?.data().ok()?));
        let sections = ExplicitModuleSectionInfo {
            base_svma: 0,
            text_svma: addresses(".text"),
            got_svma: addresses(".got"),
            eh_frame_svma: addresses(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: addresses(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..ExplicitModuleSectionInfo::default()
        };
        Some((Module::new(String::new(), mapping.addresses.range(), bias, sections), bias))
    }
}
