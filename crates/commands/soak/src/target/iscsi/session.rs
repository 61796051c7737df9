//! The full feature phase: commands, their data, their status, and aborting them.

use std::collections::VecDeque;
use std::io;

use super::login::Terms;
use super::pdu::{FINAL, HEADER_BYTES, Header, IMMEDIATE, NO_TAG, at, precedes};
use crate::target::scsi::{self, Cdb, Sense};
use crate::target::wire::{Coverage, Ended, Protocol};
use crate::target::{Answer, Breach, Dialect, Hint, Job, Op, Refusal, violation};

const NOP_OUT: u8 = 0x00;
const COMMAND: u8 = 0x01;
const MANAGEMENT: u8 = 0x02;
const DATA_OUT: u8 = 0x05;
const LOGOUT: u8 = 0x06;
const NOP_IN: u8 = 0x20;
const RESPONSE: u8 = 0x21;
const MANAGEMENT_RESPONSE: u8 = 0x22;
const DATA_IN: u8 = 0x25;
const R2T: u8 = 0x31;
const ASYNC: u8 = 0x32;
const REJECT: u8 = 0x3f;

const READS: u8 = 0x40;
const WRITES: u8 = 0x20;
const SIMPLE_TASK: u8 = 0x01;
const ABORT_TASK: u8 = 0x01;
const HAS_STATUS: u8 = 0x01;
const UNDERFLOW: u8 = 0x02;
const OVERFLOW: u8 = 0x04;

/// A task tag is a count above a slot's number. That of an abort has the top bit too.
const SLOT_BITS: u32 = 16;
const ABORT_BIT: u32 = 1 << 31;

#[derive(Default)]
struct Slot {
    job: Option<Job>,
    /// The task's tag and its CmdSN, once it has been sent.
    sent: Option<(u32, u32)>,
    cdb: Option<Cdb>,
    /// What goes out, for a command whose data is not the job's.
    parameters: Vec<u8>,
    arrived: Coverage,
    data_sn: u32,
}

impl Slot {
    fn outgoing(&self) -> &[u8] {
        match &self.job {
            Some(job) if job.request.op == Op::Write => job.buffer.bytes(),
            _ => &self.parameters,
        }
    }

    fn incoming_len(&self) -> u32 {
        let reads = |job: &&Job| matches!(job.request.op, Op::Read | Op::Scsi(_) | Op::Geometry);
        self.job.as_ref().filter(reads).map_or(0, |job| job.buffer.bytes().len() as u32)
    }
}

pub(super) struct Session {
    terms: Terms,
    lun: [u8; 8],
    pub(super) sector_bytes: u32,
    /// Whether READ CAPACITY (16) is there to ask for the size.
    pub(super) has_long_capacity: bool,
    slots: Vec<Slot>,
    /// Slots that wait for the target's command window to open.
    waiting: VecDeque<usize>,
    tasks: u32,
    /// The last task that was to be aborted, and whether the target has yet to answer that.
    aborted: Option<u32>,
    is_aborting: bool,
    /// Its job, if that ended first. It is kept, so that the watchdog sees an abort that is never answered.
    held: Option<(Job, Answer)>,
}

impl Session {
    pub(super) fn new(terms: Terms, lun: u16, depth: usize) -> Self {
        // Peripheral addressing, and flat addressing for what does not fit it.
        let lun = u64::from(if lun < 256 { lun } else { lun | 0x4000 }) << 48;
        Self {
            terms,
            lun: lun.to_be_bytes(),
            sector_bytes: 512,
            has_long_capacity: true,
            slots: (0..depth).map(|_| Slot::default()).collect(),
            waiting: VecDeque::new(),
            tasks: 0,
            aborted: None,
            is_aborting: false,
            held: None,
        }
    }

    fn header(&self, opcode: u8, flags: u8, lun: [u8; 8], task: u32, third: u32) -> Header {
        let numbers = [(at::CMD_SN, self.terms.cmd_sn), (at::EXP_STAT_SN, self.terms.exp_stat_sn)];
        Header::new(
            opcode,
            flags,
            lun,
            &[(at::TASK, task), (at::TRANSFER, third), numbers[0], numbers[1]],
        )
    }

