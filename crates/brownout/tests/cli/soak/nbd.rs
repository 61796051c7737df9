//! Tests against real NBD servers: nbdkit and qemu-nbd.

use super::{ALL_OPTIONS, NBD_URI, TestServer};
use crate::support::{TestEnv, has_program};

#[test]
fn nbdkit_passes_with_every_option_on_and_only_the_range_changes() {
    if !has_program("nbdkit") {
        return;
    }
    let env = TestEnv::new();
    env.create_disk();
    let _server = TestServer::nbdkit(&env, "file disk.img");
    env.soak(NBD_URI, ALL_OPTIONS).is("PASS").says("on 3 queues").says("structured, simple");
    env.assert_only_range_changed();
}

#[test]
fn nbdkit_passes_with_older_handshakes_and_larger_blocks() {
    if !has_program("nbdkit") {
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
        let env = TestEnv::new();
        // With the oldest handshake, nbdkit 1.32 refuses every optional command that it advertises.
        env.sh("printf 'quirk old\\nmatch version=0\\naction warn advertised\\nstatus confirmed' > brownout.quirks");
        let _server = TestServer::nbdkit(&env, server);
        let ran = env.soak(NBD_URI, "-r 0,1K -Z").says(words).says("the final audit found");
        assert!(ran.ids("fail").is_empty(), "{}", ran.text);
    }
}

#[test]
fn qemu_nbd_passes_though_it_takes_one_client_and_exits_after_it() {
    if !has_program("qemu-nbd") {
        return;
    }
    let env = TestEnv::new();
    env.sh("qemu-img create -f qcow2 disk.qcow2 4M");
    let command = format!(
        "qemu-nbd -k {} --pid-file pid --discard unmap -x 'a b' disk.qcow2",
        env.path_string("nbd.sock")
    );
    let _server = TestServer::start(&env, &command, "pid");
    let ran = env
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
    if !has_program("nbdkit") {
        return;
    }
    let env = TestEnv::new();
    let _server = TestServer::nbdkit(&env, "--filter=extentlist memory 4M extentlist=/dev/null");
    env.soak(NBD_URI, "-r 0,1K").fails_with(&["data/status"]);
}

#[test]
fn a_false_claim_of_multi_conn_is_detected() {
    if !has_program("nbdkit") {
        return;
    }
    let env = TestEnv::new();
    let _server = TestServer::nbdkit(
        &env,
        "--filter=multi-conn tmpdisk 4M command='truncate -s $size $disk' multi-conn-mode=unsafe",
    );
    env.soak(NBD_URI, "-r 0,1K -w 1")
        .fails_with(&["matrix/reopen"])
        .says("a new connection does not see");
}

#[test]
fn a_racy_read_modify_write_is_detected() {
    if !has_program("nbdkit") {
        return;
    }
    let env = TestEnv::new();
    env.create_disk();
    // To change one sector, this plugin reads and rewrites a 4 KiB block without locking it.
    env.script(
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
    let _server = TestServer::nbdkit(&env, "sh ./plugin");
    let run = |load: &str| env.soak(NBD_URI, &format!("-r 0,8 -w 1 {load} --include neighbours"));
    let serial = run("-q 1 --operations 40").is("COULD-NOT-RUN").says("the final audit found");
    assert_eq!(serial.ids("could-not-run"), ["matrix/neighbours"]);
    run("-q 4 --operations 1").fails_with(&["data/stale-generation"]).says("neighbours");
}

#[test]
fn tls_verifies_the_server_and_presents_a_client_certificate() {
    if !has_program("nbdkit") || !has_program("openssl") {
        return;
    }
    let env = TestEnv::new();
    env.sh("key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        openssl req -x509 $key -subj /CN=ca -keyout ca-key.pem -out ca-cert.pem
        for who in server client; do
          openssl req -x509 $key -subj /CN=$who -CA ca-cert.pem -CAkey ca-key.pem -keyout $who-key.pem -out $who-cert.pem \
            -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false
        done");
    let _server =
        TestServer::nbdkit(&env, "--tls=require --tls-certificates=. --tls-verify-peer memory 4M");
    // Use part of the disk: nbdkit 1.32 desynchronises its TLS stream when it refuses a write.
    let with = |parameters: &str| {
        env.soak(&format!("nbds+unix:///?socket=nbd.sock{parameters}"), "-r 0,4K --operations 50")
    };
    with("&tls-certificates=.").is("PASS").says("over TLS");
    with("&tls-certificates=.&tls-hostname=other").is("COULD-NOT-RUN").says("not valid for name");
    with("&tls-certificates=.&tls-hostname=other&tls-verify-peer=0").is("PASS");
    with("").is("COULD-NOT-RUN").says("UnknownIssuer");
    env.soak(NBD_URI, "-r 0,8").is("COULD-NOT-RUN").says("Use the scheme nbds");
}

#[test]
fn a_server_that_restarts_is_reconnected_to() {
    if !has_program("nbdkit") {
        return;
    }
    let env = TestEnv::new();
    env.create_disk();
    let server = TestServer::nbdkit(&env, "file disk.img");
    let soak = env.start_endless_soak(NBD_URI, "-r 0,8K --reconnect 60 --sink sink");
    drop(server);
    let _server = TestServer::nbdkit(&env, "file disk.img");
    crate::support::eventually("the loss", || env.read("sink").contains("reconnecting"));
    env.sh(&format!("kill -INT {}", soak.id()));
    let ran = env
        .verify_output(soak.wait_with_output().unwrap())
        .is("COULD-NOT-RUN")
        .says("was interrupted after")
        .says("the final audit found");
    assert_eq!(ran.count("reconnections_count"), 1);
}

#[test]
fn a_limit_on_connections_is_could_not_run_only_if_the_user_chose_the_workers() {
    if !has_program("nbdkit") {
        return;
    }
    for (options, verdict) in [("", "WARN"), (" -w 4", "COULD-NOT-RUN")] {
        let env = TestEnv::new();
        let _server = TestServer::nbdkit(&env, "--filter=limit memory 4M limit=2");
        env.soak(NBD_URI, &format!("-r 0,64 --operations 50{options}"))
            .is(verdict)
            .says("accepted 2 of 4");
    }
}
