//! The iSCSI full feature phase: SCSI commands, their data and status, and ABORT TASK.

use std::collections::VecDeque;
use std::io;

use super::login::SessionParams;
use super::pdu::{FINAL, HEADER_BYTES, IMMEDIATE, NO_TAG, PduHeader, at, precedes};
use crate::LbaRange;
use crate::target::network_link::{CompletedJobs, ReceivedRanges, WireProtocol};
use crate::target::scsi::{self, Cdb, ReadCapacity, SenseData};
use crate::target::{IoFlag, IoJob, IoOp, IoReply, LinkResult, TargetError, protocol_error};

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

/// The low bits of a task tag are the slot number, and the bits above them are a counter. The tag
/// of an ABORT TASK request is its task's tag with `ABORT_BIT` set.
const SLOT_BITS: u32 = 16;
const ABORT_BIT: u32 = 1 << 31;

/// The state of one SCSI command that is queued or in flight.
#[derive(Default)]
struct TaskSlot {
    job: Option<IoJob>,
    /// The task's tag and CmdSN, once the command has been sent.
    sent: Option<(u32, u32)>,
    cdb: Option<Cdb>,
    /// The data to send for UNMAP and WRITE SAME, which does not come from the job's buffer.
    parameters: Vec<u8>,
    arrived: ReceivedRanges,
    data_sn: u32,
}

impl TaskSlot {
    fn outgoing(&self) -> &[u8] {
        match &self.job {
            Some(job) if job.request.op == IoOp::Write => job.buffer.bytes(),
            _ => &self.parameters,
        }
    }

    fn incoming_len(&self) -> u32 {
        let reads =
            |job: &&IoJob| matches!(job.request.op, IoOp::Read | IoOp::Scsi(_) | IoOp::Geometry);
        self.job.as_ref().filter(reads).map_or(0, |job| job.buffer.bytes().len() as u32)
    }
}

/// The protocol state of an iSCSI session after login.
pub(super) struct IscsiSession {
    params: SessionParams,
    lun: [u8; 8],
    pub(super) sector_bytes: u32,
    /// The READ CAPACITY command that the unit supports.
    pub(super) read_capacity: ReadCapacity,
    slots: Vec<TaskSlot>,
    /// Slots that wait for the target's command window to open.
    waiting: VecDeque<usize>,
    completed: CompletedJobs,
    task_counter: u32,
    /// The tag of the last task for which ABORT TASK was sent.
    aborted: Option<u32>,
    /// Whether the target has yet to answer that ABORT TASK.
    is_aborting: bool,
    /// The aborted job, if it completed before the ABORT TASK was answered. It is held back so that
    /// the watchdog notices an abort that is never answered.
    held: Option<(IoJob, IoReply)>,
}

impl IscsiSession {
    pub(super) fn new(params: SessionParams, lun: u16, depth: usize) -> Self {
        // Use peripheral device addressing for LUNs below 256, and flat space addressing above.
        let lun = u64::from(if lun < 256 { lun } else { lun | 0x4000 }) << 48;
        Self {
            params,
            lun: lun.to_be_bytes(),
            sector_bytes: 512,
            read_capacity: ReadCapacity::SIXTEEN,
            slots: (0..depth).map(|_| TaskSlot::default()).collect(),
            waiting: VecDeque::new(),
            completed: CompletedJobs::new(),
            task_counter: 0,
            aborted: None,
            is_aborting: false,
            held: None,
        }
    }

    fn header(&self, opcode: u8, flags: u8, lun: [u8; 8], task: u32, transfer: u32) -> PduHeader {
        let SessionParams { cmd_sn, exp_stat_sn, .. } = self.params;
        let tags = [(at::TASK, task), (at::TRANSFER, transfer)];
        let numbers = [(at::CMD_SN, cmd_sn), (at::EXP_STAT_SN, exp_stat_sn)];
        PduHeader::new(opcode, flags, lun, [tags, numbers].as_flattened())
    }

