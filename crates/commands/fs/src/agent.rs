//! The agent: a child process that executes one request at a time on a disk.
//!
//! The supervisor owns the disk, and may replace its contents between requests.

mod scan;
mod seed;
mod writer;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Child;
use std::sync::mpsc::channel;

use brownout_block::{FsSpec, ImageDisk, MountRequest, MountSandbox, Volume};
use brownout_sys::ProcessExit;
use brownout_vm::KernelReport;
use serde::{Deserialize, Serialize};

pub(crate) use self::seed::is_file_data;
pub use self::writer::{WRITER_COMMAND, serve_writer};
use crate::Error;
use crate::error::StepContext;

/// The hidden subcommand that starts an agent process.
pub const AGENT_COMMAND: &str = "__agent";

/// The agent's settings, sent as the first line of its stdin.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AgentConfig {
    /// The filesystem under test, followed by its second implementation if there is one.
    pub(crate) filesystems: Vec<FsSpec>,
    /// The disk device in a guest, or an image file on the host.
    pub(crate) disk: PathBuf,
    pub(crate) size: u64,
    pub(crate) scratch: PathBuf,
    pub(crate) seed: u64,
}

/// A request from the supervisor to the agent, sent as one line of JSON.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum AgentRequest {
    Format,
    /// Create the fuzzer's seed filesystem, which has a few files of each kind.
    CreateSeed,
    /// Mount the volume, read everything, modify some files if `writes` is set, and unmount.
    Scan {
        writes: bool,
    },
    RunChecker,
    /// Mount the volume and start the writer, which sends `Acknowledged` after each batch of files.
    StartWriter,
    /// Kill the writer and unmount the volume.
    KillWriter,
    /// Mount with this implementation, read everything, verify the acknowledged files, write one
    /// more file, and verify them all again after a remount.
    Recover {
        implementation: usize,
        acknowledged: u64,
    },
    /// Create a bootable root filesystem with brownout as its init process.
    InstallRoot,
    /// Verify the file that the init process wrote to the root filesystem.
    VerifyRoot,
}

impl AgentRequest {
    /// The index, in `AgentConfig::filesystems`, of the driver that executes this request.
    pub(crate) fn implementation(self) -> usize {
        if let Self::Recover { implementation: index, .. } = self { index } else { 0 }
    }
}

/// What the agent found when it read a whole volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ScanResult {
    pub(crate) names: u64,
    pub(crate) bytes: u64,
    /// The path and error of the first system call that failed.
    pub(crate) first_error: Option<String>,
    /// Whether a userspace driver exited while the volume was mounted.
    pub(crate) driver_exited: bool,
    /// The byte offsets of the disk pages that the driver read.
    pub(crate) pages_read: Vec<u64>,
}

/// The result of one request to the agent.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum AgentResult {
    Done(ScanResult),
    /// A step, such as the mount, failed cleanly. Holds the step's name and its error message.
    Failed(String, String),
    /// The driver, the checker or the kernel crashed or hung. There is at least one report.
    Crashed(Vec<KernelReport>),
}

/// A message from the agent, or from its writer process, to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum AgentResponse {
    Finished(AgentResult),
    /// The writer has synced this many batches, each of which makes one file durable.
    Acknowledged(u64),
    /// The agent cannot execute requests, for a reason that is not the filesystem's fault.
    CouldNotRun(String),
}

fn respond(response: &AgentResponse) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(response)?)
}

/// The state of the agent process. It has one volume per implementation, all on the same disk.
struct FsAgent {
    config: AgentConfig,
    volumes: Vec<Volume>,
    writer: Option<Child>,
    sandbox: MountSandbox,
}

/// The main function of the agent process. It runs until stdin closes.
///
/// # Errors
/// If stdin does not hold valid messages from the supervisor.
pub fn serve_agent() -> io::Result<()> {
    let config: AgentConfig =
        serde_json::from_str(&io::stdin().lines().next().unwrap_or(Ok(String::new()))?)?;
    let (mut agent, (sender, requests)) = (FsAgent::new(config), channel());
    // Read stdin on another thread. If a request hangs in a daemon that the agent started, the
    // daemon must still be killed when the supervisor closes stdin.
    std::thread::Builder::new().spawn(move || {
        let _ = io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        brownout_process::Reaper::shut_down_all();
        std::process::exit(0);
    })?;
    for line in requests {
        let request: AgentRequest = serde_json::from_str(&line)?;
        let done = agent.as_mut().map_err(|error| error.to_string());
        match done.and_then(|agent| agent.handle(request).map_err(|error| error.to_string())) {
            Ok(AgentResult::Done(_)) if matches!(request, AgentRequest::StartWriter) => {}
            Ok(result) => respond(&AgentResponse::Finished(result))?,
            Err(cause) => respond(&AgentResponse::CouldNotRun(cause))?,
        }
    }
    Ok(())
}

impl FsAgent {
    fn new(config: AgentConfig) -> Result<Self, Error> {
        let sandbox = MountSandbox::enter(&config.scratch, |_| {})?;
        let volume = |filesystem: &FsSpec| {
            let disk = if config.disk == std::path::Path::new(brownout_vm::GUEST_DISK) {
                ImageDisk::open_in_guest(&config.disk, config.size)?
            } else {
                ImageDisk::from_file(
                    &sandbox,
                    File::options().read(true).write(true).open(&config.disk)?,
                    false,
                )?
            };
            let mut volume = Volume::new(&sandbox, filesystem, vec![disk])?;
            volume.quotes_kernel_log = false;
            Ok(volume)
        };
        let volumes = config.filesystems.iter().map(volume).collect::<Result<_, Error>>()?;
        Ok(Self { config, volumes, writer: None, sandbox })
    }

