//! Recognises filesystem and partition signatures, so that the user sees what a run would destroy.

use crate::pattern::MAGIC;

/// Every known signature lies within this many bytes of the start of a volume.
pub(crate) const SCAN_BYTES: u64 = 128 << 10;

const SIGNATURES: [(&str, usize, &[u8]); 23] = [
    ("ext2, ext3 or ext4", 0x438, b"\x53\xef"),
    ("XFS", 0, b"XFSB"),
    ("Btrfs", 0x1_0040, b"_BHRfS_M"),
    ("F2FS", 0x400, b"\x10\x20\xf5\xf2"),
    ("bcachefs", 0x1018, b"\xc6\x85\x73\xf6"),
    ("EROFS", 0x400, b"\xe2\xe1\xf5\xe0"),
    ("SquashFS", 0, b"hsqs"),
    ("HAMMER2", 0, b"\x11\x20\x17\x05\x32\x4d\x41\x48"),
    ("NTFS", 3, b"NTFS    "),
    ("exFAT", 3, b"EXFAT   "),
    ("FAT", 0x36, b"FAT1"),
    ("FAT32", 0x52, b"FAT32"),
    ("ISO 9660", 0x8001, b"CD001"),
    ("swap", 0xff6, b"SWAPSPACE2"),
    ("LUKS", 0, b"LUKS\xba\xbe"),
    ("LVM", 0x200, b"LABELONE"),
    ("Linux RAID", 0x1000, b"\xfc\x4e\x2b\xa9"),
    ("a qcow image", 0, b"QFI\xfb"),
    ("an Amiga partition table", 0, b"RDSK"),
    ("a GPT partition table", 0x200, b"EFI PART"),
    ("a GPT partition table", 0x1000, b"EFI PART"),
    ("a boot sector or an MBR partition table", 0x1fe, b"\x55\xaa"),
    ("data from an earlier soak run", 0, &MAGIC),
];

/// Names the signatures in `start`, which is the first bytes of a volume.
pub(crate) fn recognise(start: &[u8]) -> Vec<&'static str> {
    // Random test data can match a two-byte signature by chance, so soak's own sectors are ignored.
    let is_test_data =
        |at: usize| start.get(at / 512 * 512..).is_some_and(|sector| sector.starts_with(&MAGIC));
    let matches_at =
        |at: usize, magic: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let found = SIGNATURES
        .iter()
        .filter(|&&(_, at, magic)| matches_at(at, magic) && (magic == MAGIC || !is_test_data(at)));
    found.map(|&(name, ..)| name).collect()
}
