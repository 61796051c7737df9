//! Tests against tgt, a real iSCSI target, and through a proxy that corrupts its replies.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};

use super::{ALL_OPTIONS, TestServer, soak_args};
use crate::support::{BROWNOUT, TestEnv, eventually, has_program, is_root};

const TARGET_NAME: &str = "iqn.2026-01.test:disk";
const TGTADM: &str = "env TGT_IPC_SOCKET=tgt tgtadm --lld iscsi";

/// A running `tgtd` with one target.
struct TgtServer {
    env: TestEnv,
    port: u16,
    _server: TestServer,
}

impl TgtServer {
    /// Starts `tgtd` with `disk.img` as LUN 1. Returns `None` if the test must be skipped.
    fn new() -> Option<Self> {
        (has_program("tgtd") && is_root()).then(|| {
            let (env, port) = (TestEnv::new(), brownout_sys::free_port().unwrap());
            env.create_disk();
            let server = TestServer::start(
                &env,
                &format!("env TGT_IPC_SOCKET=tgt tgtd -f --iscsi portal=127.0.0.1:{port}"),
                "tgt.0",
            );
            eventually("tgtd", || {
                env.command("sh")
                    .args(["-c", &format!("{TGTADM} -o show -m target")])
                    .output()
                    .unwrap()
                    .status
                    .success()
            });
            let tgt = Self { env, port, _server: server };
            tgt.admin(&format!("new -m target -T {TARGET_NAME}"));
            tgt.admin("new -m logicalunit -l 1 -b disk.img");
            tgt.admin("bind -m target -I 127.0.0.1");
            tgt
        })
    }

    fn admin(&self, operation: &str) {
        self.env.sh(&format!("{TGTADM} -t 1 -o {operation}"));
    }

    fn url(&self, user: &str, lun: u16) -> String {
        format!("iscsi://{user}127.0.0.1:{}/{TARGET_NAME}/{lun}", self.port)
    }

    /// Returns a URL for LUN 1 that goes through a proxy, in which `tamper` can change each reply
    /// PDU.
    fn proxy_url(&self, tamper: fn(&mut [u8])) -> String {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.port);
        let url = format!("iscsi://{}/{TARGET_NAME}/1", listener.local_addr().unwrap());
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
    let Some(tgt) = TgtServer::new() else { return };
    let ran = tgt
        .env
        .soak(&tgt.url("", 1), &format!("{ALL_OPTIONS} -X --write-past-end --operations 8K -s 1"))
        .is("PASS")
        .says("scsi16, scsi10");
    assert!(
        ran.count("abort_probes_count") > 0 && ran.ids("pass").contains(&"matrix/scsi-bad-opcode")
    );
    tgt.env.assert_only_range_changed();
    tgt.env.soak(&tgt.url("", 1), "-r 0,8K -Z").is("PASS").says("past-end-write");
    tgt.env.soak(&tgt.url("", 2), "-r 0,8").is("COULD-NOT-RUN").says("Check the LUN");
}

#[test]
fn sixteen_byte_commands_are_used_beyond_2_tib() {
    let Some(tgt) = TgtServer::new() else { return };
    tgt.env.sh("truncate -s 3T large.img");
    tgt.admin("new -m logicalunit -l 300 -b large.img");
    tgt.admin("update -m target -n ImmediateData -v No");
    let ran =
        tgt.env.soak(&tgt.url("", 300), "-r 4294966784,1K -B -X").is("PASS").says("of aliases");
    assert!(ran.ids("pass").contains(&"matrix/boundary-2t"));
}

