//! Maps addresses to function names and source lines, and filters out language runtime frames.

use addr2line::Loader;
use brownout_model::ByteSpan;
use object::{Object, ObjectSymbol, SymbolKind};

use super::binary::ElfBinary;
use super::frame::{CodeOwner, SourceFrame};

/// Libraries that only forward calls to the kernel.
const RUNTIME_LIBRARIES: [&str; 7] =
    ["libc.so", "libc-", "ld-", "libpthread", "libstdc++", "libaio", "liburing"];

/// Name prefixes of the C, C++, Rust and Go functions that only forward calls to the kernel.
#[rustfmt::skip]
const RUNTIME_FUNCTIONS: [&str; 23] = [
    "_start", "__libc_", "_IO_", "__GI_", "__syscall_", "__internal_syscall",
    "std::", "core::", "alloc::", "rustix::", "nix::", "__rust", "tokio::runtime::",
    "syscall.", "internal/", "runtime.", "runtime/", "os.", "io.", "io/", "bufio.", "fmt.", "golang.org/x/sys/",
];

/// The symbols and debug information of one binary.
#[derive(Default)]
pub(super) struct ElfSymbols {
    /// The binary's file name. `None` for a runtime library, whose frames are all omitted.
    name: Option<String>,
    /// The address range and name of each function, sorted. A stripped library names only some
    /// functions, so the nearest symbol before an address may be the wrong one.
    functions: Vec<(ByteSpan, String)>,
    debug: Option<Loader>,
}

impl ElfSymbols {
    pub(super) fn load(binary: &ElfBinary) -> Self {
        let name = binary.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if RUNTIME_LIBRARIES.iter().any(|prefix| name.starts_with(prefix)) {
            return Self::default();
        }
        let Ok(elf) = object::File::parse(&*binary.image) else {
            return Self { name: Some(name), ..Self::default() };
        };
        let mut functions = Vec::new();
        for symbol in elf.symbols().chain(elf.dynamic_symbols()) {
            if let Ok(name) = symbol.name()
                && symbol.kind() == SymbolKind::Text
                && symbol.size() > 0
            {
                functions.push((ByteSpan::at(symbol.address(), symbol.size()), name.to_owned()));
            }
        }
        functions.sort_unstable();
        let debug = match elf.build_id() {
            _ if elf.has_debug_symbols() => Some(binary.path.clone()),
            Ok(Some([first, rest @ ..])) => {
                let rest = hex::encode(rest);
                Some(format!("/usr/lib/debug/.build-id/{first:02x}/{rest}.debug").into())
            }
            _ => None,
        };
        Self { name: Some(name), functions, debug: debug.and_then(|path| Loader::new(path).ok()) }
    }

    /// The frames at `address`. There are several if functions were inlined.
    pub(super) fn frames(&self, address: u64) -> Vec<SourceFrame> {
        let Some(name) = &self.name else { return Vec::new() };
        let is_rust_std =
            |file: &str| file.starts_with("/rustc/") || file.contains("/lib/rustlib/");
        let frame = |function: Option<String>, source: Option<(&str, u32)>| SourceFrame {
            function,
            file: source.map(|(file, _)| file.into()),
            line: source.map(|(_, line)| line),
            owner: match source {
                Some((file, _)) if is_rust_std(file) => CodeOwner::Runtime,
                _ => CodeOwner::Project,
            },
            address: format!("{name}+{address:#x}"),
        };
        let mut frames = Vec::new();
        let inlined = self.debug.as_ref().and_then(|debug| debug.find_frames(address).ok());
        if let Some(mut inlined) = inlined {
            while let Ok(Some(addr2line::Frame { function, location, .. })) = inlined.next() {
                let function = function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
                frames.push(frame(
                    function,
                    location.and_then(|location| location.file.zip(location.line)),
                ));
            }
        }
        if frames.is_empty() {
            frames.push(frame(None, None));
        }
        if let Some(outermost) = frames.last_mut().filter(|frame| frame.function.is_none()) {
            let after = self.functions.partition_point(|(span, _)| span.start <= address);
            let symbol = self.functions[..after].last().filter(|(span, _)| address < span.end);
            outermost.function =
                symbol.map(|(_, name)| addr2line::demangle_auto(name.into(), None).into_owned());
        }
        frames.iter_mut().filter_map(|frame| frame.function.as_mut()).for_each(drop_parameters);
        for frame in &mut frames {
            if frame.function.as_deref().is_some_and(is_runtime) {
                frame.owner = CodeOwner::Runtime;
            }
        }
        frames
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

fn is_runtime(function: &str) -> bool {
    let function = function.trim_start_matches(['<', '&']);
    RUNTIME_FUNCTIONS.iter().any(|prefix| function.starts_with(prefix))
}
