//! The offsets of HotSpot's structures, from the tables that libjvm exports (`vmStructs.hpp`).

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::compressed::IntEncoding;
use super::memory::TraceeMemory;

/// The tables do not describe encodings or the interpreter's frame, so later versions are not read.
const VERSIONS: RangeInclusive<u64> = 11..=25;
/// The first version whose compressed integers never contain a zero byte.
const FIRST_WITHOUT_ZERO_BYTES: u64 = 20;
const MAX_TABLE_ENTRIES: u64 = 10_000;

/// The address of each `gHotSpotVM` symbol, by the rest of its name.
pub(super) type ExportedSymbols = HashMap<String, u64>;

/// The contents of the exported tables.
pub(super) struct VmTables {
    /// The offset of each `Type::field`, or its address if it is static.
    fields: HashMap<String, u64>,
    sizes: HashMap<String, u64>,
    constants: HashMap<String, i32>,
}

impl VmTables {
    pub(super) fn read(memory: &mut TraceeMemory, symbols: &ExportedSymbols) -> Option<Self> {
        let mut values = HashMap::new();
        for (name, &address) in symbols {
            values.insert(name.as_str(), memory.word(address, 0)?);
        }
        let column = |table: &str, name: &str| values.get(&*format!("{table}Entry{name}")).copied();
        // The name and the address of each entry of `table`, which ends with a null name.
        let entries = |memory: &mut TraceeMemory, table: &str, name_column: &str| {
            let start = *values.get(&*format!("{table}s"))?;
            let stride = column(table, "ArrayStride").filter(|&stride| stride > 0)?;
            let name_offset = column(table, name_column)?;
            let mut entries = Vec::new();
            for index in 0..MAX_TABLE_ENTRIES {
                let entry = start.wrapping_add(index.wrapping_mul(stride));
                if memory.word(entry, name_offset)? == 0 {
                    break;
                }
                entries.push((memory.string(entry, name_offset)?, entry));
            }
            Some(entries).filter(|entries| !entries.is_empty())
        };
        let (mut fields, mut sizes, mut constants) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        let name_offset = column("Struct", "FieldNameOffset")?;
        let is_static = column("Struct", "IsStaticOffset")?;
        let (offset, address) =
            (column("Struct", "OffsetOffset")?, column("Struct", "AddressOffset")?);
        for (owner, entry) in entries(memory, "Struct", "TypeNameOffset")? {
            let name = format!("{owner}::{}", memory.string(entry, name_offset)?);
            let value = if memory.int(entry, is_static)? == 0 { offset } else { address };
            fields.insert(name, memory.word(entry, value)?);
        }
        for (name, entry) in entries(memory, "Type", "TypeNameOffset")? {
            sizes.insert(name, memory.word(entry, column("Type", "SizeOffset")?)?);
        }
        for (name, entry) in entries(memory, "IntConstant", "NameOffset")? {
            constants
                .insert(name, memory.signed_int(entry, column("IntConstant", "ValueOffset")?)?);
        }
        Some(Self { fields, sizes, constants })
    }

    fn field(&self, name: &str) -> Option<u64> {
        self.fields.get(name).copied()
    }

    /// A field that has moved from one type to another between versions.
    fn field_of(&self, types: [&str; 2], name: &str) -> Option<u64> {
        types.into_iter().find_map(|owner| self.field(&format!("{owner}::{name}")))
    }

    fn size(&self, name: &str) -> Option<u64> {
        self.sizes.get(name).copied()
    }

    fn constant(&self, name: &str) -> Option<i32> {
        self.constants.get(name).copied()
    }
}

/// Everything that is needed to read a stack. Unless its comment says otherwise, each number is the
/// offset of the HotSpot field of that name.
pub(super) struct Layout {
    pub(super) stacks: StackLayout,
    pub(super) code: CodeLayout,
    pub(super) methods: MethodLayout,
}

/// How the JVM lists its `JavaThread`s. `list` and `first` are the addresses of static pointers.
pub(super) enum ThreadList {
    Array { list: u64, length: u64, threads: u64 },
    Linked { first: u64, next: u64 },
}

/// Threads and their frames.
pub(super) struct StackLayout {
    pub(super) threads: ThreadList,
    pub(super) stack_base: u64,
    pub(super) stack_size: u64,
    pub(super) thread_state: u64,
    /// The values of `thread_state` in which a thread's last Java frame is valid.
    pub(super) walkable_states: [i32; 2],
    pub(super) thread_anchor: u64,
    pub(super) call_wrapper_anchor: u64,
    pub(super) last_sp: u64,
    pub(super) last_fp: u64,
    pub(super) last_pc: u64,
    /// The address of the pointer to the interpreter's `StubQueue`.
    pub(super) interpreter: u64,
    pub(super) stub_buffer: u64,
    pub(super) buffer_limit: u64,
    /// The address of the pointer to where Java code returns when native code called it.
    pub(super) call_stub_return: u64,
    /// The slot of such an entry frame that points to its `JavaCallWrapper`.
    pub(super) call_wrapper_slot: i64,
}

