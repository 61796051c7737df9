//! The guest's init process (PID 1). It sets up the system, and then serves the host's requests.

mod child;
mod system;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use brownout_block::kernel::LockdepState;
use parking_lot::Mutex;
use walkdir::WalkDir;

use self::child::InitChildren;
use crate::initramfs::GUEST_PROGRAM;
use crate::protocol::{GuestRequest, GuestResponse, InitConfig, LOCKDEP_STOPPED, MARK_PREFIX};
use crate::transfer;

/// The hidden subcommand that runs as the guest's init process.
pub const INIT_COMMAND: &str = "__init";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// The virtio-serial port to the host. Only one process can have it open at a time.
fn port() -> io::Result<&'static File> {
    static PORT: OnceLock<File> = OnceLock::new();
    match PORT.get() {
        Some(port) => Ok(port),
        None => system::open_port().map(|port| PORT.get_or_init(|| port)),
    }
}

fn send(response: &GuestResponse) -> io::Result<()> {
    static SEND_LOCK: Mutex<()> = Mutex::new(());
    let line = serde_json::to_string(response)? + "\n";
    let _guard = SEND_LOCK.lock();
    port()?.write_all(line.as_bytes())
}

fn require_pid_1() -> io::Result<()> {
    if std::process::id() != 1 {
        return Err(io::Error::other("this command can run only as a guest's init process"));
    }
    Ok(())
}

/// Sends a line of output to the host, from a command that init has replaced itself with.
pub fn send_to_host(line: String) -> io::Result<()> {
    require_pid_1().and_then(|()| send(&GuestResponse::Line(line)))
}

/// Runs as the guest's init process. If this returns, the kernel panics and the host shows the
/// error.
pub fn init() -> io::Result<()> {
    require_pid_1()?;
    let config = InitConfig::read()?;
    system::prepare(&config)?;
    send(&GuestResponse::Ready(system::detectors()?))?;
    serve(&config)
}

/// Goes back to serving the host's requests, from a command that init has replaced itself with.
pub fn resume_init() -> io::Result<()> {
    require_pid_1()?;
    let path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    serve(&InitConfig { cwd: std::env::current_dir()?, path, ..InitConfig::default() })
}

fn serve(config: &InitConfig) -> io::Result<()> {
    let mut children = InitChildren::start_reaping()?;
    let requests = BufReader::new(port()?).lines();
    std::thread::Builder::new().spawn(|| {
        while send(&GuestResponse::Heartbeat).is_ok() {
            std::thread::sleep(HEARTBEAT_INTERVAL);
        }
    })?;
    for line in requests {
        if let Err(error) = handle_request(serde_json::from_str(&line?)?, config, &mut children) {
            send(&GuestResponse::Failed(error.to_string()))?;
        }
    }
    Ok(())
}

fn command(program: &str, config: &InitConfig) -> io::Result<Command> {
    let mut command = Command::new(program);
    command.env("PATH", std::env::join_paths(&config.path).map_err(io::Error::other)?);
    command.env("HOME", "/root").env("TMPDIR", crate::GUEST_SCRATCH).current_dir(&config.cwd);
    Ok(command)
}

/// Writes `text` to the kernel's log, at error level so that it appears on the console.
fn log(text: &str) -> io::Result<()> {
    fs::write("/dev/kmsg", format!("<3>{text}\n"))
}

fn handle_request(
    request: GuestRequest,
    config: &InitConfig,
    children: &mut InitChildren,
) -> io::Result<()> {
    match request {
        GuestRequest::Log(text) => log(&text),
        GuestRequest::Mark(number) => {
            let state =
                if LockdepState::read()? == LockdepState::Stopped { LOCKDEP_STOPPED } else { "" };
            log(&format!("{MARK_PREFIX}{number}{state}"))
        }
        GuestRequest::LoadModules(before, modules) => {
            system::begin_watching()?;
            if let Some(script) = before {
                let (exit, output) = children.run(command("sh", config)?.args(["-c", &script]))?;
                if !exit.is_success() {
                    return Err(io::Error::other(format!("--before-load {exit}: {output}")));
                }
            }
            modules.iter().try_for_each(system::load)?;
            system::wait_for_disks()?;
            send(&GuestResponse::Done)
        }
        GuestRequest::PutChunk(chunk) => {
            chunk.write_under("/".as_ref())?.set_modified(SystemTime::UNIX_EPOCH)
        }
        GuestRequest::Spawn(arguments, variables) => {
            children.start(command(GUEST_PROGRAM, config)?.args(arguments).envs(variables))
        }
        GuestRequest::Exec(arguments) => {
            Err(command(GUEST_PROGRAM, config)?.args(arguments).exec())
        }
        GuestRequest::Stdin(line) => {
            children.write_stdin(line);
            Ok(())
        }
        GuestRequest::Fetch(path) => fetch(&path).and_then(|()| send(&GuestResponse::Done)),
        GuestRequest::UnloadModules(names) => {
            send(&GuestResponse::Unloaded(system::unload(&names)?))
        }
    }
}

/// Sends the host the files under `root` that have changed. An mtime of zero marks a file as
/// unchanged: it came from the host, or has already been sent.
fn fetch(root: &Path) -> io::Result<()> {
    if brownout_sys::if_present(fs::metadata(root))?.is_none() {
        return Ok(());
    }
    for entry in WalkDir::new(root) {
        let entry = entry?;
        if entry.file_type().is_file() && entry.metadata()?.modified()? != SystemTime::UNIX_EPOCH {
            let (file, relative) = (File::open(entry.path())?, entry.path().strip_prefix(root));
            file.set_modified(SystemTime::UNIX_EPOCH)?;
            transfer::send_file(&file, relative.map_err(io::Error::other)?, |chunk| {
                send(&GuestResponse::Chunk(chunk))
            })?;
        }
    }
    Ok(())
}