    fn dispatch(&mut self, out: &mut Vec<u8>) {
        while !precedes(self.params.max_cmd_sn, self.params.cmd_sn) {
            let Some(index) = self.waiting.pop_front() else { return };
            self.task_counter = (self.task_counter + 1) % (ABORT_BIT >> SLOT_BITS);
            let (task, slot) = (self.task_counter << SLOT_BITS | index as u32, &self.slots[index]);
            let (data, incoming) = (slot.outgoing(), slot.incoming_len());
            let direction =
                if incoming > 0 { READS } else { 0 } | if data.is_empty() { 0 } else { WRITES };
            let flags = FINAL | SIMPLE_TASK | direction;
            let mut header =
                self.header(COMMAND, flags, self.lun, task, incoming + data.len() as u32);
            header.0[32..].copy_from_slice(&slot.cdb.unwrap_or(Cdb::RESERVED).0);
            header.encode(&data[..data.len().min(self.params.immediate_bytes)], out);
            let slot = &mut self.slots[index];
            (slot.sent, slot.data_sn) = (Some((task, self.params.cmd_sn)), 0);
            // Tags wrap around, so forget an old abort that had this tag.
            self.aborted.take_if(|aborted| *aborted == task && !self.is_aborting);
            slot.arrived.clear();
            self.params.cmd_sn = self.params.cmd_sn.wrapping_add(1);
        }
    }

    fn find_slot(&self, task: u32) -> Option<usize> {
        let index = (task % (1 << SLOT_BITS)) as usize;
        (self.slots.get(index)?.sent?.0 == task).then_some(index)
    }

    fn slot_for(&self, header: &PduHeader) -> LinkResult<usize> {
        let (task, opcode) = (header.word(at::TASK), header.opcode());
        match self.find_slot(task) {
            Some(index) => Ok(index),
            None => protocol_error(format!(
                "a PDU with opcode {opcode:#04x} is for the task {task:#x}, which has ended, was aborted or never began"
            )),
        }
    }

    fn complete(&mut self, index: usize, reply: IoReply) {
        let task = self.slots[index].sent.take().map(|(task, _)| task);
        let finished = self.slots[index].job.take().map(|job| (job, reply));
        if self.is_aborting && task == self.aborted && self.held.is_none() {
            self.held = finished;
        } else {
            self.completed.extend(finished);
        }
    }

    fn update_stat_sn(&mut self, header: &PduHeader) {
        let next = header.word(at::STAT_SN).wrapping_add(1);
        if precedes(self.params.exp_stat_sn, next) {
            self.params.exp_stat_sn = next;
        }
    }

    fn data_in(&mut self, header: &PduHeader, data: &[u8]) -> LinkResult {
        let index = self.slot_for(header)?;
        let slot = &mut self.slots[index];
        let (offset, total) = (u64::from(header.word(at::OFFSET)), slot.incoming_len());
        if header.word(at::DATA_SN) != slot.data_sn
            || (offset != slot.arrived.bytes && !data.is_empty())
        {
            return protocol_error(
                "a Data-In PDU is out of order, although in-order delivery was negotiated",
            );
        }
        slot.data_sn += 1;
        let part = slot.arrived.add(slot.arrived.bytes, data.len() as u64, total)?;
        if let Some(job) = &mut slot.job {
            job.buffer.bytes_mut()[part].copy_from_slice(data);
        }
        if header.flags() & HAS_STATUS == 0 { Ok(()) } else { self.handle_status(header, &[]) }
    }

    fn data_out(&mut self, header: &PduHeader, out: &mut Vec<u8>) -> LinkResult {
        let (offset, len) =
            (header.word(at::OFFSET) as usize, header.word(at::DESIRED_LENGTH) as usize);
        let wanted = self.slots[self.slot_for(header)?].outgoing().get(offset..offset + len);
        let Some(wanted) = wanted.filter(|wanted| !wanted.is_empty()) else {
            return protocol_error(format!(
                "an R2T asks for {len} bytes at offset {offset}, outside the command's data"
            ));
        };
        for (number, piece) in wanted.chunks(self.params.segment_bytes).enumerate() {
            let done = number * self.params.segment_bytes;
            let words = [
                (at::TASK, header.word(at::TASK)),
                (at::TRANSFER, header.word(at::TRANSFER)),
                (at::EXP_STAT_SN, self.params.exp_stat_sn),
                (at::DATA_SN, number as u32),
                (at::OFFSET, (offset + done) as u32),
            ];
            let flags = if done + piece.len() == len { FINAL } else { 0 };
            PduHeader::new(DATA_OUT, flags, header.address(), &words).encode(piece, out);
        }
        Ok(())
    }

