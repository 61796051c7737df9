//! Drives headless Chromium through its remote debugging pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::support::{TestEnv, eventually, has_program};

const LAUNCH_SCRIPT: &str = "exec chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --host-resolver-rules='MAP * ~NOTFOUND' --window-size=1200,900 \
    --remote-debugging-pipe \"$@\" 3<&0 4>&1 </dev/null >/dev/null 2>&1";

pub(super) struct Browser {
    process: Child,
    responses: BufReader<ChildStdout>,
    session: Option<Value>,
    /// Events that a report must not cause: script errors, policy violations and network requests.
    pub(super) violations: Vec<Value>,
    _home: tempfile::TempDir,
}

impl Browser {
    pub(super) fn start(env: &TestEnv) -> Option<Self> {
        if !has_program("chromium") {
            return None;
        }
        let (home, mut command) = (tempfile::tempdir().unwrap(), env.command("sh"));
        command
            .args(["-c", LAUNCH_SCRIPT, "sh"])
            .arg(format!("--user-data-dir={}", home.path().display()));
        command
            .args(brownout_sys::is_root().then_some("--no-sandbox"))
            .env("TMPDIR", home.path())
            .env("HOME", home.path());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let responses = BufReader::new(process.stdout.take().unwrap());
        let mut this =
            Self { process, responses, session: None, violations: Vec::new(), _home: home };
        let target =
            this.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        this.session =
            Some(
                this.call("Target.attachToTarget", json!({ "targetId": target, "flatten": true }))
                    ["sessionId"]
                    .take(),
            );
        for domain in ["Page", "Runtime", "Log", "Network"] {
            this.call(&format!("{domain}.enable"), json!({}));
        }
        Some(this)
    }

    pub(super) fn call(&mut self, method: &str, params: Value) -> Value {
        let mut request = json!({ "id": 1, "method": method, "params": params });
        self.session.iter().for_each(|session| request["sessionId"] = session.clone());
        write!(self.process.stdin.as_ref().unwrap(), "{request}\0").unwrap();
        loop {
            let mut bytes = Vec::new();
            self.responses.read_until(0, &mut bytes).unwrap();
            let mut message: Value =
                serde_json::from_slice(bytes.strip_suffix(&[0]).unwrap()).unwrap();
            match message["method"].as_str() {
                None if message["error"].is_null() => return message["result"].take(),
                None | Some("Page.javascriptDialogOpening") => panic!("{method}: {message}"),
                Some("Network.requestWillBeSent") if message["params"]["type"] == "Document" => {}
                Some(
                    "Runtime.exceptionThrown" | "Log.entryAdded" | "Network.requestWillBeSent",
                ) => self.violations.push(message),
                Some(_) => {}
            }
        }
    }

    pub(super) fn open(&mut self, env: &TestEnv, page: &str) {
        let url = format!("file://{}", env.path_string(page));
        self.call("Page.navigate", json!({ "url": url }));
        eventually("the page", || {
            self.evaluate(&format!("location.href == '{url}' && document.readyState == 'complete'"))
                == true
        });
    }

    pub(super) fn evaluate(&mut self, expression: &str) -> Value {
        self.call("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true }))["result"]["value"].take()
    }

    /// The text of each element that matches `selector`.
    pub(super) fn texts(&mut self, selector: &str) -> Vec<String> {
        let found = self.evaluate(&format!(
            "[...document.querySelectorAll('{selector}')].map(found => found.textContent)"
        ));
        serde_json::from_value(found).unwrap()
    }

    /// Presses each of `keys`. A tab character presses Tab, and a carriage return presses Enter.
    pub(super) fn press(&mut self, keys: &str) {
        for character in keys.chars() {
            let (key, code) = match character {
                '\t' => ("Tab".to_owned(), 9),
                '\r' => ("Enter".to_owned(), 13),
                _ => (character.to_string(), 0),
            };
            for kind in ["keyDown", "keyUp"] {
                let event = json!({ "type": kind, "key": key, "text": character.to_string(), "windowsVirtualKeyCode": code });
                self.call("Input.dispatchKeyEvent", event);
            }
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // `wait` closes the debugging pipe, which makes Chromium exit.
        self.process.wait().unwrap();
    }
}
