//! Loads the executables and libraries that stacks pass through.
//!
//! A binary that cannot be read or parsed only costs a report some frames, so every failure here is
//! `None`.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brownout_sys::page_bytes;
use bytes::Bytes;
use framehop::{ExplicitModuleSectionInfo, Module};
use object::{Object, ObjectSection, ObjectSegment};

use super::go::{self, GoProgram};
use crate::tracee::MemoryMapping;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(test, derive(Default))]
pub(super) struct BinaryId(usize);

/// An executable or shared library, mapped into our memory.
#[derive(Clone)]
pub(super) struct ElfBinary {
    pub(super) path: PathBuf,
    pub(super) image: Bytes,
    toolchain: Toolchain,
}

#[derive(Clone)]
enum Toolchain {
    Go(Arc<GoProgram>),
    /// A version of Go whose tables are unknown.
    UnknownGo,
    Other,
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

    /// Says of each Go binary whose tables are unknown what findings lack.
    pub(super) fn limitations(&self) -> impl Iterator<Item = String> {
        let unknown =
            self.all.iter().filter(|binary| matches!(binary.toolchain, Toolchain::UnknownGo));
        unknown.map(|binary| {
            format!(
                "{} does not have the tables of Go 1.18 or later, so findings show its lines only \
                 if it has debug information",
                binary.path.file_name().unwrap_or_default().display()
            )
        })
    }

    pub(super) fn load(&mut self, mapping: &MemoryMapping) -> Option<BinaryId> {
        *self.ids.entry((mapping.file_key.clone(), mapping.path.clone())).or_insert_with(|| {
            let mut binary = ElfBinary::open(&mapping.path)?;
            if let Some(elf) = object::File::parse(&*binary.image).ok().filter(go::has_go_sections)
            {
                let program = GoProgram::load(&binary.image, &elf);
                binary.toolchain =
                    program.map_or(Toolchain::UnknownGo, |go| Toolchain::Go(go.into()));
            }
            self.all.push(binary);
            Some(BinaryId(self.all.len() - 1))
        })
    }
}

impl ElfBinary {
    pub(super) fn open(path: &Path) -> Option<Self> {
        // brownout: allow(exists) the binary's frames are only left unnamed
        let path = Some(path).filter(|path| path.is_absolute() && path.is_file())?;
        // brownout: allow(error-as-fact) the binary's frames are only left unnamed
        let image = brownout_sys::map_file(&File::open(path).ok()?).ok()?;
        Some(Self { path: path.to_owned(), image, toolchain: Toolchain::Other })
    }

    /// The binary's Go code, if its tables could be read.
    pub(super) fn go(&self) -> Option<&GoProgram> {
        match &self.toolchain {
            Toolchain::Go(program) => Some(program),
            Toolchain::UnknownGo | Toolchain::Other => None,
        }
    }

    pub(super) fn is_go(&self) -> bool {
        !matches!(self.toolchain, Toolchain::Other)
    }

    /// What the executable `mapping` of this binary adds to the addresses in the file.
    pub(super) fn load_bias(&self, mapping: &MemoryMapping) -> Option<u64> {
        let elf = object::File::parse(&*self.image).ok()?;
        // Segments can share a page of the file. The executable one is the last to start in it.
        let starts_by_here = |offset: u64| offset - offset % page_bytes() <= mapping.offset;
        let is_code = |segment: &object::Segment<'_, '_>| segment.permissions().executable();
        let segment = elf
            .segments()
            .filter(|segment| is_code(segment) && starts_by_here(segment.file_range().0))
            .last()?;
        let file_start = mapping.addresses.start.wrapping_sub(mapping.offset);
        Some(file_start.wrapping_add(segment.file_range().0).wrapping_sub(segment.address()))
    }

    /// The unwind tables for `mapping` of this binary, and the mapping's load bias.
    pub(super) fn module(&self, mapping: &MemoryMapping) -> Option<(Module<Bytes>, u64)> {
        let (elf, bias) = (object::File::parse(&*self.image).ok()?, self.load_bias(mapping)?);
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

/// The contents of `elf` from `address` to the end of that segment.
pub(super) fn data_from<'a>(elf: &object::File<'a>, address: u64) -> Option<&'a [u8]> {
    elf.segments().find_map(|segment| {
        let offset = usize::try_from(address.checked_sub(segment.address())?).ok()?;
        segment.data().ok()?.get(offset..).filter(|data| !data.is_empty())
    })
}