    fn handle_status(&mut self, header: &PduHeader, data: &[u8]) -> LinkResult {
        self.update_stat_sn(header);
        let index = self.slot_for(header)?;
        let slot = &self.slots[index];
        let Some(request) = slot.job.as_ref().map(|job| job.request) else { return Ok(()) };
        let sense = SenseData::parse(data.get(2..).unwrap_or_default());
        let is_attention = sense.is_attention()
            && !sense.is_medium_change()
            && !matches!(request.op, IoOp::Scsi(_));
        let is_aborted = self.aborted == Some(header.word(at::TASK));
        let is_busy = matches!(header.0[3], scsi::BUSY | scsi::TASK_SET_FULL);
        let reply = match scsi::status_error(header.0[3], sense) {
            _ if header.0[2] != 0 => IoReply::Failed(TargetError::Transport(header.0[2].into())),
            None => self.success_reply(header, slot)?,
            Some(TargetError::Status(scsi::TASK_ABORTED)) if is_aborted => IoReply::Aborted,
            Some(TargetError::Sense(_)) if is_aborted && sense.is_aborted() => IoReply::Aborted,
            Some(TargetError::Sense(_)) if is_attention && sense.is_reset() => {
                let message = format!("the unit says that it has been reset ({sense})");
                return Err(io::Error::other(message).into());
            }
            Some(_) if is_attention || is_busy => {
                // The command was not run, so retry it. The watchdog catches endless retries.
                self.slots[index].sent = None;
                self.waiting.push_back(index);
                return Ok(());
            }
            Some(error) => IoReply::Failed(error),
        };
        self.complete(index, reply);
        Ok(())
    }

    fn success_reply(&self, header: &PduHeader, slot: &TaskSlot) -> LinkResult<IoReply> {
        let Some(IoJob { request, buffer, .. }) = &slot.job else {
            return Ok(IoReply::LinkDown);
        };
        let residual = if header.flags() & UNDERFLOW == 0 { 0 } else { header.word(at::RESIDUAL) };
        let expected = slot.incoming_len() + slot.outgoing().len() as u32;
        let moved = expected.checked_sub(residual).map(u64::from);
        let is_transfer = matches!(request.op, IoOp::Read | IoOp::Write);
        let arrived = slot.arrived.bytes;
        match moved {
            Some(_) if is_transfer && header.flags() & OVERFLOW != 0 => {
                protocol_error(format!("the {request} ended with an overflow"))
            }
            Some(moved) if slot.incoming_len() > 0 && moved > arrived => protocol_error(format!(
                "the {request} ended with a residual that counts {moved} bytes as sent, but {arrived} arrived"
            )),
            Some(moved) if request.op == IoOp::Geometry => {
                let data = &buffer.bytes()[..moved as usize];
                let (last, bytes) = self.read_capacity.parse(data).unwrap_or_default();
                Ok(IoReply::Done(last.saturating_add(1).saturating_mul(bytes.into())))
            }
            Some(moved) if is_transfer || slot.incoming_len() > 0 => Ok(IoReply::Done(moved)),
            Some(_) => Ok(IoReply::Done(request.len.into())),
            None => protocol_error(format!(
                "the {request} ended with an impossible residual of {residual}"
            )),
        }
    }

    /// Whether `bytes` start with the header of a Data-Out PDU for the task that was aborted.
    fn is_data_of_aborted(&self, bytes: &[u8]) -> bool {
        let header = bytes.first_chunk().copied().map(PduHeader);
        header.is_some_and(|header| {
            header.opcode() == DATA_OUT && self.aborted == Some(header.word(at::TASK))
        })
    }

    fn handle_abort_response(&mut self, header: &PduHeader) -> LinkResult {
        self.update_stat_sn(header);
        let task = header.word(at::TASK);
        if !self.is_aborting || self.aborted != Some(task ^ ABORT_BIT) {
            return protocol_error("a task management response arrived, but matches no request");
        }
        self.is_aborting = false;
        self.completed.extend(self.held.take());
        // After any response but "function complete", the task still gets a status of its own.
        if let Some(index) = self.find_slot(task & !ABORT_BIT).filter(|_| header.0[2] == 0) {
            self.complete(index, IoReply::Aborted);
        }
        Ok(())
    }
}