    fn dispatch(&mut self, out: &mut Vec<u8>) {
        while !precedes(self.terms.max_cmd_sn, self.terms.cmd_sn) {
            let Some(index) = self.waiting.pop_front() else { return };
            self.tasks = (self.tasks + 1) % (ABORT_BIT >> SLOT_BITS);
            let (task, slot) = (self.tasks << SLOT_BITS | index as u32, &self.slots[index]);
            let (data, incoming) = (slot.outgoing(), slot.incoming_len());
            let direction =
                if incoming > 0 { READS } else { 0 } | if data.is_empty() { 0 } else { WRITES };
            let flags = FINAL | SIMPLE_TASK | direction;
            let mut header =
                self.header(COMMAND, flags, self.lun, task, incoming + data.len() as u32);
            header.0[32..].copy_from_slice(&slot.cdb.unwrap_or(Cdb::RESERVED).0);
            header.put(&data[..data.len().min(self.terms.immediate_bytes)], out);
            let slot = &mut self.slots[index];
            (slot.sent, slot.data_sn) = (Some((task, self.terms.cmd_sn)), 0);
            // Tags come round again.
            self.aborted.take_if(|aborted| *aborted == task && !self.is_aborting);
            slot.arrived.clear();
            self.terms.cmd_sn = self.terms.cmd_sn.wrapping_add(1);
        }
    }

    fn find(&self, task: u32) -> Option<usize> {
        let index = (task % (1 << SLOT_BITS)) as usize;
        (self.slots.get(index)?.sent?.0 == task).then_some(index)
    }

    fn named(&self, header: &Header) -> Result<usize, Breach> {
        let task = header.word(at::TASK);
        self.find(task).map_or_else(
            || {
                violation(format!(
                    "a message with opcode {:#04x} is for the task {task:#x}, which has ended, was aborted or never began",
                    header.opcode()
                ))
            },
            Ok,
        )
    }

    fn end(&mut self, index: usize, answer: Answer, ended: &mut Ended) {
        let task = self.slots[index].sent.take().map(|(task, _)| task);
        let over = self.slots[index].job.take().map(|job| (job, answer));
        if self.is_aborting && task == self.aborted && self.held.is_none() {
            self.held = over;
        } else {
            ended.extend(over);
        }
    }

    fn count_status(&mut self, header: &Header) {
        let next = header.word(at::STAT_SN).wrapping_add(1);
        if precedes(self.terms.exp_stat_sn, next) {
            self.terms.exp_stat_sn = next;
        }
    }

    fn data_in(&mut self, header: &Header, data: &[u8], ended: &mut Ended) -> Result<(), Breach> {
        let index = self.named(header)?;
        let slot = &mut self.slots[index];
        let (offset, whole) = (u64::from(header.word(at::OFFSET)), slot.incoming_len());
        if header.word(at::DATA_SN) != slot.data_sn
            || (offset != slot.arrived.bytes && !data.is_empty())
        {
            return violation("Data-In is out of order, though order was agreed");
        }
        slot.data_sn += 1;
        let part = slot.arrived.add(slot.arrived.bytes, data.len() as u64, whole)?;
        if let Some(job) = &mut slot.job {
            job.buffer.bytes_mut()[part].copy_from_slice(data);
        }
        if header.flags() & HAS_STATUS == 0 { Ok(()) } else { self.status(header, &[], ended) }
    }

    fn data_out(&mut self, header: &Header, out: &mut Vec<u8>) -> Result<(), Breach> {
        let (offset, len) =
            (header.word(at::OFFSET) as usize, header.word(at::DESIRED_LENGTH) as usize);
        let wanted = self.slots[self.named(header)?].outgoing().get(offset..offset + len);
        let Some(wanted) = wanted.filter(|wanted| !wanted.is_empty()) else {
            return violation(format!(
                "an R2T asks for {len} bytes at {offset}, which the command does not have"
            ));
        };
        for (number, piece) in wanted.chunks(self.terms.segment_bytes).enumerate() {
            let done = number * self.terms.segment_bytes;
            let words = [
                (at::TASK, header.word(at::TASK)),
                (at::TRANSFER, header.word(at::TRANSFER)),
                (at::EXP_STAT_SN, self.terms.exp_stat_sn),
                (at::DATA_SN, number as u32),
                (at::OFFSET, (offset + done) as u32),
            ];
            let flags = if done + piece.len() == len { FINAL } else { 0 };
            Header::new(DATA_OUT, flags, header.address(), &words).put(piece, out);
        }
        Ok(())
    }

