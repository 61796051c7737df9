//! One thread's requests: it launches orders, settles their answers against the table, and reconnects.

use std::time::Duration;

use brownout_base::{Check, Status};
use rustix::io::Errno;

use super::diagnosis::{Suspect, investigate};
use super::opening::{dialects, open};
use super::port::{PREFILLS, Port};
use super::stripes::Hold;
use super::table::Content;
use super::world::World;
use super::{Halt, Step};
use crate::ledger::Promise;
use crate::pattern::Origin;
use crate::target::{Answer, Breach, Buffer, Dialect, Hint, Job, Op, Purpose, Refusal, Request};
use crate::{Error, Sectors};

/// How long a server gets to finish the writes of a lost connection, before their sectors are written again.
const LINGER: Duration = Duration::from_secs(1);

/// How many connections in a row one request may be lost with. A target that always dies of it would hold the run for ever.
const MOST_LOSSES: u32 = 4;
/// A SCSI target pings a session that has been idle, and drops it if nobody answers.
const IDLE: Duration = Duration::from_secs(2);

/// A valid request, for sectors of the range.
#[derive(Clone, Copy, Debug)]
pub(super) struct Order {
    pub(super) op: Op,
    pub(super) sectors: Sectors,
    pub(super) dialect: Dialect,
    pub(super) hint: Hint,
    /// Of its buffer, past a page's start.
    pub(super) shift: usize,
    /// The locks that were taken for it, which are released when it is settled.
    pub(super) hold: Hold,
    /// Whether a refusal is the caller's to judge.
    pub(super) may_fail: bool,
    pub(super) is_aborted: bool,
}

impl Order {
    pub(super) fn new(op: Op, sectors: Sectors, dialect: Dialect) -> Self {
        Self {
            op,
            sectors,
            dialect,
            hint: Hint::None,
            shift: 0,
            hold: Hold::None,
            may_fail: false,
            is_aborted: false,
        }
    }
}

#[derive(Clone, Copy)]
struct Flight {
    order: Order,
    serial: u64,
    /// For a flush, what it covers.
    mark: u64,
}

pub(super) struct Lane<'w> {
    pub(super) world: &'w World<'w>,
    pub(super) port: Port,
    /// Those that it may use.
    pub(super) dialects: Vec<Dialect>,
    /// How many more failures it goes on after.
    pub(super) patience: u32,
    /// What it is doing, for findings.
    pub(super) activity: &'static str,
    flights: Vec<Option<Flight>>,
    /// The tags that are free, with their buffers.
    spare: Vec<(usize, Buffer)>,
    /// Wrong reads. Their stripes stay locked until they have been looked into.
    suspects: Vec<Suspect>,
    /// Orders that the link dropped. Their stripes stay locked too.
    dropped: Vec<Order>,
    last_answer: Answer,
    epoch: u64,
    pub(super) failures: u32,
}

impl<'w> Lane<'w> {
    pub(super) fn new(world: &'w World<'w>, mut port: Port, depth: usize) -> Self {
        port.writable = world.place(world.range);
        port.may_write_past_end = world.may_write_past_end();
        Self {
            dialects: dialects(world.desk, port.facts()),
            patience: 0,
            activity: "",
            flights: vec![None; depth],
            spare: (0..depth).map(|tag| (tag, Buffer::default())).collect(),
            suspects: Vec::new(),
            dropped: Vec::new(),
            last_answer: Answer::Broken,
            epoch: world.unflushed.epoch(),
            failures: 0,
            world,
            port,
        }
    }

    pub(super) fn depth(&self) -> usize {
        self.flights.len()
    }

    pub(super) fn has_room(&self) -> bool {
        !self.spare.is_empty()
    }

    /// A dialect for `sectors`: the one that `choice` picks, if it reaches them.
    pub(super) fn dialect(&self, choice: u64, sectors: Sectors) -> Dialect {
        let reaches = |dialect: &Dialect| dialect.reaches(sectors.first, sectors.count);
        let mut from_choice =
            self.dialects.iter().cycle().skip(choice as usize % self.dialects.len().max(1));
        from_choice
            .by_ref()
            .take(self.dialects.len())
            .copied()
            .find(reaches)
            .unwrap_or(self.port.facts().dialects[0])
    }