impl WireProtocol for IscsiSession {
    fn submit(&mut self, mut job: IoJob, out: &mut Vec<u8>) {
        let request = job.request;
        let first = request.offset / u64::from(self.sector_bytes);
        let count = request.len / self.sector_bytes;
        let (sectors, is_fua) = (LbaRange::new(first, count.into()), request.flag == IoFlag::Fua);
        let transfer = |kind: u8| Cdb::transfer(kind, request.dialect, is_fua, sectors);
        let slot = &mut self.slots[job.tag];
        slot.parameters.clear();
        slot.cdb = match request.op {
            IoOp::Read => Some(transfer(Cdb::READ)),
            IoOp::Write => Some(transfer(Cdb::WRITE)),
            IoOp::Flush => Some(Cdb::SYNCHRONIZE_CACHE),
            IoOp::Discard => {
                slot.parameters.extend(scsi::unmap_list(first, count));
                Some(Cdb::UNMAP)
            }
            IoOp::Zero if count > 0 => {
                slot.parameters.resize(self.sector_bytes as usize, 0);
                Cdb::write_same(first, count)
            }
            IoOp::Scsi(cdb) => Some(cdb),
            IoOp::Geometry => {
                job.buffer.resize(self.read_capacity.data_bytes as usize, 0);
                Some(self.read_capacity.cdb)
            }
            IoOp::Zero | IoOp::BlockStatus | IoOp::Cache | IoOp::Unassigned => None,
        };
        self.waiting.push_back(job.tag);
        slot.job = Some(job);
        self.dispatch(out);
    }

    fn receive(&mut self, input: &[u8], out: &mut Vec<u8>) -> LinkResult<usize> {
        let Some((&header, rest)) = input.split_first_chunk() else { return Ok(0) };
        let header = PduHeader(header);
        let (part, len) = header.data_range()?;
        let Some(data) = rest.get(..len).map(|body| &body[part]) else { return Ok(0) };
        let (expected, max_cmd_sn) = (header.word(at::EXP_CMD_SN), header.word(at::MAX_CMD_SN));
        if !precedes(max_cmd_sn, expected.wrapping_sub(1))
            && precedes(self.params.max_cmd_sn, max_cmd_sn)
        {
            self.params.max_cmd_sn = max_cmd_sn;
        }
        match header.opcode() {
            DATA_IN => self.data_in(&header, data)?,
            R2T => self.data_out(&header, out)?,
            RESPONSE => self.handle_status(&header, data)?,
            MANAGEMENT_RESPONSE => self.handle_abort_response(&header)?,
            NOP_IN if header.word(at::TRANSFER) == NO_TAG => {}
            NOP_IN => {
                let ping = header.word(at::TRANSFER);
                self.header(NOP_OUT | IMMEDIATE, FINAL, header.address(), NO_TAG, ping)
                    .encode(&[], out);
            }
            ASYNC if (1..=3).contains(&header.0[36]) => {
                return Err(io::Error::other("the target ended the session").into());
            }
            ASYNC => self.update_stat_sn(&header),
            REJECT if self.is_data_of_aborted(data) => self.update_stat_sn(&header),
            REJECT => {
                let reason = header.0[2];
                return protocol_error(format!(
                    "the target rejected a PDU, with reason {reason:#04x}"
                ));
            }
            opcode => {
                return protocol_error(format!("a PDU has the unexpected opcode {opcode:#04x}"));
            }
        }
        self.dispatch(out);
        Ok(HEADER_BYTES + len)
    }

    fn abort(&mut self, tag: usize, out: &mut Vec<u8>) -> bool {
        // A target is required to accept only one task management request at a time.
        let Some((task, cmd_sn)) = self.slots[tag].sent.filter(|_| !self.is_aborting) else {
            return false;
        };
        let (opcode, flags) = (MANAGEMENT | IMMEDIATE, FINAL | ABORT_TASK);
        let mut header = self.header(opcode, flags, self.lun, task | ABORT_BIT, task);
        header.0[at::REF_CMD_SN..][..4].copy_from_slice(&cmd_sn.to_be_bytes());
        header.encode(&[], out);
        (self.aborted, self.is_aborting) = (Some(task), true);
        true
    }

    fn completed(&mut self) -> &mut CompletedJobs {
        &mut self.completed
    }

    fn take_jobs(&mut self) -> Vec<IoJob> {
        let held = self.held.take().map(|(job, _)| job);
        self.slots.iter_mut().filter_map(|slot| slot.job.take()).chain(held).collect()
    }

