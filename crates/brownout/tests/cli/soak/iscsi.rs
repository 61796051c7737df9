//! A real iSCSI target, and a proxy that plants faults in its replies.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use super::{EVERYTHING, Server, arguments};
use crate::support::{BROWNOUT, Lab, eventually, has, is_root};

const NAME: &str = "iqn.2026-01.test:disk";
const ADMIN: &str = "env TGT_IPC_SOCKET=tgt tgtadm --lld iscsi";

struct Tgt {
    lab: Lab,
    port: u16,
    _server: Server,
}

impl Tgt {
    /// `disk.img` is its LUN 1.
    fn new() -> Option<Self> {
        (has("tgtd") && is_root()).then(|| {
            let (lab, port) = (Lab::new(), brownout_sys::free_port().unwrap());
            lab.disk();
            let server = Server::start(
                &lab,
                &format!("env TGT_IPC_SOCKET=tgt tgtd -f --iscsi portal=127.0.0.1:{port}"),
                "tgt.0",
            );
            eventually("tgtd", || {
                lab.command("sh")
                    .args(["-c", &format!("{ADMIN} -o show -m target")])
                    .output()
                    .unwrap()
                    .status
                    .success()
            });
            let tgt = Self { lab, port, _server: server };
            tgt.admin(&format!("new -m target -T {NAME}"));
            tgt.admin("new -m logicalunit -l 1 -b disk.img");
            tgt.admin("bind -m target -I 127.0.0.1");
            tgt
        })
    }

    fn admin(&self, operation: &str) {
        self.lab.sh(&format!("{ADMIN} -t 1 -o {operation}"));
    }

    fn url(&self, user: &str, lun: u16) -> String {
        format!("iscsi://{user}127.0.0.1:{}/{NAME}/{lun}", self.port)
    }

    /// The URL of LUN 1, by way of a proxy that lets `tamper` change each message of the target's.
    fn tampered(&self, tamper: fn(&mut [u8])) -> String {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.port);
        let url = format!("iscsi://{}/{NAME}/1", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let mut target = TcpStream::connect(("127.0.0.1", port)).unwrap();
                let [mut from, mut to] = [&client, &target].map(|stream| {
                    stream.set_nodelay(true).and_then(|()| stream.try_clone()).unwrap()
                });
                std::thread::spawn(move || io::copy(&mut from, &mut to));
                std::thread::spawn(move || -> io::Result<()> {
                    loop {
                        let mut message = vec![0; 48];
                        target.read_exact(&mut message)?;
                        let len =
                            u32::from_be_bytes([0, message[5], message[6], message[7]]) as usize;
                        message.resize(48 + len.next_multiple_of(4), 0);
                        target.read_exact(&mut message[48..])?;
                        tamper(&mut message);
                        client.write_all(&message)?;
                    }
                });
            }
        });
        url
    }
}

#[test]
fn tgt_passes_with_every_option_on_and_only_the_range_changes() {
    let Some(tgt) = Tgt::new() else { return };
    let ran = tgt
        .lab
        .soak(&tgt.url("", 1), &format!("{EVERYTHING} -X --write-past-end --operations 8K -s 1"))
        .is("PASS")
        .says("scsi16, scsi10");
    assert!(
        ran.count("abort_probes_count") > 0 && ran.ids("pass").contains(&"matrix/scsi-bad-opcode")
    );
    tgt.lab.changed_only_the_range();
    tgt.lab.soak(&tgt.url("", 1), "-r 0,8K -Z").is("PASS").says("past-end-write");
    tgt.lab.soak(&tgt.url("", 2), "-r 0,8").is("COULD-NOT-RUN").says("Check the LUN");
}

#[test]
fn ten_byte_commands_give_way_to_sixteen_past_2_tib() {
    let Some(tgt) = Tgt::new() else { return };
    tgt.lab.sh("truncate -s 3T large.img");
    tgt.admin("new -m logicalunit -l 300 -b large.img");
    tgt.admin("update -m target -n ImmediateData -v No");
    let ran =
        tgt.lab.soak(&tgt.url("", 300), "-r 4294966784,1K -B -X").is("PASS").says("of aliases");
    assert!(ran.ids("pass").contains(&"matrix/boundary-2t"));
}

