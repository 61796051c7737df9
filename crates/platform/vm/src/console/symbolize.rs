//! Adds source file names and line numbers to a kernel stack trace, using `addr2line`.
//!
//! This needs debug information in the kernel or module. On any error the trace is left unchanged.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use brownout_block::kernel::parse_frame;
use object::{Object, ObjectSection, ObjectSymbol};

use crate::tool;

/// A stack frame to look up: its line's index in the trace, its function, and the offset in the
/// function.
type TraceFrame = (usize, String, u64);

/// Returns the section that contains the function `name`, and the function's offset in it. `None`
/// if the name is missing or ambiguous.
fn locate<'f>(elf: &object::File<'f>, name: &str) -> Option<(&'f str, u64)> {
    let mut named = elf.symbols().filter(|symbol| symbol.name() == Ok(name));
    let symbol = named.next().filter(|_| named.next().is_none())?;
    let section = elf.section_by_index(symbol.section_index()?).ok()?;
    Some((section.name().ok()?, symbol.address().checked_sub(section.address())?))
}

/// Appends source locations to the `wanted` frames, which are all in the ELF file at `path`.
fn annotate_from_file(trace: &mut [String], path: &Path, wanted: &[TraceFrame]) -> Option<()> {
    // brownout: allow(error-as-fact) source locations are optional
    let bytes = File::open(path).and_then(|file| brownout_sys::map_file(&file)).ok()?;
    let elf = object::File::parse(&*bytes).ok().filter(Object::has_debug_symbols)?;
    // In a module every section starts at zero, so an address alone is ambiguous.
    let mut sections: BTreeMap<&str, Vec<(usize, u64)>> = BTreeMap::new();
    for (index, function, offset) in wanted {
        if let Some((section, start)) = locate(&elf, function) {
            sections.entry(section).or_default().push((*index, start.saturating_add(*offset)));
        }
    }
    for (section, frames) in sections {
        let mut command = tool::command("addr2line", "binutils").ok()?;
        command.arg("-e").arg(path).args(["-j", section]);
        command.args(frames.iter().map(|(_, at)| format!("{at:#x}")));
        let output = tool::output(command).ok()?;
        let locations = String::from_utf8_lossy(&output.stdout);
        for ((index, _), line) in frames.iter().zip(locations.lines()) {
            let location = line.split(" (discriminator").next().unwrap_or_default();
            if !(location.starts_with("??") || location.ends_with(":?") || location.ends_with(":0"))
            {
                trace[*index] += &format!("  {location}");
            }
        }
    }
    Some(())
}

/// Appends source locations to the frames in `trace`. `file_of` maps a module name to its ELF file,
/// or `None` to the kernel's.
pub(crate) fn annotate<'a>(
    trace: &mut [String],
    file_of: impl Fn(Option<&str>) -> Option<&'a Path>,
) {
    let mut files: BTreeMap<&Path, Vec<TraceFrame>> = BTreeMap::new();
    for (index, line) in trace.iter().enumerate() {
        let Some((function, offset, module)) = parse_frame(line) else { continue };
        // A caller's frame has the return address, so subtract 1 to land inside the call
        // instruction.
        let offset = offset.saturating_sub(u64::from(line.starts_with(' ')));
        if let Some(path) = file_of(module) {
            files.entry(path).or_default().push((index, function.to_owned(), offset));
        }
    }
    for (path, wanted) in files {
        annotate_from_file(trace, path, &wanted);
    }
}
