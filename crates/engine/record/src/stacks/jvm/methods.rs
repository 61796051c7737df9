//! Turns a `Method` and a bytecode index into a class, a method name, a source file and a line.

use std::collections::HashMap;
use std::path::Path;

use super::layout::{MethodLayout, SourceFileIndex};
use super::memory::TraceeMemory;
use crate::stacks::frame::CodeOwner;
use crate::stacks::runtime::RuntimeFrame;

/// The packages of the JDK, and of the standard libraries of other languages.
#[rustfmt::skip]
const RUNTIME_PACKAGES: [&str; 11] = [
    "java/", "javax/", "jdk/", "sun/", "com/sun/proxy/", "com/sun/tools/",
    "kotlin/", "scala/", "groovy/", "org/codehaus/groovy/", "clojure/",
];
/// The class whose frames are at the base of a virtual thread's stack.
const CONTINUATION_CLASS: &str = "jdk/internal/vm/Continuation";

/// One activation of a Java method.
#[derive(Clone)]
pub(super) enum JavaFrame {
    Program(RuntimeFrame),
    /// A method of the runtime, a native method, or one that the JVM generated.
    Skipped,
    /// The base of a virtual thread.
    Continuation,
}

/// A method's immutable part. Once its class is unloaded another can have the same address, so the
/// other fields are part of its identity.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ConstMethod {
    address: u64,
    pool: u64,
    name_index: u16,
    code_size: u16,
}

/// Names methods, and remembers the names.
pub(super) struct MethodNames {
    layout: MethodLayout,
    frames: HashMap<(ConstMethod, u64), JavaFrame>,
}

impl MethodNames {
    pub(super) fn new(layout: MethodLayout) -> Self {
        Self { layout, frames: HashMap::new() }
    }

    /// The immutable part of the `Method` at `method`.
    pub(super) fn read(&self, memory: &mut TraceeMemory, method: u64) -> Option<ConstMethod> {
        let address = memory.word(method, self.layout.const_method)?;
        Some(ConstMethod {
            address,
            pool: memory.word(address, self.layout.constants)?,
            name_index: memory.short(address, self.layout.name_index)?,
            code_size: memory.short(address, self.layout.code_size)?,
        })
    }

    /// The address of the first bytecode of `method`.
    pub(super) fn bytecodes(&self, method: ConstMethod) -> u64 {
        method.address.wrapping_add(self.layout.const_method_bytes)
    }

    /// The frame of `method` at bytecode `bci`, or `None` if it has no such bytecode.
    pub(super) fn frame(
        &mut self,
        memory: &mut TraceeMemory,
        method: ConstMethod,
        bci: u64,
    ) -> Option<JavaFrame> {
        if method.code_size == 0 {
            return Some(JavaFrame::Skipped);
        } else if bci >= method.code_size.into() {
            return None;
        } else if let Some(known) = self.frames.get(&(method, bci)) {
            return Some(known.clone());
        }
        let frame = self.describe(memory, method, bci)?;
        self.frames.insert((method, bci), frame.clone());
        Some(frame)
    }

    fn describe(
        &self,
        memory: &mut TraceeMemory,
        method: ConstMethod,
        bci: u64,
    ) -> Option<JavaFrame> {
        let layout = &self.layout;
        let class = memory.word(method.pool, layout.pool_holder)?;
        let class_symbol = memory.word(class, layout.class_name)?;
        let class_name = self.symbol(memory, class_symbol)?;
        if class_name == CONTINUATION_CLASS {
            return Some(JavaFrame::Continuation);
        } else if is_skipped(&class_name) {
            return Some(JavaFrame::Skipped);
        }
        let name = self.pool_symbol(memory, method.pool, method.name_index)?;
        let file_index = match layout.source_file {
            SourceFileIndex::InPool(offset) => memory.short(method.pool, offset)?,
            SourceFileIndex::InClass(offset) => memory.short(class, offset)?,
        };
        let file = match file_index {
            0 => None,
            _ => Some(self.pool_symbol(memory, method.pool, file_index)?),
        };
        let file = file.map(|file| Path::new(&class_name).with_file_name(file));
        let source_map = memory.string(class, layout.source_debug_extension).unwrap_or_default();
        let line = self.line(memory, method, bci).filter(|&line| is_own_line(&source_map, line));
        let function = format!("{}.{name}", class_name.replace('/', "."));
        Some(JavaFrame::Program(RuntimeFrame::new(function, file, line, CodeOwner::Project)))
    }

    fn line(&self, memory: &mut TraceeMemory, method: ConstMethod, bci: u64) -> Option<u32> {
        if memory.short(method.address, self.layout.flags)? & self.layout.has_lines_bit == 0 {
            return None;
        }
        let table = self.bytecodes(method).wrapping_add(method.code_size.into());
        let mut bytes = (0..).map_while(|offset| memory.byte(table, offset));
        self.layout.encoding.line_at(&mut bytes, bci)
    }

    fn pool_symbol(&self, memory: &mut TraceeMemory, pool: u64, index: u16) -> Option<String> {
        let symbol = memory.slot(pool.wrapping_add(self.layout.pool_bytes), index.into())?;
        // Older versions keep a flag in the lowest bit.
        self.symbol(memory, symbol & !1)
    }

    fn symbol(&self, memory: &mut TraceeMemory, symbol: u64) -> Option<String> {
        let len = memory.short(symbol, self.layout.symbol_length)?;
        let bytes = memory.bytes(symbol, self.layout.symbol_body, len)?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Whether `class` is the runtime's, or a hidden class, whose name differs in each run.
fn is_skipped(class: &str) -> bool {
    RUNTIME_PACKAGES.iter().any(|package| class.starts_with(package))
        || ["$$Lambda", "+0x", "/0x"].iter().any(|mark| class.contains(mark))
}

/// Whether `line` is a line of the class's own source file. Kotlin numbers the lines of inlined
/// functions after the file's last line. The first range of its `source_map` (JSR 45), such as
/// `1#1,40:1`, gives the real lines.
fn is_own_line(source_map: &str, line: u32) -> bool {
    let Some((_, ranges)) = source_map.split_once("\n*L\n1#1,") else { return true };
    let count = ranges.split_once(":1\n").and_then(|(count, _)| count.parse::<u32>().ok());
    count.is_none_or(|count| line <= count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_of_an_inlined_kotlin_function_are_not_the_files() {
        let map = "SMAP\nA.kt\nKotlin\n*S Kotlin\n*F\n+ 1 A.kt\nAKt\n*L\n1#1,40:1\n7#2,3:41\n*E\n";
        assert!(is_own_line(map, 40) && !is_own_line(map, 41) && is_own_line("", 41));
    }

    #[test]
    fn only_the_runtimes_classes_and_hidden_ones_are_skipped() {
        for class in ["java/io/File", "kotlin/io/FilesKt", "a/B$$Lambda$1", "a/B+0x0007f00"] {
            assert!(is_skipped(class), "{class}");
        }
        for class in ["Main", "javalin/App", "sunrise/Store", "com/sun/mail/Folder"] {
            assert!(!is_skipped(class), "{class}");
        }
    }
}
