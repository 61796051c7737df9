//! A socket, with or without TLS, that reads while it writes so that neither side can stall the other.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustls::ClientConnection;

use super::address::Endpoint;

const READ_BYTES: usize = 256 << 10;

/// It never blocks.
struct Socket(OwnedFd);

impl Read for Socket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&self.0, bytes, RecvFlags::DONTWAIT)?.0)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One side of a conversation in which each waits for the other.
pub(super) trait Talk {
    fn say(&mut self, bytes: &[u8]);

    /// Sends what was said, and waits for exactly `len` bytes.
    fn hear(&mut self, len: usize) -> io::Result<Vec<u8>>;
}

pub(super) struct Channel {
    socket: Socket,
    tls: Option<ClientConnection>,
    /// When waiting ends in an error. Without one, the watchdog is what ends it.
    pub(super) deadline: Option<Instant>,
    /// To be sent, from `sent` on.
    pub(super) outgoing: Vec<u8>,
    sent: usize,
    incoming: Vec<u8>,
    /// The part of `incoming` that has arrived and has not been consumed.
    unread: std::ops::Range<usize>,
}

/// None for a call that would have blocked.
fn progress(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the target closed the connection")
}

impl Channel {
    /// Connects. All talk must be over within `patience`, until `deadline` is cleared.
    pub(super) fn connect(endpoint: &Endpoint, patience: Duration) -> io::Result<Self> {
        let socket: OwnedFd = match endpoint {
            Endpoint::Unix(name) => {
                let address = match name.as_bytes() {
                    [0, name @ ..] => SocketAddr::from_abstract_name(name)?,
                    _ => SocketAddr::from_pathname(name)?,
                };
                UnixStream::connect_addr(&address)?.into()
            }
            Endpoint::Tcp(host, port) => {
                let none = Err(io::Error::other("the host has no address"));
                let mut addresses = (host.as_str(), *port).to_socket_addrs()?;
                let stream = addresses.by_ref().fold(none, |earlier, address| {
                    earlier.or_else(|_| TcpStream::connect_timeout(&address, patience))
                })?;
                stream.set_nodelay(true)?;
                stream.into()
            }
        };
        Ok(Self {
            socket: Socket(socket),
            tls: None,
            deadline: Some(Instant::now() + patience),
            outgoing: Vec::new(),
            sent: 0,
            incoming: vec![0; READ_BYTES],
            unread: 0..0,
        })
    }

    /// All that follows is encrypted.
    pub(super) fn start_tls(&mut self, tls: ClientConnection) -> io::Result<()> {
        self.tls = Some(tls);
        if self.unread.is_empty() {
            Ok(())
        } else {
            Err(io::Error::other("the server sent plain text after it had agreed to TLS"))
        }
    }

    /// What has arrived, and where to put what is to be sent.
    pub(super) fn both_ways(&mut self) -> (&[u8], &mut Vec<u8>) {
        (&self.incoming[self.unread.clone()], &mut self.outgoing)
    }

    pub(super) fn consume(&mut self, len: usize) {
        self.unread.start += len;
    }

    /// Sends what it can, and says whether more is waiting for room in the socket.
    pub(super) fn send(&mut self) -> io::Result<bool> {
        loop {
            let rest = &self.outgoing[self.sent..];
            let went = match &mut self.tls {
                None if rest.is_empty() => break,
                None => progress(self.socket.write(rest))?.inspect(|len| self.sent += len),
                Some(tls) => {
                    self.sent += tls.writer().write(rest)?;
                    if !tls.wants_write() {
                        break;
                    }
                    progress(tls.write_tls(&mut self.socket))?
                }
            };
            if went.is_none() {
                // A queue that never runs dry would otherwise grow for ever.
                if self.sent > self.outgoing.len() / 2 {
                    self.outgoing.drain(..std::mem::take(&mut self.sent));
                }
                return Ok(true);
            }
        }
        self.outgoing.drain(..std::mem::take(&mut self.sent));
        Ok(false)
    }

    /// Takes in what is there, and says whether there was any.
    fn receive(&mut self) -> io::Result<bool> {
        if self.unread.is_empty() || self.incoming.len() - self.unread.end < READ_BYTES / 4 {
            self.incoming.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            self.incoming.resize(self.incoming.len().max(self.unread.end + READ_BYTES), 0);
        }
        let room = &mut self.incoming[self.unread.end..];
        let arrived = match &mut self.tls {
            None => progress(self.socket.read(room))?,
            Some(tls) => loop {
                if let Some(len) = progress(tls.reader().read(room))? {
                    break Some(len);
                }
                match progress(tls.read_tls(&mut self.socket))? {
                    end @ (Some(0) | None) => break end,
                    Some(_) => tls.process_new_packets().map_err(io::Error::other)?,
                };
            },
        };
        self.unread.end += arrived.unwrap_or(0);
        if arrived == Some(0) { Err(closed()) } else { Ok(arrived.is_some()) }
    }

    /// Sends, and waits until more has arrived.
    pub(super) fn exchange(&mut self) -> io::Result<()> {
        loop {
            // A target that says why it hangs up is heard before the broken pipe is.
            let is_backed_up = self.send();
            if self.receive()? {
                return Ok(());
            }
            let wants_room =
                is_backed_up? || self.tls.as_ref().is_some_and(|tls| tls.wants_write());
            let events = if wants_room { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
            let left = self.deadline.map(|end| end.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            let mut wait = [PollFd::new(&self.socket.0, events)];
            if rustix::io::retry_on_intr(|| poll(&mut wait, left.as_ref()))? == 0 {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "the target does not answer"));
            }
        }
    }
}

impl Talk for Channel {
    fn say(&mut self, bytes: &[u8]) {
        self.outgoing.extend_from_slice(bytes);
    }

    fn hear(&mut self, len: usize) -> io::Result<Vec<u8>> {
        while self.unread.len() < len {
            self.exchange()?;
        }
        let bytes = self.incoming[self.unread.start..][..len].to_vec();
        self.consume(len);
        Ok(bytes)
    }
}

impl Drop for Channel {
    /// Sends any parting words. Nothing depends on their arrival.
    fn drop(&mut self) {
        let _ = self.send();
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            let _ = self.send();
        }
    }
}
