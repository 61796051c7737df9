//! Spawns QEMU, and the threads that serve its console, its request port and its disk.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::{Builder, JoinHandle};

use brownout_process::CapturedOutput;
use brownout_sys::{GUEST_KERNEL_ARG, ProcessExit};
use parking_lot::{Mutex, MutexGuard};

use crate::console::GuestConsole;
use crate::detector::hung_task_arguments;
use crate::initramfs::GUEST_PROGRAM;
use crate::protocol::{GuestRequest, GuestResponse};
use crate::{Accel, Error, GuestDisk, INIT_COMMAND, PreparedGuest, tool};

/// `oops=panic` is set because a kernel cannot be trusted after an oops. A panic makes QEMU exit.
const KERNEL_ARGS: &str = "console=ttyS0 loglevel=6 printk.time=1 printk.devkmsg=on sysrq_always_enabled panic=-1 oops=panic \
    no_timer_check mitigations=off cryptomgr.notests kmemleak=on scsi_mod.scan=sync";
const MACHINE_ARGS: &str = "-M pc -nodefaults -no-user-config -nic none -no-reboot -display none";
const MAX_MESSAGE_BYTES: u64 = 16 << 20;
const MAX_CONSOLE_LINE_BYTES: u64 = 4096;

/// Something that the host's reader threads have received from QEMU.
pub(super) enum VmEvent {
    Response(GuestResponse),
    /// The mark with this number has appeared on the console.
    Mark(u64),
    /// The console has closed, so QEMU has exited.
    Closed,
}

/// A QEMU process. It is killed when this is dropped, or when the thread that spawned it exits.
pub(super) struct QemuProcess {
    child: Child,
    pub(super) events: Receiver<VmEvent>,
    requests: Sender<GuestRequest>,
    serial: UnixStream,
    console: Arc<Mutex<GuestConsole>>,
    stderr: PipeReader,
    disk_server: Option<JoinHandle<io::Result<()>>>,
}

/// Calls `on_line` for each line of `stream` until it returns false. Lines longer than `max_bytes`
/// are split.
fn read_lines(stream: &UnixStream, max_bytes: u64, mut on_line: impl FnMut(&[u8]) -> bool) {
    let (mut reader, mut line) = (BufReader::new(stream), Vec::new());
    while reader.by_ref().take(max_bytes).read_until(b'\n', &mut line).is_ok_and(|len| len > 0)
        && on_line(&line)
    {
        line.clear();
    }
}

fn spawn_readers(
    serial: UnixStream,
    port: UnixStream,
    console: Arc<Mutex<GuestConsole>>,
    events: SyncSender<VmEvent>,
) -> io::Result<()> {
    let responses = events.clone();
    // Ignore a message that does not parse. A panic truncated it, and the console reports the
    // panic.
    Builder::new().spawn(move || {
        read_lines(&port, MAX_MESSAGE_BYTES, |line| {
            serde_json::from_slice(line)
                .map_or(true, |message| responses.send(VmEvent::Response(message)).is_ok())
        });
    })?;
    Builder::new().spawn(move || {
        read_lines(&serial, MAX_CONSOLE_LINE_BYTES, |line| {
            let mark = console.lock().push_line(&String::from_utf8_lossy(line));
            mark.is_none_or(|mark| events.send(VmEvent::Mark(mark)).is_ok())
        });
        events.send(VmEvent::Closed)
    })?;
    Ok(())
}

