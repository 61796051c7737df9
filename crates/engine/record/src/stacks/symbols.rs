//! Maps the addresses of one binary to function names and source lines, and says whose code each is.

use std::cell::OnceCell;
use std::path::Path;

use addr2line::Loader;
use brownout_model::ByteSpan;
use object::{Object, ObjectSymbol, SymbolKind};

use super::binary::ElfBinary;
use super::debug_file;
use super::frame::{CodeOwner, SourceFrame};
use super::go::GoProgram;
use super::location::{ProjectRoots, is_in_package};

/// Name prefixes of the shared libraries that only forward calls to the kernel.
#[rustfmt::skip]
const RUNTIME_LIBRARIES: [&str; 10] = [
    "libc.so", "libc-2.", "ld-linux", "ld-musl", "ld-2.", "libpthread", "libstdc++", "libc++.so", "libaio.", "liburing",
];

/// Name prefixes that the C library and cgo's generated code reserve.
const RESERVED_FUNCTIONS: [&str; 6] =
    ["__libc_", "_IO_", "__GI_", "__syscall_", "__internal_syscall", "_cgo_"];

/// Name prefixes of the C++, Rust and Go functions that only forward calls to the kernel. They do
/// not apply to a function whose source is known to be the project's.
#[rustfmt::skip]
const RUNTIME_FUNCTIONS: [&str; 17] = [
    "std::", "core::", "alloc::", "rustix::", "nix::", "__rust", "tokio::runtime::",
    "syscall.", "internal/", "runtime.", "runtime/", "os.", "io.", "io/", "bufio.", "fmt.", "golang.org/x/sys/",
];

/// Whether the binary at `path` is a shared library that only forwards calls to the kernel.
pub(super) fn is_runtime_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.contains(".so") && RUNTIME_LIBRARIES.iter().any(|prefix| name.starts_with(prefix))
}

/// The symbols and debug information of one binary. Each part is loaded when it is first needed.
pub(super) struct ElfSymbols {
    binary: ElfBinary,
    roots: ProjectRoots,
    name: String,
    /// The separate debug file, if the binary is stripped and has one.
    separate: OnceCell<Option<ElfBinary>>,
    /// The address range and name of each function, sorted. A stripped library names only some
    /// functions, so the nearest symbol before an address may be the wrong one.
    functions: OnceCell<Vec<(ByteSpan, String)>>,
    dwarf: OnceCell<Option<Loader>>,
    go_standard_library: String,
}

impl ElfSymbols {
    pub(super) fn new(binary: &ElfBinary, roots: &ProjectRoots) -> Self {
        let go_standard_library = binary.go().and_then(GoProgram::standard_library);
        Self {
            binary: binary.clone(),
            roots: roots.clone(),
            name: binary.path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            separate: OnceCell::new(),
            functions: OnceCell::new(),
            dwarf: OnceCell::new(),
            go_standard_library: go_standard_library.unwrap_or_default(),
        }
    }

    /// The frames at `address`, innermost first. There are several if functions were inlined, and
    /// none in a library that only forwards calls to the kernel.
    pub(super) fn frames(&self, address: u64) -> Vec<SourceFrame> {
        if is_runtime_library(&self.binary.path) {
            return Vec::new();
        }
        let go = self.binary.go().and_then(|go| go.frames(address, &self.go_standard_library));
        let mut frames = go.unwrap_or_else(|| self.native_frames(address));
        for frame in &mut frames {
            frame.address = self.describe_address(address);
        }
        frames
    }

    /// A frame for `address` with only the name from the symbol table, which is quick to load.
    pub(super) fn named_frame(&self, address: u64, owner: CodeOwner) -> SourceFrame {
        let (function, address) = (self.symbol_at(address), self.describe_address(address));
        SourceFrame { function, address, owner, ..SourceFrame::default() }
    }

    fn describe_address(&self, address: u64) -> String {
        format!("{}+{address:#x}", self.name)
    }

    fn is_library(&self) -> bool {
        self.name.contains(".so")
    }