#[test]
fn chap_needs_the_secret_and_no_report_contains_it() {
    let Some(tgt) = TgtServer::new() else { return };
    let env = &tgt.env;
    env.sh(&format!("{TGTADM} -o new -m account --user me --password open-sesame-12"));
    tgt.admin("bind -m account --user me");
    let ran = env.soak(&tgt.url("me%open-sesame-12@", 1), "-r 0,64 --evidence evidence").is("PASS");
    assert!(
        !format!("{}{}{}", ran.text, ran.json, env.read("evidence/events.jsonl"))
            .contains("sesame")
    );
    let url = tgt.url("me@", 1);
    env.run_command(
        env.command(BROWNOUT)
            .env("BROWNOUT_CHAP_SECRET", "open-sesame-12")
            .args(soak_args(&url, "-r 0,64")),
    )
    .is("PASS");
    env.soak(&url, "-r 0,64").is("COULD-NOT-RUN").says("BROWNOUT_CHAP_SECRET");
    for user in ["me%wrong@", ""] {
        env.soak(&tgt.url(user, 1), "-r 0,64")
            .is("COULD-NOT-RUN")
            .says("Check the CHAP user and secret");
    }
}

#[test]
fn a_medium_is_changed_by_the_hook_and_a_target_that_does_not_notice_fails() {
    let Some(tgt) = TgtServer::new() else { return };
    tgt.admin("update -m logicalunit -l 1 -P removable=1");
    let state = r#"$([ "$BROWNOUT_MEDIUM" = insert ] && echo 1 || echo 0)"#;
    tgt.env.script(
        "change",
        &format!("{TGTADM} -t 1 -o update -m logicalunit -l 1 -P online={state}"),
    );
    let ran = tgt.env.soak(&tgt.url("", 1), "-r 0,1K -R -H ./change");
    // tgt 1.0.85 raises no UNIT ATTENTION for the new medium.
    assert!(ran.ids("pass").contains(&"audit/medium"), "{}", ran.text);
    ran.fails_with(&["media/announcement"]);
    tgt.env.soak(&tgt.url("", 1), "-r 0,1K -R -H true -W 3").fails_with(&["media/change"]);
}

#[test]
fn wrong_capacity_sense_data_and_residuals_are_detected() {
    let Some(tgt) = TgtServer::new() else { return };
    let wrong_capacity = tgt.proxy_url(|message| {
        if (message[0], message.len(), message.get(48..52)) == (0x25, 56, Some(&[0, 0, 0x1f, 0xff]))
        {
            message[51] = 0;
        }
    });
    tgt.env
        .soak(&wrong_capacity, "-r 0,1K -X")
        .fails_with(&["matrix/scsi-capacity"])
        .says("should return 8191");
    let wrong_sense = tgt.proxy_url(|message| {
        if message[0] == 0x21 && message.get(52) == Some(&5) {
            message[52] = 4;
        }
    });
    tgt.env
        .soak(&wrong_sense, "-r 0,1K -X --include scsi-*")
        .fails_with(&["matrix/scsi-bad-field", "matrix/scsi-bad-opcode"]);
    let unclamped = tgt.proxy_url(|message| {
        if message[0] == 0x21 && message.get(62) == Some(&0x21) {
            message[1..4].copy_from_slice(&[0x80, 0, 0]);
        }
    });
    tgt.env
        .soak(&unclamped, "-r 0,1K")
        .fails_with(&["target/protocol"])
        .says("counts 512 bytes as sent, but 0 arrived");
}

#[test]
fn success_beyond_the_end_and_an_abort_that_is_never_answered_are_caught() {
    let Some(tgt) = TgtServer::new() else { return };
    let empty_success = tgt.proxy_url(|message| {
        if message[0] == 0x21 && message.get(62) == Some(&0x21) {
            message[1..4].copy_from_slice(&[0x82, 0, 0]);
            message[44..48].copy_from_slice(&512_u32.to_be_bytes());
        }
    });
    tgt.env
        .soak(&empty_success, "-r 0,1K --include past-end")
        .fails_with(&["matrix/past-end"])
        .says("SCSI requires sense data");
    // Turn the response to ABORT TASK into a NOP-In that needs no reply.
    let ignores_aborts = tgt.proxy_url(|message| {
        if message[0] == 0x22 {
            message[0] = 0x20;
            message[20..24].fill(0xff);
        }
    });
    tgt.env
        .soak(&ignores_aborts, "-r 0,1K -W 3 --operations 1G")
        .fails_with(&["request/hang"])
        .says("the request to abort it");
}
