//! Queries the kernel for the properties of a file or block device.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use rustix::fs::{
    AtFlags, OFlags, SeekFrom, StatxFlags, fcntl_getfl, ioctl_blksszget, major, minor, seek, statx,
};

use crate::target::info::is_sector_size;
use crate::target::{
    FeatureSupport, GuardedBuffer, IoDialect, IoFeature, OpenResult, TargetIdentity, TargetInfo,
    refused,
};

/// A block device's directory in sysfs.
struct SysfsDir(PathBuf);

impl SysfsDir {
    fn text(&self, name: &str) -> Option<String> {
        // A partition lacks most attributes, so fall back to its disk's directory.
        let mut places = [self.0.join(name), self.0.join("..").join(name)].into_iter();
        // brownout: allow(error-as-fact) drivers give many errors for a missing attribute
        let text = places.find_map(|path| std::fs::read_to_string(path).ok())?;
        Some(text.trim().to_owned())
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.text(name)?.parse().ok()
    }

    /// The disk's driver, or else the leading letters of its name, such as `loop`, `nvme` or `dm`.
    fn driver(&self, is_partition: bool) -> Option<String> {
        // brownout: allow(error-as-fact) a name that is not known is left out
        let disk = self.0.join(if is_partition { ".." } else { "." }).canonicalize().ok()?;
        // brownout: allow(wildcard-error) a name that is not known is left out
        if let Ok(driver) = disk.join("device/driver").canonicalize() {
            return Some(driver.file_name()?.to_string_lossy().into_owned());
        }
        let name = disk.file_name()?.to_str()?;
        let letters = name.chars().take_while(|&it| it.is_ascii_alphabetic() || it == '_');
        Some(letters.collect())
    }
}

pub(super) fn size(file: &File) -> io::Result<u64> {
    Ok(seek(file, SeekFrom::End(0))?)
}

/// The filesystem type of the mount with `mount_id`.
fn filesystem_type(mount_id: u64) -> Option<String> {
    // A name that cannot be read is left out.
    Some(brownout_sys::find_mount(mount_id).ok()??.fs_type)
}

/// Finds the minimum size of a direct read by trying one, for a filesystem that does not report it.
fn probe_direct_io_size(file: &File) -> u32 {
    let mut buffer = GuardedBuffer::default();
    buffer.resize(512, 512);
    if file.read_at(buffer.bytes_mut(), 512).is_ok() { 512 } else { 4096 }
}

pub(super) fn query_info(file: &File) -> OpenResult<TargetInfo> {
    let (metadata, kernel) = (file.metadata()?, brownout_sys::kernel_release());
    let is_file = metadata.is_file();
    let is_direct = fcntl_getfl(file).map_err(io::Error::from)?.contains(OFlags::DIRECT);
    let wanted = StatxFlags::DIOALIGN | StatxFlags::MNT_ID;
    let extended_stat = statx(file, "", AtFlags::EMPTY_PATH, wanted).map_err(io::Error::from)?;
    let sector_bytes = match extended_stat.stx_dio_offset_align {
        _ if !is_file => ioctl_blksszget(file).map_err(io::Error::from)?,
        _ if !is_direct => 512,
        0 => probe_direct_io_size(file),
        stated => stated.max(512),
    };
    if !is_sector_size(sector_bytes) {
        return refused(format!(
            "its sector size is {sector_bytes} bytes. Only powers of two from 512 to 65536 are supported"
        ));
    }
    let alignment = match extended_stat.stx_dio_mem_align {
        _ if !is_direct => 1,
        0 => sector_bytes,
        stated => stated,
    };
    let device = metadata.rdev();
    let sysfs = SysfsDir(format!("/sys/dev/block/{}:{}", major(device), minor(device)).into());
    let is_partition = sysfs.0.join("partition").try_exists()?;
    let is_mapped = sysfs.text("dm/uuid").is_some_and(|uuid| !uuid.starts_with("mpath-"));
    let identity = if is_file {
        let fs_type = filesystem_type(extended_stat.stx_mnt_id).unwrap_or_default();
        TargetIdentity::new("file", &kernel, &fs_type)
    } else {
        let id = ["device/vendor", "device/model", "device/rev"]
            .map(|name| sysfs.text(name).unwrap_or_default());
        TargetIdentity::new(&sysfs.driver(is_partition).unwrap_or_default(), &kernel, &id.join(" "))
    };
    let support = IoFeature::ALL.map(|feature| match feature {
        IoFeature::Flush | IoFeature::Fua | IoFeature::Geometry => FeatureSupport::Advertised,
        IoFeature::Discard | IoFeature::Zero | IoFeature::BlockStatus if is_file => {
            FeatureSupport::Unknown
        }
        IoFeature::Discard => sysfs
            .number("queue/discard_max_bytes")
            .map_or(FeatureSupport::Unknown, |max| FeatureSupport::from_flag(max > 0)),
        // The kernel writes zeros itself for a driver that cannot.
        IoFeature::Zero => FeatureSupport::Advertised,
        IoFeature::Cache if !is_direct => FeatureSupport::Unknown,
        // On a partition or a mapped device, SCSI commands would address the underlying disk.
        IoFeature::Scsi if !is_file && !is_partition && !is_mapped => FeatureSupport::Unknown,
        _ => FeatureSupport::Unavailable,
    });
    let what = if is_file { "a file" } else { "a block device" };
    let how = if is_direct { "with O_DIRECT" } else { "buffered" };
    Ok(TargetInfo {
        identity,
        description: format!("{what}, {how}"),
        size_bytes: size(file)?,
        sector_bytes,
        // The kernel splits a larger request for the driver.
        max_transfer_bytes: None,
        max_discard_bytes: u32::MAX,
        alignment: Some(alignment as usize),
        dialects: vec![IoDialect::Pread, IoDialect::Vectored],
        support,
        has_multi_conn: true,
        is_read_only: !is_file && sysfs.number("ro") == Some(1),
        is_file,
        is_cached: !is_direct,
        may_be_removable: !is_file,
        disk_sequence: sysfs.number("diskseq").filter(|_| !is_file),
    })
}