    /// Sends `order`. There must be room.
    pub(super) fn launch(&mut self, order: Order) -> Step {
        let (world, (tag, mut buffer)) = (self.world, self.spare.pop().ok_or(Halt::Failed)?);
        let request =
            Request { hint: order.hint, ..world.request(order.op, order.sectors, order.dialect) };
        let serial = world.desk.journals.next_serial();
        buffer.shape(request.buffer_len(), order.shift);
        match order.op {
            Op::Write => {
                let origin = Origin { serial, lane: self.port.lane, sectors: order.sectors };
                world.stamp(buffer.bytes_mut(), origin);
            }
            Op::Read => buffer.bytes_mut().fill(PREFILLS[0]),
            _ => buffer.bytes_mut().fill(0),
        }
        let mark = if order.op == Op::Flush && world.tracks_flushes() {
            world.unflushed.mark()
        } else {
            0
        };
        self.flights[tag] = Some(Flight { order, serial, mark });
        self.port.submit(Job { tag, request, buffer }, serial)?;
        if order.is_aborted {
            self.port.abort(tag);
        }
        Ok(())
    }

    /// Waits for one answer and settles it. Says whether anything was in flight.
    pub(super) fn step(&mut self) -> Step<bool> {
        let Some((mut job, answer)) = self.port.reap() else { return Ok(false) };
        let Some(flight) = self.flights[job.tag].take() else { return Ok(true) };
        let (world, order, waiting) =
            (self.world, flight.order, self.suspects.len() + self.dropped.len());
        let is_whole = answer == Answer::Done(job.request.len.into())
            || matches!((order.op, answer), (Op::Geometry, Answer::Done(_)));
        let settled = if is_whole {
            self.succeeded(flight, &mut job, answer);
            Ok(())
        } else {
            if order.op.alters() {
                world.table.mark(order.sectors, Content::Unknown);
            }
            self.failed(order, job.request, answer)
        };
        if self.suspects.len() + self.dropped.len() == waiting {
            world.stripes.release(order.sectors, order.hold);
        }
        self.last_answer = answer;
        self.spare.push((job.tag, job.buffer));
        settled.map(|()| true)
    }

    fn succeeded(&mut self, Flight { order, serial, mark }: Flight, job: &mut Job, answer: Answer) {
        let (world, sectors) = (self.world, order.sectors);
        match order.op {
            Op::Read => match world.verify(job.buffer.bytes(), sectors.first) {
                Ok(bytes) => self.port.count_verified(bytes),
                Err((sector, expected)) => {
                    let bytes = std::mem::take(&mut job.buffer);
                    self.suspects.push(Suspect { order, serial, bytes, sector, expected });
                }
            },
            Op::Flush if world.tracks_flushes() => world.promise(world.unflushed.flushed(mark)),
            Op::Zero => world.table.mark(sectors, Content::Zero),
            Op::Discard => world
                .table
                .mark(sectors, if world.facts.is_file { Content::Zero } else { Content::Unknown }),
            Op::Status => self.check_status(sectors, job.buffer.bytes()),
            Op::Geometry if answer != Answer::Done(world.facts.size_bytes) => {
                let now = if let Answer::Done(bytes) = answer { bytes } else { 0 };
                let message =
                    format!("the target's size was {} bytes, and is {now}", world.facts.size_bytes);
                self.report(
                    Check::new("target/geometry-stable", Status::Fail, message),
                    Sectors::default(),
                );
            }
            _ => {}
        }
        if order.op.alters() {
            world.changed(self.epoch, Promise { serial, sectors }, order.hint);
        }
    }

    fn check_status(&mut self, sectors: Sectors, units: &[u8]) {
        let world = self.world;
        let holds_data = |sector: u64| {
            matches!(world.table.expected(sector).content, Content::Written | Content::Rewritten)
                && world.unflushed.doubted(sector).is_none()
        };
        let mut claims = units.chunks(world.sector_bytes() / 512).zip(sectors.numbers());
        if let Some((_, sector)) =
            claims.find(|&(units, sector)| units.contains(&1) && holds_data(sector))
        {
            let message =
                format!("the block status calls sector {sector} zero, and data was written there");
            let cause = "a wrong allocation map, so that a copy which skips holes loses data; or a lost write";
            self.report(
                Check::new("data/status", Status::Fail, message).note("likely cause", cause),
                Sectors::new(sector, 1),
            );
        }
    }