    fn native_frames(&self, address: u64) -> Vec<SourceFrame> {
        let load = || debug_file::load_dwarf(self.separate().unwrap_or(&self.binary));
        let mut frames = Vec::new();
        if let Some(dwarf) = self.dwarf.get_or_init(load)
            && let Ok(mut inlined) = dwarf.find_frames(address)
        {
            while let Ok(Some(addr2line::Frame { function, location, .. })) = inlined.next() {
                let function = function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
                let (file, line) = location.and_then(|place| place.file.zip(place.line)).unzip();
                let file = file.map(Into::into);
                frames.push(SourceFrame { function, file, line, ..SourceFrame::default() });
            }
        }
        if frames.is_empty() {
            frames.push(SourceFrame::default());
        }
        if let Some(outermost) = frames.last_mut().filter(|frame| frame.function.is_none()) {
            outermost.function = self.symbol_at(address);
        }
        for frame in &mut frames {
            if let Some(function) = &mut frame.function {
                drop_parameters(function);
            }
            frame.owner = self.owner(frame.function.as_deref(), frame.file.as_deref());
        }
        frames
    }

    fn owner(&self, function: Option<&str>, file: Option<&Path>) -> CodeOwner {
        let mut owner = file.map_or(CodeOwner::Project, |file| self.roots.source_owner(file));
        let path = &self.binary.path;
        let is_installed = is_in_package(path) || (self.is_library() && !self.roots.contains(path));
        // A library that was built on this machine still has its sources.
        // brownout: allow(exists) this only chooses which frame a finding shows first
        let has_sources = || file.is_some_and(|file| file.is_absolute() && file.exists());
        if owner == CodeOwner::Project && is_installed && !has_sources() {
            owner = CodeOwner::Dependency;
        }
        let function = function.unwrap_or_default().trim_start_matches(['<', '&']);
        let is_one_of =
            |prefixes: &[&str]| prefixes.iter().any(|prefix| function.starts_with(prefix));
        // Go code gets here only if its tables, which locate its standard library, are unknown.
        let is_own = owner == CodeOwner::Project && file.is_some() && !self.binary.is_go();
        if function == "_start"
            || is_one_of(&RESERVED_FUNCTIONS)
            || (!is_own && is_one_of(&RUNTIME_FUNCTIONS))
        {
            return CodeOwner::Runtime;
        }
        owner
    }

    fn separate(&self) -> Option<&ElfBinary> {
        self.separate.get_or_init(|| debug_file::find_separate(&self.binary)).as_ref()
    }

    fn symbol_at(&self, address: u64) -> Option<String> {
        let functions = self.functions.get_or_init(|| self.load_functions());
        let after = functions.partition_point(|(span, _)| span.start <= address);
        let (_, name) = functions[..after].last().filter(|(span, _)| address < span.end)?;
        Some(addr2line::demangle_auto(name.into(), None).into_owned())
    }

    fn load_functions(&self) -> Vec<(ByteSpan, String)> {
        let mut functions = Vec::new();
        for file in [&self.binary].into_iter().chain(self.separate()) {
            let Ok(elf) = object::File::parse(&*file.image) else { continue };
            for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
                if let Ok(name) = symbol.name()
                    && symbol.kind() == SymbolKind::Text
                    && symbol.size() > 0
                {
                    functions
                        .push((ByteSpan::at(symbol.address(), symbol.size()), name.to_owned()));
                }
            }
        }
        functions.sort_unstable();
        functions
    }
}

/// Removes the parameter types from a demangled C++ name, because they can fill a screen.
fn drop_parameters(function: &mut String) {
    let name = function.trim_end_matches(" const");
    let mut depth = 0;
    let opening = name.bytes().rposition(|byte| {
        depth += i32::from(byte == b')') - i32::from(byte == b'(');
        depth == 0
    });
    if let Some(opening) = opening.filter(|_| name.ends_with(')')) {
        function.truncate(opening);
    }
}
