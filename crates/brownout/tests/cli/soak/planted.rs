//! An in-memory NBD server with a write cache and one planted fault. It sends only simple replies.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use crate::support::TestEnv;

const MAX_TRANSFER_BYTES: usize = 128 << 10;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;
const FUA: u16 = 1;

type SectorMap = HashMap<u64, [u8; 512]>;

/// The test server's storage, the name of its planted fault, and a log of its requests.
#[derive(Default)]
pub(super) struct FaultyDisk {
    fault: &'static str,
    size: u64,
    durable: SectorMap,
    cache: SectorMap,
    writes: u64,
    reads: u64,
    refusals: u64,
    /// The command, flags, offset and length of each request.
    pub(super) requests: Vec<(u16, u16, u64, usize)>,
    /// If this file exists when a client connects, the server simulates a power cut.
    power_cut_file: PathBuf,
}

impl FaultyDisk {
    fn sector_number(&self, offset: u64) -> u64 {
        match self.fault {
            "high-word" => offset % (1 << 32) / 512,
            "high-sector" => offset / 512 % (1 << 32),
            "small" => offset % (16 << 20) / 512,
            _ => offset / 512,
        }
    }

    fn sector(&self, offset: u64) -> [u8; 512] {
        let number = self.sector_number(offset);
        self.cache.get(&number).or(self.durable.get(&number)).copied().unwrap_or([0; 512])
    }

    fn read(&mut self, offset: u64, len: usize) -> Vec<u8> {
        self.reads += 1;
        let is_due = self.reads == 300;
        let offset = offset + if self.fault == "reads-next" && is_due { 512 } else { 0 };
        let mut bytes: Vec<u8> = (0..len.div_ceil(512) as u64)
            .flat_map(|index| self.sector(offset + index * 512))
            .collect();
        match self.fault {
            "flips-once" if is_due => {
                bytes.iter_mut().skip(300).step_by(512).for_each(|byte| *byte ^= 8)
            }
            "noise-once" if is_due => bytes.fill(0x33),
            "short-reads" if len == MAX_TRANSFER_BYTES => bytes[len - 512..].fill(0),
            _ => {}
        }
        bytes.truncate(len);
        bytes
    }

    fn write(&mut self, offset: u64, bytes: &[u8], is_fua: bool) {
        self.writes += 1;
        let kept = match self.fault {
            "drop-last" if bytes.len() == MAX_TRANSFER_BYTES => MAX_TRANSFER_BYTES - 512,
            "drop-last-rewrite" if bytes.len() == MAX_TRANSFER_BYTES && self.writes > 100 => {
                MAX_TRANSFER_BYTES - 512
            }
            "drops-zeros"
                if bytes.len() >= MAX_TRANSFER_BYTES && bytes.iter().all(|&byte| byte == 0) =>
            {
                0
            }
            "lost-write" if self.writes.is_multiple_of(50) => 0,
            _ => bytes.len(),
        };
        for (index, sector) in bytes[..kept].as_chunks::<512>().0.iter().enumerate() {
            let number = self.sector_number(offset + index as u64 * 512);
            if self.fault != "lost-rewrite"
                || !(self.cache.contains_key(&number) || self.durable.contains_key(&number))
            {
                self.cache.insert(number, *sector);
                if is_fua && self.fault != "fua-lies" {
                    self.durable.insert(number, *sector);
                }
            }
        }
    }

    /// Handles one request, and returns the reply's error code and data.
    fn handle_request(
        &mut self,
        command: u16,
        flags: u16,
        offset: u64,
        len: usize,
        data: &[u8],
    ) -> (u32, Vec<u8>) {
        self.requests.push((command, flags, offset, len));
        let is_beyond = offset.checked_add(len as u64).is_none_or(|end| end > self.size);
        let is_unaligned = !offset.is_multiple_of(512) || !len.is_multiple_of(512);
        match (command, self.fault) {
            (0, "reads-past-end") if is_beyond && offset <= self.size => return (0, vec![0; len]),
            (0, "checks-low-word") if offset >= 1 << 32 => return (0, vec![0; len]),
            (0, "rounds-down") if is_unaligned => return (0, self.read(offset, len)),
            (1, "writes-past-end") if is_beyond => {}
            (0, "fickle") if is_beyond => {
                self.refusals += 1;
                return (if self.refusals > 1 { ENOSPC } else { EINVAL }, Vec::new());
            }
            (1, "cuts-large") if len > MAX_TRANSFER_BYTES => {
                self.write(offset, &data[..MAX_TRANSFER_BYTES], false)
            }
            _ if is_beyond || is_unaligned || (len > MAX_TRANSFER_BYTES && command < 2) => {
                return (EINVAL, Vec::new());
            }
            (0, "read-error") if self.reads == 300 => return (5, Vec::new()),
            (0, _) => return (0, self.read(offset, len)),
            (1, _) => self.write(offset, data, flags & FUA != 0),
            (3, "flush-lies") | (6, "ignores-zero") | (7.., "accepts-anything") => {}
            (3, _) => self.durable.extend(self.cache.drain()),
            (4, "trim-wraps") if offset >= 1 << 32 => {
                self.write(offset % (1 << 32), &vec![0; len], false)
            }
            (6, "cuts-zeroing") => self.write(offset, &vec![0; len.min(1 << 20)], false),
            (4 | 6, "drops-zeros") => vec![0; len]
                .chunks(512)
                .zip(0..)
                .for_each(|(zeros, index)| self.write(offset + index * 512, zeros, false)),
            (4, "no-trim") => return (EINVAL, Vec::new()),
            (4, "trims-pages") => self.write(
                offset / 4096 * 4096,
                &vec![0; (offset as usize % 4096 + len).next_multiple_of(4096)],
                false,
            ),
            (4 | 6, _) => self.write(offset, &vec![0; len], false),
            _ => return (EINVAL, Vec::new()),
        }
        (0, Vec::new())
    }
}

