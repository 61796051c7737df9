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
        self.renew(Sectors::new(self.world.range.first, count))
    }

    /// The same for the part of `sectors` that is in the range.
    pub(super) fn renew(&mut self, sectors: Sectors) -> Step<Sectors> {
        let window = self.hold(sectors);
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

    /// Readies the target, and the user, for an invalid request that is sent for the first time.
    fn announce(&mut self, request: Request) -> Step {
        // A server may hang up on it, and then drop what it has not flushed.
        if self.pass == 0 && self.world.facts.is_remote() {
            self.lane.flush()?;
        }
        self.announce_other(&request.to_string());
        Ok(())
    }

    /// Opens the target again if it has hung up on the invalid `request`, which it gave `answer`.
    fn recover(&mut self, request: Request, answer: Answer) -> Step {
        let world = self.world;
        // One that answers first and hangs up then would seem to do so on the next valid request.
        if matches!(answer, Answer::Refused(_)) && world.facts.is_remote() {
            let first = Sectors::new(world.range.first, 1);
            self.lane.port.call(world.request(Op::Read, first, self.lane.dialect(0, first)))?;
        }
        match (self.lane.port.breach(), world.desk.plan.reach.reconnect) {
            (None, _) => return Ok(()),
            (Some(Breach::Lost(_)), None) => self.lane.reopen(COMEBACK, Some(request))?,
            _ => self.lane.reconnect(Some(request), 1)?,
        }
        world.table.mark(self.held, Content::Unknown);
        self.is_last = true;
        Ok(())
    }

    /// Says what is about to be tried, if that is for the first time.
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
        if self.tier == 1 {
            return self.lane.insist(request, prepare);
        }
        self.announce(request)?;
        let (buffer, answer) = self.lane.port.call_with(request, prepare)?;
        self.recover(request, answer).map(|()| (buffer, answer))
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
        if self.tier == 1 {
            return self.lane.perform(Order { may_fail: true, ..order });
        }
        self.announce(request)?;
        let answer = self.lane.try_once(Order { may_fail: true, ..order })?;
        self.recover(request, answer)?;
        self.lane.drain().map(|()| answer)
    }
}