    fn status(&mut self, header: &Header, data: &[u8], ended: &mut Ended) -> Result<(), Breach> {
        self.count_status(header);
        let index = self.named(header)?;
        let slot = &self.slots[index];
        let Some(request) = slot.job.as_ref().map(|job| job.request) else { return Ok(()) };
        let sense = Sense::parse(data.get(2..).unwrap_or_default());
        let is_news =
            sense.is_attention() && !sense.is_medium_change() && !matches!(request.op, Op::Scsi(_));
        let is_aborted = self.aborted == Some(header.word(at::TASK));
        let answer = match (header.0[2], header.0[3]) {
            (code @ 1.., _) => Answer::Refused(Refusal::Transport(code.into())),
            (_, scsi::GOOD) => self.success(header, slot)?,
            (_, scsi::CHECK_CONDITION) if sense.is_recovered() => self.success(header, slot)?,
            (_, scsi::TASK_ABORTED) if is_aborted => Answer::Aborted,
            (_, scsi::CHECK_CONDITION) if is_aborted && sense.is_aborted() => Answer::Aborted,
            (_, scsi::CHECK_CONDITION) if is_news && sense.is_reset() => {
                return Err(io::Error::other(format!(
                    "the unit says that it has been reset ({sense})"
                ))
                .into());
            }
            (_, status) if is_news || status == scsi::BUSY || status == scsi::TASK_SET_FULL => {
                // The command was not run. If it never is, the watchdog says so.
                self.slots[index].sent = None;
                self.waiting.push_back(index);
                return Ok(());
            }
            (_, scsi::CHECK_CONDITION) => Answer::Refused(Refusal::Sense(sense)),
            (_, status) => Answer::Refused(Refusal::Status(status)),
        };
        self.end(index, answer, ended);
        Ok(())
    }

    fn success(&self, header: &Header, slot: &Slot) -> Result<Answer, Breach> {
        let Some(job) = &slot.job else { return Ok(Answer::Broken) };
        let residual = if header.flags() & UNDERFLOW == 0 { 0 } else { header.word(at::RESIDUAL) };
        let expected = slot.incoming_len() + slot.outgoing().len() as u32;
        let moved = expected.checked_sub(residual).map(u64::from);
        let is_transfer = matches!(job.request.op, Op::Read | Op::Write);
        match moved {
            Some(_) if is_transfer && header.flags() & OVERFLOW != 0 => {
                violation(format!("the {} ended with an overflow", job.request))
            }
            Some(moved) if slot.incoming_len() > 0 && moved > slot.arrived.bytes => {
                violation(format!(
                    "the {} ended with a residual that counts {moved} bytes as sent, and {} came",
                    job.request, slot.arrived.bytes
                ))
            }
            Some(moved) if job.request.op == Op::Geometry => {
                let width = if self.has_long_capacity { 8 } else { 4 };
                let (last, bytes) = scsi::capacity(&job.buffer.bytes()[..moved as usize], width)
                    .unwrap_or_default();
                Ok(Answer::Done(last.saturating_add(1).saturating_mul(bytes.into())))
            }
            Some(moved) if is_transfer || slot.incoming_len() > 0 => Ok(Answer::Done(moved)),
            Some(_) => Ok(Answer::Done(job.request.len.into())),
            None => violation(format!("the {} ended with a residual of {residual}", job.request)),
        }
    }

    /// Whether the message that starts `bytes` brought data for a task that the target had given up.
    fn is_data_of_aborted(&self, bytes: &[u8]) -> bool {
        let header = bytes.first_chunk().copied().map(Header);
        header.is_some_and(|header| {
            header.opcode() == DATA_OUT && self.aborted == Some(header.word(at::TASK))
        })
    }

    fn abort_answered(&mut self, header: &Header, ended: &mut Ended) -> Result<(), Breach> {
        self.count_status(header);
        let task = header.word(at::TASK);
        if !self.is_aborting || self.aborted != Some(task ^ ABORT_BIT) {
            return violation("a task management response answers no request");
        }
        self.is_aborting = false;
        ended.extend(self.held.take());
        // After any answer but "function complete", the task ends in its own way.
        if let Some(index) = self.find(task & !ABORT_BIT).filter(|_| header.0[2] == 0) {
            self.end(index, Answer::Aborted, ended);
        }
        Ok(())
    }
}