impl QemuProcess {
    pub(super) fn spawn(
        guest: &PreparedGuest,
        accel: Accel,
        guest_disk: Option<&GuestDisk>,
    ) -> Result<Self, Error> {
        let options = &guest.options;
        let mut command = tool::qemu()?;
        let [(serial, qemu_serial), (port, qemu_port), (disk, qemu_disk)] =
            [UnixStream::pair()?, UnixStream::pair()?, UnixStream::pair()?];
        let cpu = if accel == Accel::Kvm { "host" } else { "max,la57=off" };
        command.args(MACHINE_ARGS.split(' ')).args(["-accel", accel.name(), "-cpu", cpu]);
        command.arg("-m").arg((options.memory_bytes >> 20).to_string());
        command.arg("-smp").arg(options.cpus.to_string());
        command.arg("-kernel").arg(std::path::absolute(&guest.kernel.image)?);
        command.args(["-initrd", &brownout_block::shared_path(&guest.initramfs.archive)]);
        let hung_task = hung_task_arguments(accel, guest.kernel.has_kasan);
        let arguments = format!(
            "{KERNEL_ARGS} {hung_task} {GUEST_KERNEL_ARG} rdinit={GUEST_PROGRAM} {} -- {INIT_COMMAND}",
            options.kernel_args
        );
        command.args(["-append", &arguments]);
        // With `mux`, Ctrl-A b sends a serial break, which starts a sysrq.
        let console_socket = format!("socket,id=console,mux=on,fd={}", qemu_serial.as_raw_fd());
        command.args(["-chardev", &console_socket]);
        command.args(["-chardev", &format!("socket,id=port,fd={}", qemu_port.as_raw_fd())]);
        command.args(["-serial", "chardev:console", "-device", "virtio-serial-pci,max_ports=2"]);
        command.args(["-device", "virtserialport,chardev=port,name=brownout"]);
        if guest_disk.is_some() {
            let server = format!("server.type=fd,server.str={}", qemu_disk.as_raw_fd());
            command.args(["-blockdev", &format!("driver=nbd,node-name=disk,{server}")]);
            command.args(["-device", "virtio-blk-pci,drive=disk,write-cache=on,discard=off"]);
        }
        let (stderr, qemu_stderr) = io::pipe()?;
        command.stdout(Stdio::null()).stderr(qemu_stderr);
        let console = Arc::default();
        let (sender, events) = sync_channel(256);
        let (requests, pending) = channel::<GuestRequest>();
        spawn_readers(serial.try_clone()?, port.try_clone()?, Arc::clone(&console), sender)?;
        // Write on a separate thread: a hung guest stops reading, and must not block the hang
        // detector.
        Builder::new().spawn(move || {
            pending.into_iter().try_for_each(|request| {
                (&port).write_all((serde_json::to_string(&request)? + "\n").as_bytes())
            })
        })?;
        tracing::debug!(?command, "starting QEMU");
        let inherited = [&qemu_serial, &qemu_port, &qemu_disk].map(AsFd::as_fd);
        let child = brownout_sys::spawn_with_death_signal(command, &inherited)?;
        let mut this = Self { child, events, requests, serial, console, stderr, disk_server: None };
        if let Some(guest_disk) = guest_disk.cloned() {
            this.disk_server = Some(Builder::new().spawn(move || guest_disk.serve(&disk))?);
        }
        Ok(this)
    }

    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn console(&self) -> MutexGuard<'_, GuestConsole> {
        self.console.lock()
    }

    pub(super) fn send(&self, request: GuestRequest) {
        // Ignore errors: if QEMU has exited, the closed console reports that.
        let _ = self.requests.send(request);
    }

    pub(super) fn sysrq(&self, key: u8) {
        // Ignore errors: if QEMU has exited, the closed console reports that.
        let _ = (&self.serial).write_all(&[0x01, b'b', key]);
    }

    /// Waits for QEMU, which must be exiting, and fails unless it exited because the guest stopped.
    pub(super) fn require_clean_exit(&mut self) -> Result<(), Error> {
        let exit = ProcessExit::from(self.child.wait()?);
        let mut output = CapturedOutput::default();
        io::copy(&mut self.stderr, &mut output)?;
        if exit.is_success() { Ok(()) } else { Err(Error::Qemu(exit, output.text())) }
    }

    /// Kills QEMU. After this returns, no more requests reach the disk.
    pub(super) fn kill(&mut self) {
        // These calls fail only if QEMU has already exited.
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if let Some(server) = self.disk_server.take() {
            // The server always ends with an error, when QEMU disconnects.
            drop(server.join());
        }
    }
}

impl Drop for QemuProcess {
    fn drop(&mut self) {
        self.kill();
    }
}