/// Where an `nmethod` keeps its code and its debug information.
pub(super) enum NmethodLayout {
    /// Up to JDK 22, everything is in the blob. The `_begin` fields are pointers.
    Inline {
        code_begin: u64,
        scopes_data_begin: u64,
        deopt_handler_begins: [u64; 2],
        metadata_offset: u64,
        dependencies_offset: u64,
    },
    /// In JDK 25, the debug information is in two separate allocations.
    Split {
        code_offset: u64,
        scopes_data_offset: u64,
        deopt_handler_offsets: [u64; 2],
        immutable_data: u64,
        mutable_data: u64,
        relocation_size: u64,
    },
}

/// The code cache and its blobs.
pub(super) struct CodeLayout {
    /// The address of the pointer to the array of `CodeHeap`s.
    pub(super) heaps: u64,
    pub(super) array_len: u64,
    pub(super) array_data: u64,
    pub(super) heap_low: u64,
    pub(super) heap_high: u64,
    pub(super) segmap_low: u64,
    pub(super) log2_segment_size: u64,
    pub(super) heap_block_bytes: u64,
    pub(super) blob_name: u64,
    pub(super) blob_size: u64,
    pub(super) frame_size: u64,
    pub(super) method: u64,
    pub(super) compile_id: u64,
    pub(super) orig_pc_offset: u64,
    pub(super) scopes_pcs_offset: u64,
    pub(super) nmethod: NmethodLayout,
    pub(super) pc_desc_bytes: u64,
    pub(super) pc_offset: u64,
    pub(super) scope_decode_offset: u64,
    pub(super) encoding: IntEncoding,
}

/// Which structure holds the constant pool index of a class's source file name.
pub(super) enum SourceFileIndex {
    InPool(u64),
    InClass(u64),
}

/// Methods, their classes and their names.
pub(super) struct MethodLayout {
    pub(super) const_method: u64,
    /// The size of a `ConstMethod`, which its bytecodes follow.
    pub(super) const_method_bytes: u64,
    pub(super) constants: u64,
    pub(super) flags: u64,
    /// The bit of `flags` that says that a line table follows the bytecodes.
    pub(super) has_lines_bit: u16,
    pub(super) code_size: u64,
    pub(super) name_index: u64,
    /// The size of a `ConstantPool`, which its entries follow.
    pub(super) pool_bytes: u64,
    pub(super) pool_holder: u64,
    pub(super) class_name: u64,
    pub(super) source_file: SourceFileIndex,
    pub(super) source_debug_extension: u64,
    pub(super) symbol_length: u64,
    pub(super) symbol_body: u64,
    pub(super) encoding: IntEncoding,
}

impl Layout {
    /// The layout that `tables` describe, or `None` if it is not a known one.
    pub(super) fn new(memory: &mut TraceeMemory, tables: &VmTables) -> Option<Self> {
        let version = memory.int(tables.field("Abstract_VM_Version::_vm_major_version")?, 0)?;
        let encoding = match version {
            _ if !VERSIONS.contains(&version) => return None,
            FIRST_WITHOUT_ZERO_BYTES.. => IntEncoding::WithoutZeroBytes,
            _ => IntEncoding::AllBytes,
        };
        Some(Self {
            stacks: StackLayout::new(tables)?,
            code: CodeLayout::new(tables, encoding)?,
            methods: MethodLayout::new(tables, encoding)?,
        })
    }
}

impl StackLayout {
    fn new(tables: &VmTables) -> Option<Self> {
        let field = |name| tables.field(name);
        let threads = match field("ThreadsSMRSupport::_java_thread_list") {
            Some(list) => ThreadList::Array {
                list,
                length: field("ThreadsList::_length")?,
                threads: field("ThreadsList::_threads")?,
            },
            None => ThreadList::Linked {
                first: field("Threads::_thread_list")?,
                next: field("JavaThread::_next")?,
            },
        };
        // aarch64 does not export this slot.
        let call_wrapper_slot = tables.constant("frame::entry_frame_call_wrapper_offset");
        Some(Self {
            threads,
            stack_base: tables.field_of(["JavaThread", "Thread"], "_stack_base")?,
            stack_size: tables.field_of(["JavaThread", "Thread"], "_stack_size")?,
            thread_state: field("JavaThread::_thread_state")?,
            walkable_states: [
                tables.constant("_thread_in_native")?,
                tables.constant("_thread_in_vm")?,
            ],
            thread_anchor: field("JavaThread::_anchor")?,
            call_wrapper_anchor: field("JavaCallWrapper::_anchor")?,
            last_sp: field("JavaFrameAnchor::_last_Java_sp")?,
            last_fp: field("JavaFrameAnchor::_last_Java_fp")?,
            last_pc: field("JavaFrameAnchor::_last_Java_pc")?,
            interpreter: field("AbstractInterpreter::_code")?,
            stub_buffer: field("StubQueue::_stub_buffer")?,
            buffer_limit: field("StubQueue::_buffer_limit")?,
            call_stub_return: field("StubRoutines::_call_stub_return_address")?,
            call_wrapper_slot: call_wrapper_slot.unwrap_or(-8).into(),
        })
    }
}

