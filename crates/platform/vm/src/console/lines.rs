//! Adds source lines to a trace, where the kernel or a module has debug information.
//!
//! A trace is whole without them, so whatever fails here only leaves its lines as they were.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use brownout_block::kernel::frame;
use object::{Object, ObjectSection, ObjectSymbol};

use crate::tool;

/// A line of the trace, the function that it names, and the offset in that.
type Wanted = (usize, String, u64);

/// The section that has the function `name`, and its offset there. None if two have that name.
fn locate<'f>(elf: &object::File<'f>, name: &str) -> Option<(&'f str, u64)> {
    let mut named = elf.symbols().filter(|symbol| symbol.name() == Ok(name));
    let symbol = named.next().filter(|_| named.next().is_none())?;
    let section = elf.section_by_index(symbol.section_index()?).ok()?;
    Some((section.name().ok()?, symbol.address().checked_sub(section.address())?))
}

/// Adds the source lines of `wanted`, which are all in the file `path`.
fn look_up(trace: &mut [String], path: &Path, wanted: &[Wanted]) -> Option<()> {
    // brownout: allow(error-as-fact) a trace is whole without source lines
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
        for ((index, _), place) in
            frames.iter().zip(String::from_utf8_lossy(&output.stdout).lines())
        {
            let place = place.split(" (discriminator").next().unwrap_or_default();
            if !place.starts_with("??") && !place.ends_with(":?") && !place.ends_with(":0") {
                trace[*index] += &format!("  {place}");
            }
        }
    }
    Some(())
}

/// `file_of` gives the file of a module, or of the kernel itself.
pub(crate) fn annotate<'a>(
    trace: &mut [String],
    file_of: impl Fn(Option<&str>) -> Option<&'a Path>,
) {
    let mut files: BTreeMap<&Path, Vec<Wanted>> = BTreeMap::new();
    for (index, line) in trace.iter().enumerate() {
        let Some((function, offset, module)) = frame(line) else { continue };
        // A caller's address is that of the instruction after its call.
        let offset = offset.saturating_sub(u64::from(line.starts_with(' ')));
        if let Some(path) = file_of(module) {
            files.entry(path).or_default().push((index, function.to_owned(), offset));
        }
    }
    for (path, wanted) in files {
        look_up(trace, path, &wanted);
    }
}