    fn failed(&mut self, order: Order, request: Request, answer: Answer) -> Step {
        let is_full = |refusal: Refusal| {
            self.world.facts.is_file && (refusal.is(Errno::NOSPC) || refusal.is(Errno::DQUOT))
        };
        let (id, message) = match answer {
            Answer::Broken => {
                self.dropped.push(order);
                return Ok(());
            }
            Answer::Aborted => return Ok(()),
            Answer::Refused(refusal) if is_full(refusal) => return Err(Error::Full.into()),
            _ if order.may_fail => return Ok(()),
            Answer::Refused(refusal) => {
                match self.world.desk.effects().expects(order.op, refusal) {
                    Some(_) => return Ok(()),
                    None => (
                        format!("request/{}-error", order.op.name()),
                        format!("the {request} failed with {refusal}"),
                    ),
                }
            }
            // A full filesystem cuts a write short before it refuses one.
            Answer::Done(_)
                if self.world.facts.is_file
                    && order.op == Op::Write
                    && self.is_out_of_room(request) =>
            {
                return Err(Error::Full.into());
            }
            Answer::Done(bytes) => {
                ("request/short-transfer".to_owned(), format!("the {request} moved {bytes} bytes"))
            }
        };
        self.report(Check::new(id, Status::Fail, message), order.sectors);
        Ok(())
    }

    fn is_out_of_room(&self, request: Request) -> bool {
        let crate::Address::Local(path) = &self.world.desk.plan.reach.address else { return false };
        let room = rustix::fs::statvfs(std::path::Path::new(path));
        room.is_ok_and(|room| {
            room.f_blocks > 0 && room.f_bavail * room.f_frsize < u64::from(request.len) + (1 << 20)
        })
    }

    /// Reports a finding about `sectors`, and counts it against the lane's patience.
    pub(super) fn report(&mut self, check: Check, sectors: Sectors) {
        let place = Some(self.world.place(sectors)).filter(|place| !place.is_empty());
        self.failures +=
            u32::from(self.world.desk.find(check.note("seen in", self.activity), place));
    }

    fn has_stopped(&self) -> bool {
        self.failures > self.patience || self.world.desk.must_stop()
    }

    /// Deals with whatever keeps it from launching more.
    #[inline]
    pub(super) fn tend(&mut self) -> Step {
        let is_stale = self.epoch != self.world.unflushed.epoch();
        if self.suspects.is_empty() && self.dropped.is_empty() && !is_stale && !self.has_stopped() {
            Ok(())
        } else {
            self.drain()
        }
    }

    /// Returns when nothing is in flight, and no stripe is held.
    pub(super) fn drain(&mut self) -> Step {
        let drained = self.settle_all();
        for order in
            self.dropped.drain(..).chain(self.suspects.drain(..).map(|suspect| suspect.order))
        {
            self.world.stripes.release(order.sectors, order.hold);
        }
        drained.and(if self.has_stopped() { Err(Halt::Failed) } else { Ok(()) })
    }

    fn settle_all(&mut self) -> Step {
        let mut losses = 0;
        loop {
            while self.step()? {}
            while !self.suspects.is_empty() {
                let suspect = self.suspects.remove(0);
                let looked = investigate(self, &suspect);
                self.world.stripes.release(suspect.order.sectors, suspect.order.hold);
                looked?;
            }
            if self.port.breach().is_none() && self.epoch == self.world.unflushed.epoch() {
                return Ok(());
            }
            let during = self
                .dropped
                .first()
                .map(|order| self.world.request(order.op, order.sectors, order.dialect));
            losses += u32::from(during.is_some());
            self.reconnect(during, losses)?;
            std::mem::take(&mut self.dropped)
                .into_iter()
                .try_for_each(|order| self.launch(order))?;
        }
    }

    /// Replaces a link that is lost, or older than the loss of another, if the user allows that.
    /// `during` has been lost `losses` times.
    pub(super) fn reconnect(&mut self, during: Option<Request>, losses: u32) -> Step {
        let (world, desk) = (self.world, self.world.desk);
        let patience = desk.plan.reach.reconnect.filter(|_| {
            losses < MOST_LOSSES && !matches!(self.port.breach(), Some(Breach::Violation(_)))
        });
        let Some(patience) = patience else { return Err(self.port.report_breach(during)) };
        if world.unflushed.disconnected(self.epoch) {
            desk.note(
                "reconnecting",
                self.port.breach().map(Breach::to_string).unwrap_or_default(),
            );
            desk.count("reconnections_count", 1);
        }
        std::thread::sleep(LINGER);
        self.epoch = world.unflushed.epoch();
        self.reopen(patience, during)
    }

