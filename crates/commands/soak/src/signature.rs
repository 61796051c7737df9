//! Recognises what is stored on a target, to show before it is destroyed.

use crate::pattern::MAGIC;

/// How much of a volume's start holds every signature.
pub(crate) const START_BYTES: u64 = 128 << 10;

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
    ("an earlier soak's data", 0, &MAGIC),
];

/// What a volume that begins with `start` holds.
pub(crate) fn recognise(start: &[u8]) -> Vec<&'static str> {
    // Our own payloads hold any two bytes now and then.
    let is_ours =
        |at: usize| start.get(at / 512 * 512..).is_some_and(|sector| sector.starts_with(&MAGIC));
    let is_there =
        |at: usize, magic: &[u8]| start.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let found = SIGNATURES
        .iter()
        .filter(|&&(_, at, magic)| is_there(at, magic) && (magic == MAGIC || !is_ours(at)));
    found.map(|&(name, ..)| name).collect()
}