    fn disconnect(&mut self, out: &mut Vec<u8>) {
        self.header(LOGOUT | IMMEDIATE, FINAL, [0; 8], ABORT_BIT | 0xffff, 0).encode(&[], out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::fake_server::{damaged_copies, feed_replies};
    use crate::target::{IoDialect, IoRequest};

    /// The task tags of the read, the write and the flush that `run_session` submits.
    const TASKS: [u32; 3] = [1 << 16, 2 << 16 | 1, 3 << 16 | 2];

    fn pdu(opcode: u8, flags: u8, status: u8, words: &[(usize, u32)], data: &[u8]) -> Vec<u8> {
        let (mut header, mut out) = (PduHeader::new(opcode, flags, [0; 8], words), Vec::new());
        header.0[3] = status;
        header.encode(data, &mut out);
        out
    }

    fn run_session(replies: &[u8]) -> LinkResult<Vec<(IoJob, IoReply)>> {
        let params = SessionParams {
            segment_bytes: 512,
            immediate_bytes: 0,
            cmd_sn: 1,
            max_cmd_sn: 2,
            exp_stat_sn: 0,
        };
        let requests = [(IoOp::Read, 6), (IoOp::Write, 1024), (IoOp::Flush, 0)]
            .map(|(op, len)| IoRequest::new(op, 0, len, IoDialect::Scsi16));
        feed_replies(IscsiSession::new(params, 1, 3), &requests, replies)
    }

    fn valid_replies() -> Vec<u8> {
        let [read, write, flush] = TASKS.map(|task| (at::TASK, task));
        [
            pdu(DATA_IN, 0, 0, &[read], b"abc"),
            pdu(R2T, FINAL, 0, &[write, (at::DESIRED_LENGTH, 1024)], b""),
            pdu(NOP_IN, FINAL, 0, &[(at::TRANSFER, 5), (at::MAX_CMD_SN, 9)], b""),
            pdu(DATA_IN, 0x81, 0, &[read, (at::DATA_SN, 1), (at::OFFSET, 3)], b"def"),
            pdu(RESPONSE, FINAL, 2, &[write], b"\0\x04\x72\x03\x0c\0"),
            pdu(RESPONSE, FINAL, scsi::TASK_SET_FULL, &[flush], b""),
            pdu(RESPONSE, FINAL, 0, &[(at::TASK, 4 << 16 | 2)], b""),
        ]
        .concat()
    }

    #[test]
    fn a_command_waits_for_the_window_and_is_sent_again_when_the_target_was_full() {
        let completed = run_session(&valid_replies()).unwrap();
        let words: Vec<String> = completed.iter().map(|(_, reply)| reply.to_string()).collect();
        assert_eq!(words, ["ok-6", "MEDIUM-ERROR-0c-00", "ok-0"]);
        assert_eq!(completed[0].0.buffer.bytes(), b"abcdef");
    }

    #[test]
    fn each_protocol_violation_is_reported() {
        let [read, write, flush] = TASKS.map(|task| (at::TASK, task));
        for (replies, words) in [
            (pdu(DATA_IN, 0x81, 0, &[read], b"abc"), "counts 6 bytes as sent, but 3 arrived"),
            (pdu(DATA_IN, 0x81, 0, &[read], b"abcdefg"), "outside"),
            (pdu(DATA_IN, 0, 0, &[read, (at::OFFSET, 3)], b"def"), "out of order"),
            (pdu(DATA_IN, 0, 0, &[write], b"abc"), "outside"),
            (pdu(R2T, FINAL, 0, &[write, (at::DESIRED_LENGTH, 1025)], b""), "R2T"),
            (pdu(RESPONSE, 0x82, 0, &[write, (at::RESIDUAL, 1025)], b""), "residual of 1025"),
            (pdu(RESPONSE, FINAL, 0, &[flush], b""), "never began"),
            (pdu(MANAGEMENT_RESPONSE, FINAL, 0, &[read], b""), "matches no request"),
        ] {
            let message = run_session(&replies).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn a_corrupted_reply_never_completes_a_read_without_filling_its_buffer() {
        for replies in damaged_copies(&valid_replies()).filter(|replies| !replies.contains(&0xa5)) {
            for (job, reply) in run_session(&replies).unwrap_or_default() {
                let is_whole_read = job.tag == 0 && reply == IoReply::Done(6);
                assert!(!is_whole_read || !job.buffer.bytes().contains(&0xa5), "{replies:?}");
            }
        }
    }
}