    fn handle(&mut self, request: AgentRequest) -> Result<AgentResult, Error> {
        let index = request.implementation();
        self.volumes[index].last_exit = None;
        if !matches!(request, AgentRequest::KillWriter) {
            self.volumes[index].disks[0].flush_cache()?;
        }
        let done =
            self.execute(request, index).map(Ok).or_else(|error| error.into_step().map(Err))?;
        let volume = &self.volumes[index];
        let exit = volume.last_exit.filter(|exit| exit.is_abnormal());
        let role = if matches!(request, AgentRequest::RunChecker) { "checker" } else { "driver" };
        let crashed = |kind: &str, place: &str, headline: String, output: &str| {
            AgentResult::Crashed(vec![KernelReport::of_process(
                kind,
                place,
                headline,
                output.lines().map(str::to_owned).collect(),
            )])
        };
        let result = match (done, exit) {
            (done, Some(exit)) => {
                let output = done.err().map(|(_, output)| output).unwrap_or_default();
                crashed(role, &exit.name(), format!("the {role} {exit}"), &output)
            }
            (Ok(ScanResult { driver_exited: true, first_error: error, .. }), _) => crashed(
                role,
                "exit",
                "the driver exited while the volume was mounted".to_owned(),
                &error.unwrap_or_default(),
            ),
            (Err(("unmount", output)), _) => {
                crashed("unmount", "failed", "the unmount failed".to_owned(), &output)
            }
            (Err((step, output)), _) => AgentResult::Failed(step.to_owned(), output),
            (Ok(scan), _) => AgentResult::Done(scan),
        };
        if matches!(request, AgentRequest::StartWriter) || matches!(result, AgentResult::Crashed(_))
        {
            return Ok(result);
        }
        let disk = &volume.disks[0];
        let result = match result {
            // In a guest, the supervisor gets the pages that were read from the virtual drive.
            AgentResult::Done(scan) if !brownout_sys::is_guest() => AgentResult::Done(ScanResult {
                pages_read: disk.device.cached_pages(disk.size)?,
                ..scan
            }),
            other => other,
        };
        Ok(disk.flush_cache().map(|()| result)?)
    }

    /// Mounts `volume`, runs `work`, and unmounts the volume even if `work` fails.
    fn with_mounted(
        volume: &mut Volume,
        writes: bool,
        work: impl FnOnce(&Volume) -> Result<ScanResult, Error>,
    ) -> Result<ScanResult, Error> {
        volume.mount_with(MountRequest { is_read_only: !writes, ..MountRequest::default() })?;
        let scan = work(volume);
        volume.unmount()?;
        scan
    }

    fn execute(&mut self, request: AgentRequest, index: usize) -> Result<ScanResult, Error> {
        let (volume, key) = (&mut self.volumes[index], self.config.seed);
        match request {
            AgentRequest::Format => volume.format()?,
            AgentRequest::CreateSeed if !volume.description.is_writable() => {
                let tree = self.sandbox.make_dir("tree")?;
                let scan = seed::populate(&tree, &volume.description).during("write")?;
                return Ok(volume.pack_in_place(&self.sandbox, &tree).map(|()| scan)?);
            }
            AgentRequest::CreateSeed => {
                volume.format()?;
                let populate = |volume: &Volume| {
                    seed::populate(&volume.dir, &volume.description).during("write")
                };
                return Self::with_mounted(volume, true, populate);
            }
            AgentRequest::Scan { writes } => {
                return Self::with_mounted(volume, writes, |volume| {
                    Ok(scan::scan_volume(&volume.dir, writes))
                });
            }
            AgentRequest::RunChecker => volume.run_checker()?,
            AgentRequest::StartWriter => {
                volume.mount()?;
                let mut command = brownout_sys::helper_command(WRITER_COMMAND);
                command.arg(&volume.dir).arg(key.to_string()).stdin(std::process::Stdio::null());
                self.writer = Some(command.spawn()?);
            }
            AgentRequest::KillWriter => {
                let mut writer =
                    self.writer.take().ok_or(io::Error::from(io::ErrorKind::NotFound))?;
                let exit = ProcessExit::from(writer.kill().and_then(|()| writer.wait())?);
                volume.unmount()?;
                if exit != ProcessExit::Signalled(9) {
                    return Err(Error::step(
                        "writer",
                        format!("the process {exit} before it was killed"),
                    ));
                }
            }
            AgentRequest::Recover { acknowledged, .. } => {
                Self::with_mounted(volume, true, |volume| {
                    writer::verify_recovery(&volume.dir, key, acknowledged)
                })?;
                volume.disks[0].flush_cache()?;
                return Self::with_mounted(volume, false, |volume| {
                    writer::verify_remount(&volume.dir, key, acknowledged)
                });
            }
            AgentRequest::InstallRoot => {
                volume.format()?;
                let install = |volume: &Volume| {
                    brownout_vm::install_self(&volume.dir)
                        .during("write")
                        .map(|()| ScanResult::default())
                };
                return Self::with_mounted(volume, true, install);
            }
            AgentRequest::VerifyRoot => {
                let inspect = |volume: &Volume| {
                    crate::boot::verify_mapped_file(&volume.dir, key)
                        .during("read")
                        .map(|()| ScanResult::default())
                };
                return Self::with_mounted(volume, false, inspect);
            }
        }
        Ok(ScanResult::default())
    }
}
