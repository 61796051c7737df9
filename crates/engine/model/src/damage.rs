//! Damage at rest: changes that faulty storage makes to a file while no program is running.

use std::fmt;

use crate::bits::BitPosition;
use crate::name::TreePath;
use crate::trace::{Change, Dentry};
use crate::tree::FileTree;
use crate::units::{ByteSpan, Inode, PAGE_BYTES};

/// A way in which a stored file can be damaged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DamageKind {
    /// One bit is flipped.
    BitFlip,
    /// A sector reads as zeros.
    ZeroedSector,
    /// A sector holds the data of another sector.
    MisplacedSector,
    /// The file has lost its end.
    TruncatedFile,
    /// The file is gone.
    MissingFile,
}

impl DamageKind {
    /// Every kind of damage.
    pub const ALL: [Self; 5] = [
        Self::BitFlip,
        Self::ZeroedSector,
        Self::MisplacedSector,
        Self::TruncatedFile,
        Self::MissingFile,
    ];

    /// The kind's name, as given to `--inject`.
    pub fn name(self) -> &'static str {
        match self {
            Self::BitFlip => "bit-flip",
            Self::ZeroedSector => "zeroed-sector",
            Self::MisplacedSector => "misplaced-sector",
            Self::TruncatedFile => "truncated-file",
            Self::MissingFile => "missing-file",
        }
    }
}

/// What a [`Damage`] does to its file. A sector is at most 4,096 bytes long.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum DamageEffect {
    /// Flips this bit.
    Flip(BitPosition),
    /// Zeroes this sector.
    Zero(ByteSpan),
    /// Fills `sector` with the bytes at `source_offset` in the file `source`.
    Misplace { sector: ByteSpan, source: TreePath, source_offset: u64 },
    /// Cuts the file to this size.
    Truncate(u64),
    /// Removes the file.
    Remove,
}

/// One piece of damage to one stored file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Damage {
    /// The damaged file.
    pub path: TreePath,
    /// What happens to the file.
    pub effect: DamageEffect,
}

impl Damage {
    /// The kind of this damage.
    pub fn kind(&self) -> DamageKind {
        match self.effect {
            DamageEffect::Flip(_) => DamageKind::BitFlip,
            DamageEffect::Zero(_) => DamageKind::ZeroedSector,
            DamageEffect::Misplace { .. } => DamageKind::MisplacedSector,
            DamageEffect::Truncate(_) => DamageKind::TruncatedFile,
            DamageEffect::Remove => DamageKind::MissingFile,
        }
    }

    /// The bytes that the damage changes or cuts off. `None` if the whole file is removed.
    pub fn span(&self) -> Option<ByteSpan> {
        match self.effect {
            DamageEffect::Flip(position) => Some(ByteSpan::at(position.offset, 1)),
            DamageEffect::Zero(sector) | DamageEffect::Misplace { sector, .. } => {
                Some(ByteSpan::at(sector.start, sector.len().min(PAGE_BYTES)))
            }
            DamageEffect::Truncate(size) => Some(ByteSpan { start: size, ..ByteSpan::ALL }),
            DamageEffect::Remove => None,
        }
    }

    /// A copy of `tree` with this damage. `None` if `tree` lacks the file or the damaged bytes.
    pub fn apply(&self, tree: &FileTree) -> Option<FileTree> {
        let inode = tree.lookup(self.path.as_bytes())?;
        let (mut content, mut damaged) = (tree.content(inode)?.clone(), tree.clone());
        let Some(span) = self.span() else {
            let dir = tree.lookup(self.path.parent().as_bytes())?;
            let dentry = Dentry { dir, name: self.path.name()? };
            return damaged.apply(&Change::Unlink { dentry }).is_ok().then_some(damaged);
        };
        let span = span.overlap(ByteSpan::at(0, content.size()))?;
        let zeros = || vec![0; span.len() as usize];
        match &self.effect {
            DamageEffect::Flip(position) => {
                let byte = content.read(span).first()? ^ position.mask();
                content.write(span.start, &vec![byte].into());
            }
            DamageEffect::Zero(_) => content.write(span.start, &zeros().into()),
            DamageEffect::Misplace { source, source_offset, .. } => {
                let mut bytes = zeros();
                tree.content_at(source)?.copy_into_zeroed(*source_offset, &mut bytes);
                content.write(span.start, &bytes.into());
            }
            DamageEffect::Truncate(_) | DamageEffect::Remove => content.set_size(span.start),
        }
        damaged.set_content(inode, content);
        Some(damaged)
    }
}

/// Describes the damage as a clause, such as "bit 0 of byte 64 of log is flipped".
impl fmt::Display for Damage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &self.path;
        match &self.effect {
            DamageEffect::Flip(position) => write!(out, "{position} of {path} is flipped"),
            DamageEffect::Zero(sector) => {
                write!(out, "bytes {:?} of {path} are zeroed", sector.range())
            }
            DamageEffect::Misplace { sector, source, source_offset } => write!(
                out,
                "bytes {:?} of {path} hold the data from offset {source_offset} of {source}",
                sector.range()
            ),
            DamageEffect::Truncate(size) => write!(out, "{path} is cut off at offset {size}"),
            DamageEffect::Remove => write!(out, "{path} is missing"),
        }
    }
}

/// One use of a stored file by a program, at which damage can be aimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileRead {
    /// The file, in the numbering of the run's trace.
    pub inode: Inode,
    /// The bytes that were read or mapped. Empty if the file was only opened or inspected.
    pub span: ByteSpan,
    /// A hash of the call's stack.
    pub callers: u64,
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::DamageEffect::*;
    use super::*;
    use crate::{Attrs, FileName, InodeKind};

    #[test]
    fn each_effect_changes_only_its_own_bytes() {
        let (mut tree, path) = (FileTree::new(Attrs::default()), TreePath::new(b"f"));
        let dentry = Some(Dentry { dir: Inode::ROOT, name: FileName::new(b"f").unwrap() });
        let (inode, kind, attrs) = (Inode(1), InodeKind::File, Attrs::default());
        tree.apply(&Change::Create { inode, dentry, kind, attrs }).unwrap();
        tree.set_content(inode, Bytes::from_static(b"abcde").into());
        let apply = |effect| Damage { path: path.clone(), effect }.apply(&tree);
        let after = |effect| apply(effect).unwrap().content_at(&path).unwrap().read(ByteSpan::ALL);
        assert_eq!(after(Flip(BitPosition { offset: 1, bit: 5 })), b"aBcde");
        assert_eq!(after(Zero(ByteSpan::at(3, 512))), b"abc\0\0");
        let (sector, source) = (ByteSpan::at(0, 2), path.clone());
        assert_eq!(after(Misplace { sector, source, source_offset: 4 }), b"e\0cde");
        assert_eq!(after(Truncate(2)), b"ab");
        assert!(apply(Remove).unwrap().paths().is_empty());
        assert!(apply(Truncate(5)).is_none());
        assert!(apply(Flip(BitPosition { offset: u64::MAX, bit: 9 })).is_none());
    }
}
