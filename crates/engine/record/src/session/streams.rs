//! What a session's programs print. It is read as it comes, or they would block.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use brownout_process::Output;
use rustix::event::{PollFd, PollFlags, poll};

use crate::RecordError;

const MOST_ACK_BYTES: usize = 64 << 20;
/// More than a pipe holds, and a bound on the time given to one that never runs dry.
const MOST_AT_ONCE: u64 = 2 << 20;

struct Stream<T> {
    file: File,
    read: Mutex<T>,
}

impl<T: Write + Default> Stream<T> {
    fn new(source: impl Into<OwnedFd>) -> io::Result<Self> {
        let file = File::from(source.into());
        rustix::io::ioctl_fionbio(&file, true)?;
        Ok(Self { file, read: Mutex::default() })
    }

    /// Takes what has arrived. Returns all so far, and whether more may come.
    fn drain(&self) -> (MutexGuard<'_, T>, bool) {
        let mut read = self.read.lock().unwrap_or_else(PoisonError::into_inner);
        // A terminal with no writer gives an error where a pipe gives an end. Were acknowledgements
        // lost to any other, the recording would notice that fewer arrived than were written.
        let open = io::copy(&mut (&self.file).take(MOST_AT_ONCE), &mut *read).map_or_else(
            |error| error.kind() == io::ErrorKind::WouldBlock,
            |len| len == MOST_AT_ONCE,
        );
        (read, open)
    }
}

pub(super) struct Streams {
    acks: Option<Stream<Vec<u8>>>,
    outputs: Vec<Stream<Output>>,
}

impl Streams {
    pub(super) fn new(acks: Option<File>, outputs: Vec<PipeReader>) -> io::Result<Self> {
        Ok(Self {
            acks: acks.map(Stream::new).transpose()?,
            outputs: outputs.into_iter().map(Stream::new).collect::<io::Result<_>>()?,
        })
    }

    pub(super) fn output(&self, program: usize) -> String {
        self.outputs[program].drain().0.text()
    }

    pub(super) fn acks(&self) -> Result<Vec<u8>, RecordError> {
        self.acks
            .as_ref()
            .map_or(Ok(Vec::new()), |acks| within_limit(std::mem::take(&mut *acks.drain().0)))
    }

    /// Reads until `done` is closed. A stranger that was handed a descriptor could hold any other
    /// open for ever.
    pub(super) fn attend(&self, done: &PipeReader) -> Result<(), RecordError> {
        let (mut acks, mut outputs): (_, Vec<&Stream<Output>>) =
            (self.acks.as_ref(), self.outputs.iter().collect());
        loop {
            let files =
                acks.iter().map(|acks| &acks.file).chain(outputs.iter().map(|output| &output.file));
            let mut waits = vec![PollFd::new(done, PollFlags::IN)];
            waits.extend(files.map(|file| PollFd::new(file, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut waits, None)).map_err(io::Error::from)?;
            let mut ready = waits.iter().map(|wait| !wait.revents().is_empty());
            if ready.next() == Some(true) {
                return Ok(());
            }
            if let Some(stream) = acks.filter(|_| ready.next() == Some(true)) {
                let (read, open) = stream.drain();
                within_limit(&*read)?;
                acks = open.then_some(stream);
            }
            let ready: Vec<bool> = ready.collect();
            let mut ready = ready.into_iter();
            outputs.retain(|output| ready.next() != Some(true) || output.drain().1);
        }
    }
}

fn within_limit<T: AsRef<[u8]>>(acks: T) -> Result<T, RecordError> {
    if acks.as_ref().len() > MOST_ACK_BYTES {
        Err(RecordError::Limit("64 MiB on stdout"))
    } else {
        Ok(acks)
    }
}
