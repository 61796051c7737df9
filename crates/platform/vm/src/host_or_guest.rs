//! The transport to a child process that runs either on this machine or in a guest.

use std::io;
use std::time::Duration;

use brownout_process::{LocalProcess, PollResult, Transport};

use crate::{Error, KernelReport, Vm};

/// The connection to a brownout child process, wherever it runs.
pub enum HostOrGuest<'g> {
    /// The child runs on this machine.
    Host(LocalProcess),
    /// The child runs in this VM.
    Guest(Box<Vm<'g>>),
}

impl<'g> HostOrGuest<'g> {
    /// Starts the hidden command `job`, in `vm` if there is one. The child counts as hung once it
    /// has been silent for `timeout`.
    pub fn spawn(vm: Option<Vm<'g>>, job: &str, timeout: Duration) -> io::Result<Self> {
        let Some(mut vm) = vm else {
            return LocalProcess::spawn(job, Some(timeout)).map(Self::Host);
        };
        vm.spawn_brownout(vec![job.to_owned()], Vec::new(), timeout);
        Ok(Self::Guest(Box::new(vm)))
    }

    /// The VM, if the child runs in one.
    pub fn vm(&mut self) -> Option<&mut Vm<'g>> {
        if let Self::Guest(vm) = self { Some(vm) } else { None }
    }

    /// See [`Vm::wait_for_reports`]. A child on the host has none.
    pub fn wait_for_reports(&mut self) -> Result<Vec<KernelReport>, Error> {
        self.vm().map_or(Ok(Vec::new()), Vm::wait_for_reports)
    }
}

impl Transport for HostOrGuest<'_> {
    type Error = Error;

    fn send_line(&mut self, line: &str) {
        match self {
            Self::Host(process) => process.send_line(line),
            Self::Guest(vm) => vm.send_line(line),
        }
    }

    fn poll_line(&mut self) -> Result<PollResult, Error> {
        match self {
            Self::Host(process) => Ok(process.poll_line()?),
            Self::Guest(vm) => vm.poll_line(),
        }
    }
}