#[test]
fn chap_needs_the_secret_and_no_report_holds_it() {
    let Some(tgt) = Tgt::new() else { return };
    let lab = &tgt.lab;
    lab.sh(&format!("{ADMIN} -o new -m account --user me --password open-sesame-12"));
    tgt.admin("bind -m account --user me");
    let ran = lab.soak(&tgt.url("me%open-sesame-12@", 1), "-r 0,64 --evidence evidence").is("PASS");
    assert!(
        !format!("{}{}{}", ran.text, ran.json, lab.read("evidence/events.jsonl"))
            .contains("sesame")
    );
    let url = tgt.url("me@", 1);
    lab.finish(
        lab.command(BROWNOUT)
            .env("BROWNOUT_CHAP_SECRET", "open-sesame-12")
            .args(arguments(&url, "-r 0,64")),
    )
    .is("PASS");
    lab.soak(&url, "-r 0,64").is("COULD-NOT-RUN").says("BROWNOUT_CHAP_SECRET");
    for user in ["me%wrong@", ""] {
        lab.soak(&tgt.url(user, 1), "-r 0,64")
            .is("COULD-NOT-RUN")
            .says("Check the CHAP user and secret");
    }
}

#[test]
fn a_medium_is_changed_by_the_hook_and_a_target_that_does_not_notice_fails() {
    let Some(tgt) = Tgt::new() else { return };
    tgt.admin("update -m logicalunit -l 1 -P removable=1");
    let state = r#"$([ "$BROWNOUT_MEDIUM" = insert ] && echo 1 || echo 0)"#;
    tgt.lab
        .script("change", &format!("{ADMIN} -t 1 -o update -m logicalunit -l 1 -P online={state}"));
    let ran = tgt.lab.soak(&tgt.url("", 1), "-r 0,1K -R -H ./change");
    // tgt 1.0.85 raises no UNIT ATTENTION for the new medium.
    assert!(ran.ids("pass").contains(&"audit/medium"), "{}", ran.text);
    ran.finds(&["media/announcement"]);
    tgt.lab.soak(&tgt.url("", 1), "-r 0,1K -R -H true -W 3").finds(&["media/change"]);
}

#[test]
fn scsi_that_disagrees_with_the_unit_is_caught() {
    let Some(tgt) = Tgt::new() else { return };
    let wrong_capacity = tgt.tampered(|message| {
        if (message[0], message.len(), message.get(48..52)) == (0x25, 56, Some(&[0, 0, 0x1f, 0xff]))
        {
            message[51] = 0;
        }
    });
    tgt.lab
        .soak(&wrong_capacity, "-r 0,1K -X")
        .finds(&["matrix/scsi-capacity"])
        .says("should give 8191");
    let wrong_sense = tgt.tampered(|message| {
        if message[0] == 0x21 && message.get(52) == Some(&5) {
            message[52] = 4;
        }
    });
    tgt.lab
        .soak(&wrong_sense, "-r 0,1K -X --include scsi-*")
        .finds(&["matrix/scsi-bad-field", "matrix/scsi-bad-opcode"]);
    let unclamped = tgt.tampered(|message| {
        if message[0] == 0x21 && message.get(62) == Some(&0x21) {
            message[1..4].copy_from_slice(&[0x80, 0, 0]);
        }
    });
    tgt.lab
        .soak(&unclamped, "-r 0,1K")
        .finds(&["target/protocol"])
        .says("counts 512 bytes as sent, and 0 came");
}

#[test]
fn success_beyond_the_end_and_an_abort_that_is_never_answered_are_caught() {
    let Some(tgt) = Tgt::new() else { return };
    let empty_success = tgt.tampered(|message| {
        if message[0] == 0x21 && message.get(62) == Some(&0x21) {
            message[1..4].copy_from_slice(&[0x82, 0, 0]);
            message[44..48].copy_from_slice(&512_u32.to_be_bytes());
        }
    });
    tgt.lab
        .soak(&empty_success, "-r 0,1K --include past-end")
        .finds(&["matrix/past-end"])
        .says("SCSI requires sense data");
    // The answer becomes a ping that wants none.
    let deaf = tgt.tampered(|message| {
        if message[0] == 0x22 {
            message[0] = 0x20;
            message[20..24].fill(0xff);
        }
    });
    tgt.lab
        .soak(&deaf, "-r 0,1K -W 3 --operations 1G")
        .finds(&["request/hang"])
        .says("the request to abort it");
}
