//! The QEMU process, and the threads that listen to it.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

use brownout_process::Output;
use brownout_sys::{Ending, GUEST_MARK};

use crate::console::Console;
use crate::detector::hung_task_arguments;
use crate::initramfs::PROGRAM;
use crate::protocol::{Order, Told};
use crate::{Accel, Drive, Error, Guest, INIT, tool};

/// An oops leaves a kernel that cannot be trusted, so it is made to panic, which ends QEMU.
const KERNEL_ARGS: &str = "console=ttyS0 loglevel=6 printk.time=1 printk.devkmsg=on sysrq_always_enabled panic=-1 oops=panic \
    no_timer_check mitigations=off cryptomgr.notests kmemleak=on scsi_mod.scan=sync";
const MOST_LINE_BYTES: u64 = 16 << 20;
const MOST_CONSOLE_LINE_BYTES: u64 = 4096;

pub(super) enum Event {
    Told(Told),
    /// The console has shown this mark.
    Mark(u64),
    /// The console has closed, so QEMU has ended.
    Closed,
}

/// It dies with the thread that started it, or when it is dropped.
pub(super) struct Qemu {
    child: Child,
    pub(super) events: Receiver<Event>,
    orders: Sender<Order>,
    serial: UnixStream,
    console: Arc<Mutex<Console>>,
    stderr: PipeReader,
    disk: Option<JoinHandle<io::Result<()>>>,
}

/// Gives `take` each line of `stream`, in pieces of at most `most` bytes, for as long as it says to.
fn read_lines(stream: &UnixStream, most: u64, mut take: impl FnMut(&[u8]) -> bool) {
    let (mut reader, mut line) = (BufReader::new(stream), Vec::new());
    while reader.by_ref().take(most).read_until(b'\n', &mut line).is_ok_and(|len| len > 0)
        && take(&line)
    {
        line.clear();
    }
}

fn listen(
    serial: UnixStream,
    port: UnixStream,
    console: Arc<Mutex<Console>>,
    events: SyncSender<Event>,
) -> io::Result<()> {
    let told = events.clone();
    // A line that a panic cut short is dropped, and the console tells of that.
    Builder::new().spawn(move || {
        read_lines(&port, MOST_LINE_BYTES, |line| {
            serde_json::from_slice(line)
                .map_or(true, |message| told.send(Event::Told(message)).is_ok())
        });
    })?;
    Builder::new().spawn(move || {
        read_lines(&serial, MOST_CONSOLE_LINE_BYTES, |line| {
            let mark = console
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take(&String::from_utf8_lossy(line));
            mark.is_none_or(|mark| events.send(Event::Mark(mark)).is_ok())
        });
        events.send(Event::Closed)
    })?;
    Ok(())
}

impl Qemu {
    pub(super) fn start(guest: &Guest, accel: Accel, drive: Option<&Drive>) -> Result<Self, Error> {
        let options = &guest.options;
        let mut command = tool::qemu()?;
        let [(serial, their_serial), (port, their_port), (disk, their_disk)] =
            [UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?];
        command.args([
            "-M",
            "pc",
            "-nodefaults",
            "-no-user-config",
            "-nic",
            "none",
            "-no-reboot",
            "-display",
            "none",
        ]);
        command.args([
            "-accel",
            accel.name(),
            "-cpu",
            if accel == Accel::Kvm { "host" } else { "max,la57=off" },
        ]);
        command.args([
            "-m",
            &(options.memory_bytes >> 20).to_string(),
            "-smp",
            &options.cpus.to_string(),
        ]);
        command.arg("-kernel").arg(std::path::absolute(&guest.kernel.image)?);
        command.args(["-initrd", &brownout_block::shared_path(&guest.initramfs.archive)]);
        let hung_task = hung_task_arguments(accel, guest.kernel.has_kasan);
        let arguments = format!(
            "{KERNEL_ARGS} {hung_task} {GUEST_MARK} rdinit={PROGRAM} {} -- {INIT}",
            options.kernel_args
        );
        command.args(["-append", &arguments]);
        // With `mux`, Ctrl-A and b is a break, which starts a sysrq.
        command.args([
            "-chardev",
            &format!("socket,id=console,mux=on,fd={}", their_serial.as_raw_fd()),
        ]);
        command.args(["-chardev", &format!("socket,id=port,fd={}", their_port.as_raw_fd())]);
        command.args(["-serial", "chardev:console", "-device", "virtio-serial-pci,max_ports=2"]);
        command.args(["-device", "virtserialport,chardev=port,name=brownout"]);
        if drive.is_some() {
            let server = format!("server.type=fd,server.str={}", their_disk.as_raw_fd());
            command.args(["-blockdev", &format!("driver=nbd,node-name=disk,{server}")]);
            command.args(["-device", "virtio-blk-pci,drive=disk,write-cache=on,discard=off"]);
        }
        let (stderr, their_stderr) = io::pipe()?;
        command.stdout(Stdio::null()).stderr(their_stderr);
        let (console, (sender, events), (orders, due)) =
            (Arc::default(), sync_channel(256), channel::<Order>());
        listen(serial.try_clone()?, port.try_clone()?, Arc::clone(&console), sender)?;
        // A guest that has hung takes no more, so the writing is not done by whoever watches it.
        Builder::new().spawn(move || {
            due.into_iter().try_for_each(|order| {
                (&port).write_all((serde_json::to_string(&order)? + "\n").as_bytes())
            })
        })?;
        let inherited: [BorrowedFd<'_>; 3] =
            [&their_serial, &their_port, &their_disk].map(AsFd::as_fd);
        let child = brownout_sys::spawn_bound(command, &inherited)?;
        let mut this = Self { child, events, orders, serial, console, stderr, disk: None };
        this.disk = drive
            .cloned()
            .map(|drive| Builder::new().spawn(move || drive.serve(&disk)))
            .transpose()?;
        Ok(this)
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn console(&self) -> MutexGuard<'_, Console> {
        self.console.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn order(&self, order: Order) {
        // If QEMU has gone, its console closes too.
        let _ = self.orders.send(order);
    }

    pub(super) fn sysrq(&self, key: u8) {
        // If QEMU has gone, its console closes too.
        let _ = (&self.serial).write_all(&[0x01, b'b', key]);
    }

    /// Fails unless it ended because its guest did. It must have ended.
    pub(super) fn require_clean_exit(&mut self) -> Result<(), Error> {
        let ending = Ending::from(self.child.wait()?);
        let mut said = Output::default();
        io::copy(&mut self.stderr, &mut said)?;
        if ending.is_success() { Ok(()) } else { Err(Error::Qemu(ending, said.text())) }
    }

    /// Once this has returned, nothing more reaches the drive.
    pub(super) fn kill(&mut self) {
        // These fail only if it has ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
        self.disk.take().map(JoinHandle::join);
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.kill();
    }
}
