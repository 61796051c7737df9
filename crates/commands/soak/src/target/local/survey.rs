//! Asks the kernel what a file or a block device is.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{
    AtFlags, OFlags, SeekFrom, StatxFlags, fcntl_getfl, ioctl_blksszget, major, minor, seek, statx,
};

use crate::target::facts::is_sector_size;
use crate::target::{Buffer, Dialect, Facts, Feature, Identity, OpenError, Sharing, Support};

/// A block device's directory in sysfs.
struct Sysfs(PathBuf);

impl Sysfs {
    fn text(&self, name: &str) -> Option<String> {
        // A partition has these only through its disk.
        let mut places = [self.0.join(name), self.0.join("..").join(name)].into_iter();
        places
            // brownout: allow(error-as-fact) drivers refuse attributes that they lack with all kinds of error
            .find_map(|path| std::fs::read_to_string(path).ok())
            .map(|text| text.trim().to_owned())
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.parse().ok()
    }

    /// The letters that the disk's name starts with, such as `loop`, `nvme` or `dm`, or its driver if it has one.
    fn driver(&self, is_partition: bool) -> Option<String> {
        // brownout: allow(error-as-fact) a name that is not known is left out
        let disk = self.0.join(if is_partition { ".." } else { "." }).canonicalize().ok()?;
        // brownout: allow(wildcard-error) a name that is not known is left out
        if let Ok(driver) = disk.join("device/driver").canonicalize() {
            return Some(driver.file_name()?.to_string_lossy().into_owned());
        }
        let name = disk.file_name()?.to_str()?;
        Some(
            name.chars()
                .take_while(|&letter| letter.is_ascii_alphabetic() || letter == '_')
                .collect(),
        )
    }
}

pub(super) fn size(file: &File) -> io::Result<u64> {
    Ok(seek(file, SeekFrom::End(0))?)
}

/// The type of the filesystem that is mounted as `mount_id`.
fn filesystem(mount_id: u64) -> Option<String> {
    // brownout: allow(error-as-fact) a name that is not known is left out
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").ok()?;
    let line = mounts.lines().find(|line| line.starts_with(&format!("{mount_id} ")))?;
    Some(line.split_once(" - ")?.1.split(' ').next()?.to_owned())
}

/// The least size at which a direct read works, for a filesystem that does not say.
fn direct_unit(file: &File) -> u32 {
    let mut buffer = Buffer::default();
    buffer.shape(512, 512);
    if file.read_at(buffer.bytes_mut(), 512).is_ok() { 512 } else { 4096 }
}

pub(super) fn survey(file: &File) -> Result<Facts, OpenError> {
    let (metadata, kernel) = (file.metadata()?, brownout_sys::kernel_release());
    let (is_file, is_direct) =
        (metadata.is_file(), fcntl_getfl(file).map_err(io::Error::from)?.contains(OFlags::DIRECT));
    let extra = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN | StatxFlags::MNT_ID)
        .map_err(io::Error::from)?;
    let sector_bytes = match extra.stx_dio_offset_align {
        _ if !is_file => ioctl_blksszget(file).map_err(io::Error::from)?,
        _ if !is_direct => 512,
        0 => direct_unit(file),
        stated => stated.max(512),
    };
    if !is_sector_size(sector_bytes) {
        return Err(OpenError::Refused(format!(
            "its sectors have {sector_bytes} bytes. Use 512 to 65536"
        )));
    }
    let alignment = match extra.stx_dio_mem_align {
        _ if !is_direct => 1,
        0 => sector_bytes,
        stated => stated,
    };
    let sysfs = Sysfs(
        format!("/sys/dev/block/{}:{}", major(metadata.rdev()), minor(metadata.rdev())).into(),
    );
    let is_partition = sysfs.0.join("partition").try_exists()?;
    let is_mapped = sysfs.text("dm/uuid").is_some_and(|uuid| !uuid.starts_with("mpath-"));
    let identity = if is_file {
        Identity::new("file", &kernel, &filesystem(extra.stx_mnt_id).unwrap_or_default())
    } else {
        let id = ["device/vendor", "device/model", "device/rev"]
            .map(|name| sysfs.text(name).unwrap_or_default());
        Identity::new(&sysfs.driver(is_partition).unwrap_or_default(), &kernel, &id.join(" "))
    };
    let support = Feature::ALL.map(|feature| match feature {
        Feature::Flush | Feature::Fua | Feature::Geometry => Support::Advertised,
        Feature::Discard | Feature::Zero | Feature::Status if is_file => Support::Unstated,
        Feature::Discard => sysfs
            .number("queue/discard_max_bytes")
            .map_or(Support::Unstated, |most| Support::stated(most > 0)),
        // The kernel writes zeros itself for a driver that cannot.
        Feature::Zero => Support::Advertised,
        Feature::Cache if !is_direct => Support::Unstated,
        // Through a partition or a mapping, SCSI commands would address the disk beneath.
        Feature::Scsi if !is_file && !is_partition && !is_mapped => Support::Unstated,
        _ => Support::Inexpressible,
    });
    let (what, how) = (
        if is_file { "a file" } else { "a block device" },
        if is_direct { "with O_DIRECT" } else { "buffered" },
    );
    Ok(Facts {
        identity,
        kind: format!("{what}, {how}"),
        size_bytes: size(file)?,
        sector_bytes,
        // The kernel splits a larger request for the driver.
        most_transfer_bytes: None,
        most_blanked_bytes: u32::MAX,
        alignment: Some(alignment as usize),
        dialects: vec![Dialect::Pread, Dialect::Vectored],
        support,
        sharing: Sharing::Links,
        is_read_only: !is_file && sysfs.number("ro") == Some(1),
        is_file,
        is_cached: !is_direct,
        may_be_removable: !is_file,
        medium: sysfs.number("diskseq").filter(|_| !is_file),
    })
}