impl CodeLayout {
    fn new(tables: &VmTables, encoding: IntEncoding) -> Option<Self> {
        let field = |name| tables.field(name);
        let nmethod = match field("CompiledMethod::_scopes_data_begin") {
            Some(scopes_data_begin) => NmethodLayout::Inline {
                code_begin: field("CodeBlob::_code_begin")?,
                scopes_data_begin,
                deopt_handler_begins: [
                    field("CompiledMethod::_deopt_handler_begin")?,
                    field("CompiledMethod::_deopt_mh_handler_begin")?,
                ],
                metadata_offset: field("nmethod::_metadata_offset")?,
                dependencies_offset: field("nmethod::_dependencies_offset")?,
            },
            None => NmethodLayout::Split {
                code_offset: field("CodeBlob::_code_offset")?,
                scopes_data_offset: field("nmethod::_scopes_data_offset")?,
                deopt_handler_offsets: [
                    field("nmethod::_deopt_handler_offset")?,
                    field("nmethod::_deopt_mh_handler_offset")?,
                ],
                immutable_data: field("nmethod::_immutable_data")?,
                mutable_data: field("CodeBlob::_mutable_data")?,
                relocation_size: field("CodeBlob::_relocation_size")?,
            },
        };
        let (memory, segmap) = (field("CodeHeap::_memory")?, field("CodeHeap::_segmap")?);
        let (low, high) = (field("VirtualSpace::_low")?, field("VirtualSpace::_high")?);
        Some(Self {
            heaps: field("CodeCache::_heaps")?,
            array_len: tables.field_of(["GrowableArrayBase", "GenericGrowableArray"], "_len")?,
            array_data: field("GrowableArray<int>::_data")?,
            heap_low: memory.checked_add(low)?,
            heap_high: memory.checked_add(high)?,
            segmap_low: segmap.checked_add(low)?,
            log2_segment_size: field("CodeHeap::_log2_segment_size")?,
            heap_block_bytes: tables.size("HeapBlock")?,
            blob_name: field("CodeBlob::_name")?,
            blob_size: field("CodeBlob::_size")?,
            frame_size: field("CodeBlob::_frame_size")?,
            method: tables.field_of(["CompiledMethod", "nmethod"], "_method")?,
            compile_id: field("nmethod::_compile_id")?,
            orig_pc_offset: field("nmethod::_orig_pc_offset")?,
            scopes_pcs_offset: field("nmethod::_scopes_pcs_offset")?,
            nmethod,
            pc_desc_bytes: tables.size("PcDesc").filter(|&size| size > 0)?,
            pc_offset: field("PcDesc::_pc_offset")?,
            scope_decode_offset: field("PcDesc::_scope_decode_offset")?,
            encoding,
        })
    }
}

impl MethodLayout {
    fn new(tables: &VmTables, encoding: IntEncoding) -> Option<Self> {
        let field = |name| tables.field(name);
        let has_lines_bit = (tables.constant("ConstMethod::_has_linenumber_table"))
            .or(tables.constant("ConstMethodFlags::_misc_has_linenumber_table"))?;
        let source_file = match field("ConstantPool::_source_file_name_index") {
            Some(offset) => SourceFileIndex::InPool(offset),
            None => SourceFileIndex::InClass(field("InstanceKlass::_source_file_name_index")?),
        };
        Some(Self {
            const_method: field("Method::_constMethod")?,
            const_method_bytes: tables.size("ConstMethod")?,
            constants: field("ConstMethod::_constants")?,
            flags: field("ConstMethod::_flags").or(field("ConstMethod::_flags._flags"))?,
            has_lines_bit: u16::try_from(has_lines_bit).ok()?,
            code_size: field("ConstMethod::_code_size")?,
            name_index: field("ConstMethod::_name_index")?,
            pool_bytes: tables.size("ConstantPool")?,
            pool_holder: field("ConstantPool::_pool_holder")?,
            class_name: field("Klass::_name")?,
            source_file,
            source_debug_extension: field("InstanceKlass::_source_debug_extension")?,
            symbol_length: field("Symbol::_length")?,
            symbol_body: field("Symbol::_body")?,
            encoding,
        })
    }
}