impl Protocol for Session {
    fn submit(&mut self, mut job: Job, out: &mut Vec<u8>, _: &mut Ended) {
        let request = job.request;
        let (first, count) =
            (request.offset / u64::from(self.sector_bytes), request.len / self.sector_bytes);
        let transfer = |kind: u8| {
            Cdb::transfer(
                kind,
                request.dialect == Dialect::Scsi10,
                request.hint == Hint::Fua,
                first,
                count,
            )
        };
        let slot = &mut self.slots[job.tag];
        slot.parameters.clear();
        slot.cdb = match request.op {
            Op::Read => Some(transfer(Cdb::READ)),
            Op::Write => Some(transfer(Cdb::WRITE)),
            Op::Flush => Some(Cdb::SYNCHRONIZE_CACHE),
            Op::Discard => {
                slot.parameters.extend(scsi::unmap_list(first, count));
                Some(Cdb::UNMAP)
            }
            Op::Zero => Cdb::write_same(first, count)
                .inspect(|_| slot.parameters.resize(self.sector_bytes as usize, 0)),
            Op::Scsi(cdb) => Some(cdb),
            Op::Geometry => {
                job.buffer.shape(if self.has_long_capacity { 32 } else { 8 }, 0);
                Some(if self.has_long_capacity {
                    Cdb::READ_CAPACITY_16
                } else {
                    Cdb::READ_CAPACITY_10
                })
            }
            Op::Status | Op::Cache | Op::Unknown => None,
        };
        self.waiting.push_back(job.tag);
        slot.job = Some(job);
        self.dispatch(out);
    }

    fn receive(
        &mut self,
        input: &[u8],
        out: &mut Vec<u8>,
        ended: &mut Ended,
    ) -> Result<usize, Breach> {
        let Some((&header, rest)) = input.split_first_chunk() else { return Ok(0) };
        let header = Header(header);
        let (part, len) = header.body()?;
        let Some(data) = rest.get(..len).map(|body| &body[part]) else { return Ok(0) };
        let (expected, most) = (header.word(at::EXP_CMD_SN), header.word(at::MAX_CMD_SN));
        if !precedes(most, expected.wrapping_sub(1)) && precedes(self.terms.max_cmd_sn, most) {
            self.terms.max_cmd_sn = most;
        }
        match header.opcode() {
            DATA_IN => self.data_in(&header, data, ended)?,
            R2T => self.data_out(&header, out)?,
            RESPONSE => self.status(&header, data, ended)?,
            MANAGEMENT_RESPONSE => self.abort_answered(&header, ended)?,
            NOP_IN if header.word(at::TRANSFER) == NO_TAG => {}
            NOP_IN => {
                let ping = header.word(at::TRANSFER);
                self.header(NOP_OUT | IMMEDIATE, FINAL, header.address(), NO_TAG, ping)
                    .put(&[], out);
            }
            ASYNC if (1..=3).contains(&header.0[36]) => {
                return Err(io::Error::other("the target ends the session").into());
            }
            ASYNC => self.count_status(&header),
            REJECT if self.is_data_of_aborted(data) => self.count_status(&header),
            REJECT => {
                return violation(format!(
                    "the target rejects a message, for reason {:#04x}",
                    header.0[2]
                ));
            }
            opcode => return violation(format!("a message has the opcode {opcode:#04x}")),
        }
        self.dispatch(out);
        Ok(HEADER_BYTES + len)
    }

    fn abort(&mut self, tag: usize, out: &mut Vec<u8>) -> bool {
        // A target need take only one task management request at a time.
        let Some((task, cmd_sn)) = self.slots[tag].sent.filter(|_| !self.is_aborting) else {
            return false;
        };
        let mut header = self.header(
            MANAGEMENT | IMMEDIATE,
            FINAL | ABORT_TASK,
            self.lun,
            task | ABORT_BIT,
            task,
        );
        header.0[at::REF_CMD_SN..][..4].copy_from_slice(&cmd_sn.to_be_bytes());
        header.put(&[], out);
        (self.aborted, self.is_aborting) = (Some(task), true);
        true
    }

    fn surrender(&mut self) -> Vec<Job> {
        let held = self.held.take().map(|(job, _)| job);
        self.slots.iter_mut().filter_map(|slot| slot.job.take()).chain(held).collect()
    }

