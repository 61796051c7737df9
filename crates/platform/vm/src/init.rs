//! The guest's first process. It prepares the machine, and then does what the host orders.

mod child;
mod system;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, SystemTime};

use brownout_block::kernel::Lockdep;
use walkdir::WalkDir;

use self::child::Children;
use crate::initramfs::PROGRAM;
use crate::parcel;
use crate::protocol::{BOOT, Boot, LOCKDEP_STOPPED, MARK, Order, Told};

/// The hidden command that is the first process.
pub const INIT: &str = "__init";
const BEAT_EVERY: Duration = Duration::from_secs(1);

/// The line to the host. Only one process may have it open.
fn port() -> io::Result<&'static File> {
    static PORT: OnceLock<File> = OnceLock::new();
    match PORT.get() {
        Some(port) => Ok(port),
        None => system::open_port().map(|port| PORT.get_or_init(|| port)),
    }
}

fn send(told: &Told) -> io::Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let line = serde_json::to_string(told)? + "\n";
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    port()?.write_all(line.as_bytes())
}

fn require_first() -> io::Result<()> {
    let is_first = std::process::id() == 1;
    if is_first {
        Ok(())
    } else {
        Err(io::Error::other("this is only for a guest's first process"))
    }
}

/// Gives the host a line, from a command that the first process has become.
pub fn tell(line: String) -> io::Result<()> {
    require_first().and_then(|()| send(&Told::Line(line)))
}

/// Is the first process. If this returns the kernel panics, and the host shows the error.
pub fn init() -> io::Result<()> {
    require_first()?;
    let boot: Boot = serde_json::from_slice(&fs::read(BOOT)?)?;
    system::prepare(&boot)?;
    send(&Told::Ready(system::detectors()?))?;
    serve(&boot)
}

/// Has a command that the first process has become take orders again.
pub fn resume_init() -> io::Result<()> {
    require_first()?;
    let path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    serve(&Boot { helpers: Vec::new(), libraries: Vec::new(), cwd: std::env::current_dir()?, path })
}

fn serve(boot: &Boot) -> io::Result<()> {
    let mut children = Children::adopt()?;
    let orders = BufReader::new(port()?).lines();
    std::thread::Builder::new().spawn(|| {
        while send(&Told::Beat).is_ok() {
            std::thread::sleep(BEAT_EVERY);
        }
    })?;
    for line in orders {
        if let Err(trouble) = obey(serde_json::from_str(&line?)?, boot, &mut children) {
            send(&Told::Trouble(trouble.to_string()))?;
        }
    }
    Ok(())
}

fn command(program: &str, boot: &Boot) -> io::Result<Command> {
    let mut command = Command::new(program);
    command.env("PATH", std::env::join_paths(&boot.path).map_err(io::Error::other)?);
    command.env("HOME", "/root").env("TMPDIR", crate::SCRATCH).current_dir(&boot.cwd);
    Ok(command)
}

/// Writes `text` to the kernel's log, at the level of an error so that the console shows it.
fn log(text: &str) -> io::Result<()> {
    fs::write("/dev/kmsg", format!("<3>{text}\n"))
}

fn obey(order: Order, boot: &Boot, children: &mut Children) -> io::Result<()> {
    match order {
        Order::Log(text) => log(&text),
        Order::Mark(number) => {
            let state = if Lockdep::read()? == Lockdep::Stopped { LOCKDEP_STOPPED } else { "" };
            log(&format!("{MARK}{number}{state}"))
        }
        Order::Load(before, modules) => {
            system::watch()?;
            if let Some(script) = before {
                let (ending, said) = children.run(command("sh", boot)?.args(["-c", &script]))?;
                if !ending.is_success() {
                    return Err(io::Error::other(format!("--before-load {ending}: {said}")));
                }
            }
            modules.iter().try_for_each(system::load)?;
            system::await_disks()?;
            send(&Told::Done)
        }
        Order::Put(parcel) => parcel.unpack("/".as_ref())?.set_modified(SystemTime::UNIX_EPOCH),
        Order::Start(arguments, variables) => {
            children.start(command(PROGRAM, boot)?.args(arguments).envs(variables))
        }
        Order::Become(arguments) => Err(command(PROGRAM, boot)?.args(arguments).exec()),
        Order::Say(line) => {
            children.say(line);
            Ok(())
        }
        Order::Fetch(path) => fetch(&path).and_then(|()| send(&Told::Done)),
        Order::Unload(names) => send(&Told::Unloaded(system::unload(&names)?)),
    }
}

/// Sends the files under `root` that have been written here since they were last sent.
fn fetch(root: &Path) -> io::Result<()> {
    if brownout_sys::if_present(fs::metadata(root))?.is_none() {
        return Ok(());
    }
    for entry in WalkDir::new(root) {
        let entry = entry?;
        if entry.file_type().is_file() && entry.metadata()?.modified()? != SystemTime::UNIX_EPOCH {
            let (file, below) = (File::open(entry.path())?, entry.path().strip_prefix(root));
            file.set_modified(SystemTime::UNIX_EPOCH)?;
            parcel::pack(&file, below.map_err(io::Error::other)?, |part| {
                send(&Told::Parcel(part))
            })?;
        }
    }
    Ok(())
}