fn read_array<const N: usize>(stream: &mut UnixStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn handshake(stream: &mut UnixStream, size: u64, states_sizes: bool) -> io::Result<()> {
    stream.write_all(b"NBDMAGICIHAVEOPT\0\x03")?;
    read_array::<4>(stream)?;
    loop {
        let (_, option, len) = (
            read_array::<8>(stream)?,
            read_array::<4>(stream)?,
            u32::from_be_bytes(read_array(stream)?),
        );
        stream.read_exact(&mut vec![0; len as usize])?;
        let mut reply = |kind: u32, data: &[u8]| {
            let magic = 0x0003_e889_0455_65a9_u64.to_be_bytes();
            stream.write_all(
                &[
                    &magic[..],
                    &option,
                    &kind.to_be_bytes(),
                    &(data.len() as u32).to_be_bytes(),
                    data,
                ]
                .concat(),
            )
        };
        if option == [0, 0, 0, 7] {
            // It has flush, FUA, trim and zeroing.
            reply(3, &[&[0, 0][..], &size.to_be_bytes(), &[0, 0x6d]].concat())?;
            if states_sizes {
                reply(3, b"\0\x03\0\0\x02\0\0\0\x10\0\0\x02\0\0")?;
            }
            return reply(1, &[]);
        }
        reply(1 << 31 | 1, &[])?;
    }
}

fn serve_connection(mut stream: UnixStream, disk: &Mutex<FaultyDisk>) -> io::Result<()> {
    let (size, fault) = {
        let mut disk = disk.lock().unwrap();
        if std::fs::remove_file(&disk.power_cut_file).is_ok() && !disk.fault.starts_with("cut-") {
            disk.cache.clear();
        }
        let is_later = !disk.requests.is_empty();
        (disk.size - if disk.fault == "shrinks" && is_later { 512 } else { 0 }, disk.fault)
    };
    handshake(&mut stream, size, fault != "cuts-zeroing")?;
    let is_cut = || disk.lock().unwrap().power_cut_file.exists();
    if fault == "closes-idle" {
        stream.set_read_timeout(Some(std::time::Duration::from_secs(5)))?;
    }
    for count in 1.. {
        let (_, flags, command) = (
            read_array::<4>(&mut stream)?,
            read_array(&mut stream)?,
            u16::from_be_bytes(read_array(&mut stream)?),
        );
        let (mut cookie, offset) =
            (read_array::<8>(&mut stream)?, u64::from_be_bytes(read_array(&mut stream)?));
        let len = u32::from_be_bytes(read_array(&mut stream)?) as usize;
        let mut data = vec![0; if command == 1 { len } else { 0 }];
        stream.read_exact(&mut data)?;
        match (fault, count) {
            _ if command == 2 => break,
            ("cut-closes", _) if is_cut() => break,
            ("cut-silences", _) if is_cut() => continue,
            ("hangs-up", _) if offset >= size => break,
            ("dies", 400) => break,
            ("poisoned", _) if command == 6 => break,
            ("restarts", 400) => {
                disk.lock().unwrap().cache.clear();
                break;
            }
            ("hang", 1000) => continue,
            ("wrong-cookie", 400) => cookie[0] ^= 1,
            _ => {}
        }
        let (error, data) = disk.lock().unwrap().handle_request(
            command,
            u16::from_be_bytes(flags),
            offset,
            len,
            &data,
        );
        stream.write_all(
            &[&0x6744_6698_u32.to_be_bytes()[..], &error.to_be_bytes(), &cookie, &data].concat(),
        )?;
        if fault == "refuses-and-hangs-up" && error != 0 {
            disk.lock().unwrap().cache.clear();
            break;
        }
    }
    Ok(())
}

/// Serves a disk of `size` bytes on `nbd.sock`, for as long as the tests run.
pub(super) fn serve(env: &TestEnv, fault: &'static str, size: u64) -> Arc<Mutex<FaultyDisk>> {
    let listener = UnixListener::bind(env.path("nbd.sock")).unwrap();
    let disk = Arc::new(Mutex::new(FaultyDisk {
        fault,
        size,
        power_cut_file: env.path("cut"),
        ..FaultyDisk::default()
    }));
    let shared = Arc::clone(&disk);
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let disk = Arc::clone(&shared);
            std::thread::spawn(move || serve_connection(stream.unwrap(), &disk));
        }
    });
    disk
}
