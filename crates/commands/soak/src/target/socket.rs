//! The socket to a network target, with or without TLS.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustls::ClientConnection;

use super::address::SocketEndpoint;

/// How long an NBD handshake or an iSCSI login may take.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
const READ_BYTES: usize = 256 << 10;

/// A socket whose reads and writes never block.
struct NonBlockingSocket(OwnedFd);

impl Read for NonBlockingSocket {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(recv(&self.0, bytes, RecvFlags::DONTWAIT)?.0)
    }
}

impl Write for NonBlockingSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(&self.0, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A byte stream for handshakes, in which each side waits for the other. Tests replace it with
/// canned replies.
pub(super) trait HandshakeStream {
    /// Queues `bytes`, to be sent by the next `read_exact`.
    fn write(&mut self, bytes: &[u8]);

    /// Sends the queued bytes, and waits for exactly `len` bytes to arrive.
    fn read_exact(&mut self, len: usize) -> io::Result<Vec<u8>>;
}

/// A buffered connection to a network target. It keeps reading while it writes, so that full socket
/// buffers cannot deadlock the two sides.
pub(super) struct SocketStream {
    socket: NonBlockingSocket,
    tls: Option<ClientConnection>,
    /// When a wait fails with a timeout. With `None`, only the engine's watchdog ends a wait.
    pub(super) deadline: Option<Instant>,
    /// Output buffer. The bytes from index `sent` onwards have not been sent yet.
    pub(super) outgoing: Vec<u8>,
    sent: usize,
    incoming: Vec<u8>,
    /// The part of `incoming` that has arrived and has not been consumed.
    unread: std::ops::Range<usize>,
}

/// Converts a `WouldBlock` error to `None`.
fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}

impl SocketStream {
    /// Connects to `endpoint`, and sets the deadline to `timeout` from now for the handshake.
    pub(super) fn connect(endpoint: &SocketEndpoint, timeout: Duration) -> io::Result<Self> {
        let socket: OwnedFd = match endpoint {
            SocketEndpoint::Unix(name) => {
                let address = match name.as_bytes() {
                    [0, name @ ..] => SocketAddr::from_abstract_name(name)?,
                    _ => SocketAddr::from_pathname(name)?,
                };
                UnixStream::connect_addr(&address)?.into()
            }
            SocketEndpoint::Tcp(host, port) => {
                let mut stream = Err(io::Error::other("the host has no address"));
                for address in brownout_sys::resolve_host(host, *port)? {
                    stream = stream.or_else(|_| TcpStream::connect_timeout(&address, timeout));
                }
                let stream = stream?;
                stream.set_nodelay(true)?;
                stream.into()
            }
        };
        Ok(Self {
            socket: NonBlockingSocket(socket),
            tls: None,
            deadline: Some(Instant::now() + timeout),
            outgoing: Vec::new(),
            sent: 0,
            incoming: vec![0; READ_BYTES],
            unread: 0..0,
        })
    }

    /// Encrypts all further traffic with `tls`.
    pub(super) fn start_tls(&mut self, tls: ClientConnection) -> io::Result<()> {
        self.tls = Some(tls);
        if self.unread.is_empty() {
            Ok(())
        } else {
            Err(io::Error::other("the server sent plain text after it had agreed to TLS"))
        }
    }

    /// The unread input, and the output buffer.
    pub(super) fn buffers(&mut self) -> (&[u8], &mut Vec<u8>) {
        (&self.incoming[self.unread.clone()], &mut self.outgoing)
    }

    pub(super) fn consume(&mut self, len: usize) {
        self.unread.start += len;
    }

    /// Sends as much as the socket accepts. Returns whether output is still waiting for room.
    pub(super) fn send(&mut self) -> io::Result<bool> {
        loop {
            let rest = &self.outgoing[self.sent..];
            let written = match &mut self.tls {
                None if rest.is_empty() => break,
                None => {
                    let written = unless_blocked(self.socket.write(rest))?;
                    self.sent += written.unwrap_or(0);
                    written
                }
                Some(tls) => {
                    self.sent += tls.writer().write(rest)?;
                    if !tls.wants_write() {
                        break;
                    }
                    unless_blocked(tls.write_tls(&mut self.socket))?
                }
            };
            if written.is_none() {
                // Drop the sent bytes, or a buffer that never empties would grow without limit.
                if self.sent > self.outgoing.len() / 2 {
                    self.outgoing.drain(..std::mem::take(&mut self.sent));
                }
                return Ok(true);
            }
        }
        self.outgoing.drain(..std::mem::take(&mut self.sent));
        Ok(false)
    }

    /// Reads what has arrived, without waiting. Returns whether there was anything.
    fn receive(&mut self) -> io::Result<bool> {
        if self.unread.is_empty() || self.incoming.len() - self.unread.end < READ_BYTES / 4 {
            self.incoming.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            self.incoming.resize(self.incoming.len().max(self.unread.end + READ_BYTES), 0);
        }
        let room = &mut self.incoming[self.unread.end..];
        let arrived = match &mut self.tls {
            None => unless_blocked(self.socket.read(room))?,
            Some(tls) => loop {
                if let Some(len) = unless_blocked(tls.reader().read(room))? {
                    break Some(len);
                }
                match unless_blocked(tls.read_tls(&mut self.socket))? {
                    end @ (Some(0) | None) => break end,
                    Some(_) => tls.process_new_packets().map_err(io::Error::other)?,
                };
            },
        };
        self.unread.end += arrived.unwrap_or(0);
        if arrived == Some(0) {
            let cause = "the target closed the connection";
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, cause));
        }
        Ok(arrived.is_some())
    }

    /// Sends pending output, and waits until more input has arrived.
    pub(super) fn exchange(&mut self) -> io::Result<()> {
        loop {
            // Read before returning a send error: the target may have said why it disconnected.
            let is_backed_up = self.send();
            if self.receive()? {
                return Ok(());
            }
            let wants_write =
                is_backed_up? || self.tls.as_ref().is_some_and(|tls| tls.wants_write());
            let events = if wants_write { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
            let left = self.deadline.map(|end| end.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            let mut wait = [PollFd::new(&self.socket.0, events)];
            if rustix::io::retry_on_intr(|| poll(&mut wait, left.as_ref()))? == 0 {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "the target does not answer"));
            }
        }
    }
}

impl HandshakeStream for SocketStream {
    fn write(&mut self, bytes: &[u8]) {
        self.outgoing.extend_from_slice(bytes);
    }

    fn read_exact(&mut self, len: usize) -> io::Result<Vec<u8>> {
        while self.unread.len() < len {
            self.exchange()?;
        }
        let bytes = self.incoming[self.unread.start..][..len].to_vec();
        self.consume(len);
        Ok(bytes)
    }
}

impl Drop for SocketStream {
    /// Tries to send any final messages, such as a logout. Errors are ignored.
    fn drop(&mut self) {
        let _ = self.send();
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            let _ = self.send();
        }
    }
}