    /// Replaces a SCSI link that has been idle, since nobody was there to answer for it.
    pub(super) fn wake(&mut self) -> Step {
        let is_idle = self.world.desk.journals.now() - self.port.last_used > IDLE;
        if is_idle && self.world.facts.is_scsi() {
            self.reopen(Duration::ZERO, None)
        } else {
            Ok(())
        }
    }

    /// Makes a new link to what must be the same target.
    pub(super) fn reopen(&mut self, patience: Duration, during: Option<Request>) -> Step {
        let (world, purpose) = (self.world, Purpose::Lane(self.port.lane.into()));
        let trouble = match open(world.desk, world.target, purpose, self.depth(), patience) {
            Ok(link) if link.facts().has_geometry_of(&world.facts) => {
                self.port.relink(link);
                return Ok(());
            }
            Ok(link) => format!(
                "it came back with {} sectors of {} bytes",
                link.facts().sectors(),
                link.facts().sector_bytes
            ),
            Err(error) => format!("it did not come back in {patience:?}: {error}"),
        };
        let check =
            Check::new("target/lost", Status::Fail, format!("the target has gone, and {trouble}"));
        world.desk.find(
            check
                .note("during", during.map(|request| format!("the {request}")).unwrap_or_default()),
            None,
        );
        Err(Halt::Failed)
    }

    /// Makes one request while no other is in flight, and returns its answer.
    pub(super) fn perform(&mut self, order: Order) -> Step<Answer> {
        self.launch(order)?;
        self.drain().map(|()| self.last_answer)
    }

    /// As `perform`, but a link that breaks is left to the caller.
    pub(super) fn try_once(&mut self, order: Order) -> Step<Answer> {
        self.launch(order)?;
        self.step()?;
        self.dropped.clear();
        Ok(self.last_answer)
    }

    /// Sends a valid request of which the table knows nothing, and again if the link is lost and may be replaced.
    pub(super) fn insist(
        &mut self,
        request: Request,
        prepare: impl Fn(&mut [u8]),
    ) -> Step<(Buffer, Answer)> {
        let mut losses = 0;
        loop {
            let ended = self.port.call_with(request, &prepare)?;
            if self.port.breach().is_none() {
                return Ok(ended);
            }
            losses += 1;
            self.reconnect(Some(request), losses)?;
        }
    }

    /// The bytes of `sectors`, in the range or not, whatever they are. A read that fails is reported.
    pub(super) fn contents(&mut self, sectors: Sectors) -> Step<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        for part in sectors.chunks(self.world.shape.usual) {
            let order = Order::new(Op::Read, part, self.dialect(0, part));
            let request = self.world.request(Op::Read, part, order.dialect);
            let (buffer, answer) = self.insist(request, |bytes| bytes.fill(PREFILLS[0]))?;
            if answer != Answer::Done(request.len.into()) {
                return self
                    .failed(order, request, answer)
                    .and_then(|()| self.drain())
                    .map(|()| None);
            }
            bytes.extend_from_slice(buffer.bytes());
        }
        self.drain().map(|()| Some(bytes))
    }

    /// Writes or verifies `sectors`, which the caller holds, a request at a time.
    pub(super) fn cover(&mut self, op: Op, sectors: Sectors) -> Step {
        let mut parts = sectors.chunks(self.world.shape.usual);
        parts.try_for_each(|part| {
            self.perform(Order::new(op, part, self.dialect(0, part))).map(drop)
        })
    }

    /// Flushes, if the target can.
    pub(super) fn flush(&mut self) -> Step {
        let order = Order::new(Op::Flush, Sectors::default(), self.dialect(0, Sectors::default()));
        if self.world.works(crate::target::Feature::Flush) {
            self.perform(order).map(drop)
        } else {
            Ok(())
        }
    }

    /// Gives back the memory of requests that were larger than the traffic's.
    pub(super) fn shed_buffers(&mut self) {
        self.spare.iter_mut().for_each(|(_, buffer)| *buffer = Buffer::default());
    }
}
