//! Real NBD servers.

use super::{EVERYTHING, NBD, Server};
use crate::support::{Lab, has};

#[test]
fn nbdkit_passes_with_every_option_on_and_only_the_range_changes() {
    if !has("nbdkit") {
        return;
    }
    let lab = Lab::new();
    lab.disk();
    let _server = Server::nbdkit(&lab, "file disk.img");
    lab.soak(NBD, EVERYTHING).is("PASS").says("on 3 lanes").says("structured, simple");
    lab.changed_only_the_range();
}

#[test]
fn so_do_its_older_handshakes_and_its_larger_blocks() {
    if !has("nbdkit") {
        return;
    }
    for (server, words) in [
        ("--oldstyle memory 4M", "version=0"),
        ("--mask-handshake=0 memory 4M", "version=1"),
        ("--no-sr memory 4M", "each; simple"),
        (
            "--filter=blocksize-policy memory 4M blocksize-minimum=4096 blocksize-maximum=64K blocksize-error-policy=error",
            "of 4096 bytes",
        ),
    ] {
        let lab = Lab::new();
        // With the oldest handshake, nbdkit 1.32 refuses every optional command that it advertises.
        lab.sh("printf 'quirk old\\nmatch version=0\\naction warn advertised\\nstatus confirmed' > brownout.quirks");
        let _server = Server::nbdkit(&lab, server);
        let ran = lab.soak(NBD, "-r 0,1K -Z").says(words).says("the final audit found");
        assert!(ran.ids("fail").is_empty(), "{}", ran.text);
    }
}

#[test]
fn qemu_nbd_passes_though_it_takes_one_client_and_exits_after_it() {
    if !has("qemu-nbd") {
        return;
    }
    let lab = Lab::new();
    lab.sh("qemu-img create -f qcow2 disk.qcow2 4M");
    let command = format!(
        "qemu-nbd -k {} --pid-file pid --discard unmap -x 'a b' disk.qcow2",
        lab.text("nbd.sock")
    );
    let _server = Server::start(&lab, &command, "pid");
    let ran = lab
        .soak("nbd+unix:///a%20b?socket=nbd.sock", "-r 0,8K -Z")
        .is("PASS")
        .says("on one connection");
    assert!(
        ran.ids("pass").contains(&"matrix/past-end-write")
            && ran.ids("skipped").contains(&"matrix/reopen")
    );
}

#[test]
fn a_block_status_that_hides_data_is_caught() {
    if !has("nbdkit") {
        return;
    }
    let lab = Lab::new();
    let _server = Server::nbdkit(&lab, "--filter=extentlist memory 4M extentlist=/dev/null");
    lab.soak(NBD, "-r 0,1K").finds(&["data/status"]);
}

#[test]
fn connections_that_share_no_cache_though_they_say_so_are_caught() {
    if !has("nbdkit") {
        return;
    }
    let lab = Lab::new();
    let _server = Server::nbdkit(
        &lab,
        "--filter=multi-conn tmpdisk 4M command='truncate -s $size $disk' multi-conn-mode=unsafe",
    );
    lab.soak(NBD, "-r 0,1K -w 1").finds(&["matrix/reopen"]).says("a new link does not see");
}

#[test]
fn writes_that_race_inside_a_block_of_the_servers_are_caught() {
    if !has("nbdkit") {
        return;
    }
    let lab = Lab::new();
    lab.disk();
    // It copies a block of 4 KiB out and back to change one sector, and takes no lock.
    lab.script(
        "plugin",
        r#"at="status=none iflag=skip_bytes,count_bytes,fullblock oflag=seek_bytes conv=notrunc bs=64K"
        case $1 in
          thread_model) echo parallel ;;
          get_size) stat -c %s disk.img ;;
          can_write) ;;
          pread) dd $at if=disk.img skip=$4 count=$3 ;;
          pwrite) [ $3 = 512 ] || exec dd $at of=disk.img seek=$4
            dd $at if=disk.img skip=$(($4 / 4096 * 4096)) count=4096 of=block.$$; sleep 0.05
            dd $at of=block.$$ seek=$(($4 % 4096)); dd $at if=block.$$ of=disk.img seek=$(($4 / 4096 * 4096)) ;;
          *) exit 2 ;;
        esac"#,
    );
    let _server = Server::nbdkit(&lab, "sh ./plugin");
    let run = |load: &str| lab.soak(NBD, &format!("-r 0,8 -w 1 {load} --include neighbours"));
    let serial = run("-q 1 --operations 40").is("COULD-NOT-RUN").says("the final audit found");
    assert_eq!(serial.ids("could-not-run"), ["matrix/neighbours"]);
    run("-q 4 --operations 1").finds(&["data/stale-generation"]).says("neighbours");
}

#[test]
fn tls_checks_the_server_and_shows_our_certificate() {
    if !has("nbdkit") || !has("openssl") {
        return;
    }
    let lab = Lab::new();
    lab.sh("key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -subj /CN=ca -keyout ca-key.pem -out ca-cert.pem
        for who in server client; do
          openssl req -x509 $key -subj /CN=$who -CA ca-cert.pem -CAkey ca-key.pem -keyout $who-key.pem -out $who-cert.pem \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false
        done");
    let _server =
        Server::nbdkit(&lab, "--tls=require --tls-certificates=. --tls-verify-peer memory 4M");
    // Not the whole disk: nbdkit 1.32 loses its place in the TLS stream when it refuses a write.
    let with = |parameters: &str| {
        lab.soak(&format!("nbds+unix:///?socket=nbd.sock{parameters}"), "-r 0,4K --operations 300")
    };
    with("&tls-certificates=.").is("PASS").says("over TLS");
    with("&tls-certificates=.&tls-hostname=other").is("COULD-NOT-RUN").says("not valid for name");
    with("&tls-certificates=.&tls-hostname=other&tls-verify-peer=0").is("PASS");
    with("").is("COULD-NOT-RUN").says("UnknownIssuer");
    lab.soak(NBD, "-r 0,8").is("COULD-NOT-RUN").says("Use the scheme nbds");
}

#[test]
fn a_server_that_restarts_is_reconnected_to() {
    if !has("nbdkit") {
        return;
    }
    let lab = Lab::new();
    lab.disk();
    let server = Server::nbdkit(&lab, "file disk.img");
    let soak = lab.soak_for_ever(NBD, "-r 0,8K --reconnect 60 --sink sink");
    drop(server);
    let _server = Server::nbdkit(&lab, "file disk.img");
    crate::support::eventually("the loss", || lab.read("sink").contains("reconnecting"));
    lab.sh(&format!("kill -INT {}", soak.id()));
    let ran = lab
        .judge(soak.wait_with_output().unwrap())
        .is("COULD-NOT-RUN")
        .says("cut short")
        .says("the final audit found");
    assert_eq!(ran.count("reconnections_count"), 1);
}

#[test]
fn a_limit_on_connections_is_could_not_run_only_if_the_user_chose_the_workers() {
    if !has("nbdkit") {
        return;
    }
    for (options, verdict) in [("", "WARN"), (" -w 4", "COULD-NOT-RUN")] {
        let lab = Lab::new();
        let _server = Server::nbdkit(&lab, "--filter=limit memory 4M limit=2");
        lab.soak(NBD, &format!("-r 0,64 --operations 50{options}")).is(verdict).says("took 2 of 4");
    }
}
