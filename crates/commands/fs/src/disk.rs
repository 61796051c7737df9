//! The engine's side of a disk that the supervisor owns: it executes one request at a time.
//!
//! The supervisor may replace the disk's contents between requests.

mod scan;
mod seed;
mod writer;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Child, Stdio};

use brownout_block::{FsStep, ImageDisk, MountRequest, MountSandbox, Volume};
use brownout_sys::ProcessExit;
use brownout_vm::GUEST_DISK;

pub(crate) use self::seed::is_file_data;
pub(crate) use self::writer::run_writer;
use crate::boot::verify_mapped_file;
use crate::engine::SupervisorConnection;
use crate::error::FsErrorContext;
use crate::protocol::{
    DiskAction, DiskEngineConfig, DiskResult, EngineStartupConfig, FsRequest, FsResponse,
    VolumeScanResult,
};
use crate::{ENGINE_COMMAND, Error, Result};

/// Executes requests on the supervisor's disk. It has one volume per driver, all on that disk.
struct DiskRequestExecutor {
    seed: u64,
    volumes: Vec<Volume>,
    writer: Option<Child>,
    sandbox: MountSandbox,
}

/// Executes the supervisor's requests until it closes the connection.
pub(crate) fn serve(supervisor: SupervisorConnection, config: DiskEngineConfig) -> Result<()> {
    let sandbox = MountSandbox::enter(&config.scratch, |_| {})?;
    supervisor.start_heartbeat()?;
    let mut volumes = Vec::new();
    for filesystem in &config.filesystems {
        let disk = if config.disk == Path::new(GUEST_DISK) {
            ImageDisk::open_in_guest(&config.disk, config.size)?
        } else {
            let image = File::options().read(true).write(true).open(&config.disk)?;
            ImageDisk::from_file(&sandbox, image, false)?
        };
        let mut volume = Volume::new(&sandbox, filesystem, vec![disk])?;
        volume.quotes_kernel_log = false;
        volumes.push(volume);
    }
    let mut server = DiskRequestExecutor { seed: config.seed, volumes, writer: None, sandbox };
    while let Some(FsRequest::Disk(request)) = supervisor.receive()? {
        match server.handle(request) {
            // The writer sends the next response.
            Ok(DiskResult::Done(_)) if request == DiskAction::StartWriter => {}
            Ok(result) => supervisor.send(&FsResponse::DiskDone(result)),
            Err(error) => supervisor.send(&FsResponse::CouldNotRun(error.to_string())),
        }
    }
    Ok(())
}

/// Mounts `volume`, runs `work`, and unmounts the volume even if `work` fails.
fn with_mounted<T>(
    volume: &mut Volume,
    writes: bool,
    work: impl FnOnce(&Volume) -> Result<T>,
) -> Result<T> {
    volume.mount_with(MountRequest { is_read_only: !writes, ..MountRequest::default() })?;
    let result = work(volume);
    volume.unmount()?;
    result
}

impl DiskRequestExecutor {
    /// Executes `request`, and tells a clean failure from a crash.
    fn handle(&mut self, request: DiskAction) -> Result<DiskResult> {
        let volume = &mut self.volumes[request.driver()];
        volume.last_exit = None;
        if request != DiskAction::KillWriter {
            volume.disks[0].flush_cache()?;
        }
        let mut result = match self.execute(request) {
            Ok(scan) => Ok(scan),
            Err(error) => Err(error.into_step()?),
        };
        let volume = &self.volumes[request.driver()];
        let role = request.role();
        if let Some(exit) = volume.last_exit.filter(|exit| exit.is_abnormal()) {
            let output = result.err().map(|(_, output)| output).unwrap_or_default();
            let headline = format!("the {role} {exit}");
            return Ok(DiskResult::process_crash(role, &exit.name(), headline, &output));
        }
        let disk = &volume.disks[0];
        match &mut result {
            Ok(VolumeScanResult { driver_exited: true, first_error, .. }) => {
                let headline = "the driver exited while the volume was mounted".to_owned();
                let error = first_error.as_deref().unwrap_or_default();
                return Ok(DiskResult::process_crash(role, "exit", headline, error));
            }
            Err((FsStep::Unmount, output)) => {
                let headline = "the unmount failed".to_owned();
                return Ok(DiskResult::process_crash("unmount", "failed", headline, output));
            }
            // In a guest, the supervisor gets the pages that were read from the virtual drive.
            Ok(scan) if !brownout_sys::is_guest() => {
                scan.pages_read = disk.device.cached_pages(disk.size)?;
            }
            _ => {}
        }
        if request != DiskAction::StartWriter {
            disk.flush_cache()?;
        }
        Ok(match result {
            Ok(scan) => DiskResult::Done(scan),
            Err((step, output)) => DiskResult::Failed(step, output),
        })
    }

    fn execute(&mut self, request: DiskAction) -> Result<VolumeScanResult> {
        let volume = &mut self.volumes[request.driver()];
        let key = self.seed;
        match request {
            DiskAction::Format => volume.format()?,
            DiskAction::CreateSeed if !volume.description.is_writable() => {
                let tree = self.sandbox.make_dir("tree")?;
                let scan = seed::populate(&tree, &volume.description).during(FsStep::Write)?;
                volume.pack_in_place(&self.sandbox, &tree)?;
                return Ok(scan);
            }
            DiskAction::CreateSeed => {
                volume.format()?;
                return with_mounted(volume, true, |volume| {
                    seed::populate(&volume.dir, &volume.description).during(FsStep::Write)
                });
            }
            DiskAction::Scan { writes } => {
                return with_mounted(volume, writes, |volume| {
                    Ok(scan::scan_volume(&volume.dir, writes))
                });
            }
            DiskAction::RunChecker => volume.run_checker()?,
            DiskAction::StartWriter => {
                volume.mount()?;
                // The writer inherits stdout, so its responses go straight to the supervisor.
                let mut command = brownout_sys::helper_command(ENGINE_COMMAND);
                let writer = self.writer.insert(command.stdin(Stdio::piped()).spawn()?);
                if let Some(mut stdin) = writer.stdin.take() {
                    let job = EngineStartupConfig::Writer { root: volume.dir.clone(), key };
                    writeln!(stdin, "{}", brownout_process::encode_message(&job)?)?;
                }
            }
            DiskAction::KillWriter => {
                let mut writer = self.writer.take().ok_or(io::Error::other("no writer runs"))?;
                writer.kill()?;
                let exit = ProcessExit::from(writer.wait()?);
                volume.unmount()?;
                if exit != ProcessExit::Signalled(9) {
                    let message = format!("the process {exit} before it was killed");
                    return Err(Error::step(FsStep::Writer, message));
                }
            }
            DiskAction::Recover { acknowledged, .. } => {
                with_mounted(volume, true, |volume| {
                    writer::verify_recovery(&volume.dir, key, acknowledged)
                })?;
                volume.disks[0].flush_cache()?;
                with_mounted(volume, false, |volume| {
                    writer::verify_remount(&volume.dir, key, acknowledged)
                })?;
            }
            DiskAction::InstallRoot => {
                volume.format()?;
                with_mounted(volume, true, |volume| {
                    brownout_vm::install_self(&volume.dir).during(FsStep::Write)
                })?;
            }
            DiskAction::VerifyRoot => {
                with_mounted(volume, false, |volume| {
                    verify_mapped_file(&volume.dir, key).during(FsStep::Read)
                })?;
            }
        }
        Ok(VolumeScanResult::default())
    }
}