    fn leave(&mut self, out: &mut Vec<u8>) {
        self.header(LOGOUT | IMMEDIATE, FINAL, [0; 8], ABORT_BIT | 0xffff, 0).put(&[], out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Request;
    use crate::target::mangle::{converse, mangled};

    /// The tasks of a read, a write and a flush.
    const TASKS: [u32; 3] = [1 << 16, 2 << 16 | 1, 3 << 16 | 2];

    fn message(opcode: u8, flags: u8, status: u8, words: &[(usize, u32)], data: &[u8]) -> Vec<u8> {
        let (mut header, mut out) = (Header::new(opcode, flags, [0; 8], words), Vec::new());
        header.0[3] = status;
        header.put(data, &mut out);
        out
    }

    fn answers(replies: &[u8]) -> Result<Vec<(Job, Answer)>, Breach> {
        let terms = Terms {
            segment_bytes: 512,
            immediate_bytes: 0,
            cmd_sn: 1,
            max_cmd_sn: 2,
            exp_stat_sn: 0,
        };
        let requests = [(Op::Read, 6), (Op::Write, 1024), (Op::Flush, 0)]
            .map(|(op, len)| Request::new(op, 0, len, Dialect::Scsi16));
        converse(Session::new(terms, 1, 3), &requests, replies)
    }

    fn good() -> Vec<u8> {
        let [read, write, flush] = TASKS.map(|task| (at::TASK, task));
        [
            message(DATA_IN, 0, 0, &[read], b"abc"),
            message(R2T, FINAL, 0, &[write, (at::DESIRED_LENGTH, 1024)], b""),
            message(NOP_IN, FINAL, 0, &[(at::TRANSFER, 5), (at::MAX_CMD_SN, 9)], b""),
            message(DATA_IN, 0x81, 0, &[read, (at::DATA_SN, 1), (at::OFFSET, 3)], b"def"),
            message(RESPONSE, FINAL, 2, &[write], b"\0\x04\x72\x03\x0c\0"),
            message(RESPONSE, FINAL, scsi::TASK_SET_FULL, &[flush], b""),
            message(RESPONSE, FINAL, 0, &[(at::TASK, 4 << 16 | 2)], b""),
        ]
        .concat()
    }

    #[test]
    fn a_command_waits_for_the_window_and_is_sent_again_when_the_target_was_full() {
        let ended = answers(&good()).unwrap();
        let words: Vec<String> = ended.iter().map(|(_, answer)| answer.to_string()).collect();
        assert_eq!(words, ["ok-6", "MEDIUM-ERROR-0c-00", "ok-0"]);
        assert_eq!(ended[0].0.buffer.bytes(), b"abcdef");
    }

    #[test]
    fn each_broken_rule_is_named() {
        let [read, write, flush] = TASKS.map(|task| (at::TASK, task));
        for (replies, words) in [
            (message(DATA_IN, 0x81, 0, &[read], b"abc"), "counts 6 bytes as sent, and 3 came"),
            (message(DATA_IN, 0x81, 0, &[read], b"abcdefg"), "outside"),
            (message(DATA_IN, 0, 0, &[read, (at::OFFSET, 3)], b"def"), "out of order"),
            (message(DATA_IN, 0, 0, &[write], b"abc"), "outside"),
            (message(R2T, FINAL, 0, &[write, (at::DESIRED_LENGTH, 1025)], b""), "R2T"),
            (message(RESPONSE, 0x82, 0, &[write, (at::RESIDUAL, 1025)], b""), "residual of 1025"),
            (message(RESPONSE, FINAL, 0, &[flush], b""), "never began"),
            (message(MANAGEMENT_RESPONSE, FINAL, 0, &[read], b""), "answers no request"),
        ] {
            let said = answers(&replies).unwrap_err().to_string();
            assert!(said.contains(words), "{said}");
        }
    }

    #[test]
    fn no_mangled_reply_passes_off_a_read_that_it_did_not_fill() {
        for replies in mangled(&good()).filter(|replies| !replies.contains(&0xa5)) {
            for (job, answer) in answers(&replies).unwrap_or_default() {
                let is_whole_read = job.tag == 0 && answer == Answer::Done(6);
                assert!(!is_whole_read || !job.buffer.bytes().contains(&0xa5), "{replies:?}");
            }
        }
    }
}
