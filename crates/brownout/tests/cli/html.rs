//! Tests the `--html` report in Chromium.

mod browser;

use std::fs;

use serde_json::json;

use self::browser::Browser;
use crate::posix::FaultFs;
use crate::support::{BROWNOUT, CHECK, NO_DIRECTORY_SYNC, SETUP, TestEnv, eventually};

/// JavaScript that returns the lowest WCAG contrast ratio between any text and its background.
const CONTRAST: &str = r"(() => {
  const light = colour => colour.match(/[\d.]+/g).slice(0, 3).map(part => part / 255)
    .map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, place) => sum + part * [0.2126, 0.7152, 0.0722][place], 0.05);
  const behind = node => { const own = getComputedStyle(node).backgroundColor; return own.startsWith('rgba') ? behind(node.parentElement) : own; };
  return Math.min(...[...document.body.querySelectorAll('h1, p, a, dt, dd, td, th, pre, .badge, text')].map(node => {
    const pair = [light(getComputedStyle(node)[node.tagName == 'text' ? 'fill' : 'color']), light(behind(node))];
    return Math.max(...pair) / Math.min(...pair);
  }));
})()";

#[test]
fn a_crash_page_leads_with_the_fix_draws_the_loss_and_escapes_markup() {
    let env = TestEnv::new();
    let Some(mut browser) = Browser::start(&env) else { return };
    let hostile = "<img src=x onerror=alert(1)>\"<!--<script>&amp;";
    let markup = "</script></pre></title><script>alert(2)</script>\u{202e}";
    let check = format!("echo '{markup}'; {CHECK}");
    let workload = format!("echo > '{hostile}'; echo '{markup}' >&2; {NO_DIRECTORY_SYNC}");
    let options = ["--setup", SETUP, "--check", &check, "--evidence", "e", "--html", "live.html"];
    env.crash(&options, &workload).is("FAIL");
    env.run(&["report", &env.path_string("e"), "--html", "page.html"]);
    assert_eq!(env.read("page.html"), env.read("live.html"));

    browser.open(&env, "page.html");
    assert_eq!(browser.texts("h1"), ["FAIL"]);
    let next = browser.texts("#next").concat();
    assert!(next.contains("fsync the directory") && next.contains("brownout replay"), "{next}");
    assert!(browser.texts("#findings tr.lost").concat().contains("t -> f"));
    assert_eq!(browser.texts("#findings line.crash").len(), 1);
    assert!(browser.texts("#findings td.fail").concat().contains("different bytes within 0..4"));
    assert!(browser.texts("#figures td").contains(&hostile.to_owned()));
    let escaped = markup.replace('\u{202e}', "\\u{202e}");
    assert!(
        browser.texts("#findings dd").concat().contains(&escaped)
            && browser.texts("#rows pre").concat().contains(&escaped)
    );
    assert_eq!((browser.texts("script").len(), browser.texts("img").len()), (2, 0));
    let pages = ["light", "dark"].map(|scheme| {
        browser.call(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
        assert!(browser.evaluate(CONTRAST).as_f64().unwrap() >= 4.5, "{scheme}");
        browser.evaluate("getComputedStyle(document.body).backgroundColor")
    });
    assert_ne!(pages[0], pages[1]);

    // A run with no check command still shows its trace, and a run that never began has a page too.
    env.crash(&["--html", "bare.html"], "echo new > t; sync t .");
    browser.open(&env, "bare.html");
    assert_eq!(browser.texts("#figures h3"), ["The trace", "The paths that the trace touches"]);
    assert_eq!(browser.texts("#figures figure > svg path.sync").len(), 2);
    env.run(&["verify", "nowhere", "--html", "never.html"]);
    browser.open(&env, "never.html");
    assert!(
        browser.texts("h1") == ["COULD-NOT-RUN"]
            && browser.texts("#next").concat().contains("--evidence")
    );
    assert!(browser.violations.is_empty(), "{:?}", browser.violations);

    // Control: the Content Security Policy blocks an injected script, and this test notices that.
    fs::write(
        env.path("planted.html"),
        env.read("page.html").replace("<main>", "<main><script>alert(3)</script>"),
    )
    .unwrap();
    browser.open(&env, "planted.html");
    eventually("a Content Security Policy violation", || {
        browser.evaluate("true") == true && !browser.violations.is_empty()
    });
}

#[test]
fn a_hundred_thousand_checks_are_searched_and_paged_by_keyboard() {
    let env = TestEnv::new();
    let Some(mut browser) = Browser::start(&env) else { return };
    let start = json!({ "event": "started", "schema": "brownout.events/1", "command": "posix", "arguments": [], "seed": 1, "deny_warnings": false, "identities": {} });
    let mut events = format!("{start}\n");
    for number in 0..100_000 {
        let status = if number == 77_777 { "fail" } else { "pass" };
        events += &format!(
            r#"{{"event":"check","id":"call{}/case-{number}","status":"{status}","message":"m","quiet":true,"detail":{{"excerpt":[],"notes":[["rule","r"]]}}}}"#,
            number % 10
        );
        events.push('\n');
    }
    fs::create_dir(env.path("e")).unwrap();
    fs::write(env.path("e/events.jsonl"), events).unwrap();
    env.run_command(env.command(BROWNOUT).args(["report", "e", "--html", "page.html"])).is("FAIL");

    browser.open(&env, "page.html");
    assert!(browser.evaluate("document.querySelectorAll('*').length").as_u64().unwrap() < 1000);
    assert_eq!(browser.texts("#rows td")[1], "call7/case-77777");
    browser.press("/CASE-7777");
    assert_eq!(browser.texts("#shown"), ["1 to 11 of 11"]);
    // Tab to the status filter, choose FAIL, then open the first row.
    browser.press("\t\tF\t\r");
    assert_eq!(browser.texts("#rows details[open] pre").concat().trim(), "rule  r");
    assert_eq!(browser.texts("#shown"), ["1 to 1 of 1"]);

    env.run(&["verify", "e", "--html", "other.html"]);
    browser.open(&env, "other.html");
    browser.open(&env, "page.html");
    browser.press(&format!("/\tcall3\t{}\t\t\r", "\t".repeat(50)));
    assert_eq!(browser.texts("#shown"), ["51 to 100 of 10000"]);
    assert!(browser.violations.is_empty(), "{:?}", browser.violations);
}

#[test]
fn posix_soak_and_bench_each_draw_their_own_figures() {
    let Some(faulty) = FaultFs::new() else { return };
    let env = &faulty.0;
    let Some(mut browser) = Browser::start(env) else { return };
    faulty
        .posix("rmdir-errno", &["--include", "rmdir/on-*,mkdir/on-*", "--html", "posix.html"])
        .is("FAIL");
    browser.open(env, "posix.html");
    assert_eq!(browser.texts("#rows td")[3..5], ["EEXIST or ENOTEMPTY", "EBUSY"]);
    assert_eq!(browser.texts("#group option"), ["all", "kernel", "mkdir", "rmdir"]);

    fs::write(env.path("disk"), vec![0; 1 << 20]).unwrap();
    let damage = "dd if=/dev/urandom of=disk bs=512 seek=100 count=8 conv=notrunc";
    let soak = "soak disk -d -y -r 0,2K -t 1s --cache buffered --ledger promises --html soak.html --power-cycle";
    env.run(&[&soak.split(' ').collect::<Vec<_>>()[..], &[damage]].concat());
    browser.open(env, "soak.html");
    assert_eq!(
        browser.texts("#figures h3"),
        ["Throughput", "Latency", "Bad sectors", "Broken promises"]
    );
    assert!(browser.texts("#figures figure > svg polyline").len() >= 6);

    let family = "bench throughput --on tmp --size 8M --all --pairs 3 --warmup 0 --html bench.html";
    env.run(&family.split(' ').collect::<Vec<_>>());
    browser.open(env, "bench.html");
    assert_eq!(browser.texts("#figures figure:first-of-type > svg circle").len(), 3);
    assert!(browser.violations.is_empty(), "{:?}", browser.violations);
}
