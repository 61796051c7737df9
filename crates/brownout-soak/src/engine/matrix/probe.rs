//! What a matrix test works with: sectors that it holds alone, and a way to send what may be refused.

use std::time::Duration;

use crate::Sectors;
use crate::engine::Step;
use crate::engine::lane::{Lane, Order};
use crate::engine::port::PREFILLS;
use crate::engine::stripes::Hold;
use crate::engine::table::Content;
use crate::engine::world::World;
use crate::message::Question;
use crate::target::{Answer, Breach, Buffer, Dialect, Op, Request};

/// How long a target that hung up on an invalid request has to take a new connection.
const COMEBACK: Duration = Duration::from_secs(5);

pub(super) struct Probe<'l, 'w> {
    pub(super) lane: &'l mut Lane<'w>,
    pub(super) world: &'w World<'w>,
    name: &'static str,
    tier: u8,
    /// How many came before this one.
    pub(super) pass: u64,
    held: Sectors,
    /// Whether the test should not be run again.
    pub(super) is_last: bool,
}

impl<'l, 'w> Probe<'l, 'w> {
    pub(super) fn new(lane: &'l mut Lane<'w>, name: &'static str, tier: u8, pass: u64) -> Self {
        Self { world: lane.world, lane, name, tier, pass, held: Sectors::default(), is_last: false }
    }

    /// Lets go of the sectors, and says whether the test should not be run again.
    pub(super) fn finish(self) -> bool {
        self.world.stripes.release(self.held, Hold::Alone);
        self.is_last
    }

    /// Waits to have the part of `sectors` that is in the range to itself, in place of what it had.
    pub(super) fn hold(&mut self, sectors: Sectors) -> Sectors {
        self.world.stripes.release(self.held, Hold::Alone);
        self.held = sectors.within(self.world.range.numbers());
        self.world.stripes.take_alone(self.held);
        self.held
    }

    /// Holds up to `count` sectors at the start of the range, and writes them anew.
    pub(super) fn fresh(&mut self, count: u64) -> Step<Sectors> {
        let window = self.hold(Sectors::new(self.world.range.first, count));
        self.lane.cover(Op::Write, window).map(|()| window)
    }

    /// Those of the lane that reach `sectors`, with what each adds to a pin's name.
    pub(super) fn dialects(&self, sectors: Sectors) -> Vec<(Dialect, String)> {
        let reaching = self
            .lane
            .dialects
            .iter()
            .filter(|dialect| dialect.reaches(sectors.first, sectors.count));
        reaching.map(|&dialect| (dialect, format!(".{}", dialect.name()))).collect()
    }

    pub(super) fn pin(&self, name: &str, answer: Answer) {
        // Under --reconnect, a lost connection may have nothing to do with the request.
        if answer != Answer::Broken || self.world.desk.plan.reach.reconnect.is_none() {
            self.world.desk.pin(name, answer);
        }
    }

    fn announce(&self, request: Request) {
        if self.pass == 0 && self.tier > 1 {
            let (test, command) = (self.name.to_owned(), request.to_string());
            self.world.desk.outlet.ask(Question::Risk { tier: self.tier, test, command });
        }
    }

    /// Says that something other than a request is about to be tried.
    pub(super) fn announce_other(&self, command: &str) {
        if self.pass == 0 {
            let (test, command) = (self.name.to_owned(), command.to_owned());
            self.world.desk.outlet.ask(Question::Risk { tier: self.tier, test, command });
        }
    }

    /// Sends `request`, whose buffer `prepare` fills. The target may hang up on an invalid one, if it can be opened again.
    pub(super) fn send_with(
        &mut self,
        request: Request,
        prepare: impl Fn(&mut [u8]),
    ) -> Step<(Buffer, Answer)> {
        self.announce(request);
        loop {
            let (buffer, answer) = self.lane.port.call_with(request, &prepare)?;
            match self.lane.port.breach() {
                None => return Ok((buffer, answer)),
                Some(Breach::Lost(_))
                    if self.tier > 1 && self.world.desk.plan.reach.reconnect.is_none() =>
                {
                    self.lane.reopen(COMEBACK, Some(request))?;
                }
                Some(_) => self.lane.reconnect(Some(request))?,
            }
            if self.tier > 1 {
                self.world.table.mark(self.held, Content::Unknown);
                self.is_last = true;
                return Ok((buffer, answer));
            }
        }
    }

    pub(super) fn send(&mut self, request: Request) -> Step<(Buffer, Answer)> {
        self.send_with(request, |bytes| {
            bytes.fill(if request.op == Op::Status { 0 } else { PREFILLS[0] })
        })
    }

    /// Performs `order`, which may be refused. The table follows whatever it does.
    pub(super) fn attempt(&mut self, order: Order) -> Step<Answer> {
        let request = Request {
            hint: order.hint,
            ..self.world.request(order.op, order.sectors, order.dialect)
        };
        self.announce(request);
        if self.tier == 1 {
            return self.lane.perform(Order { may_fail: true, ..order });
        }
        let answer = self.lane.try_once(Order { may_fail: true, ..order })?;
        if answer == Answer::Broken {
            match (self.lane.port.breach(), self.world.desk.plan.reach.reconnect) {
                (Some(Breach::Lost(_)), None) => self.lane.reopen(COMEBACK, Some(request))?,
                _ => self.lane.reconnect(Some(request))?,
            }
            self.world.table.mark(self.held, Content::Unknown);
            self.is_last = true;
        }
        self.lane.drain().map(|()| answer)
    }

    /// The bytes of `sectors` as they are now, if they can be read.
    pub(super) fn contents(&mut self, sectors: Sectors) -> Step<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        for part in sectors.chunks(self.world.shape.usual) {
            let request = self.world.request(Op::Read, part, self.lane.dialect(0, part));
            let read = self.lane.port.fetch(request, PREFILLS[0])?;
            self.lane.drain()?;
            let Some(buffer) = read else { return Ok(None) };
            bytes.extend_from_slice(buffer.bytes());
        }
        Ok(Some(bytes))
    }
}
