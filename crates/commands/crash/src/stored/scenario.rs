//! A scenario to and from the first line of its trace.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;

use brownout_model::{Model, Reading, Rules};
use brownout_report::one_of;
use bytes::Bytes;

use super::format::{self, Range, Text, Words};
use crate::command::{Command, Server, Steps};
use crate::scenario::Scenario;
use crate::{ANY_REFUSAL, Role, Roles};

/// `stdin` is where its stdin has been stored.
pub(super) fn stored(scenario: &Scenario, stdin: Range) -> format::Scenario {
    let text = |word: &OsStr| Text::new(word.as_encoded_bytes());
    let words = |command: &Command| command.0.iter().map(|word| text(word)).collect();
    let (steps, reading) = (&scenario.steps, scenario.reading);
    format::Scenario {
        workload: words(&scenario.workload),
        program_sha256: scenario.program_sha256.clone(),
        stdin,
        env: scenario.env.iter().map(|(name, value)| (text(name), text(value))).collect(),
        data_dir: text(scenario.data.as_os_str()),
        port: scenario.port,
        recover: steps.recover.as_ref().map(words),
        server: steps.server.as_ref().map(|server| (words(&server.serve), words(&server.ready))),
        check: steps.check.as_ref().map(words),
        allow_refusals: !steps.refusals.is_empty(),
        refusal_types: steps.refusals.clone(),
        roles: format::Roles {
            roles: (scenario.roles.roles.iter())
                .map(|(role, glob)| (role.name().to_owned(), glob.clone()))
                .collect(),
            generations: scenario.roles.generations.clone(),
        },
        model: scenario.rules.model.name().to_owned(),
        stale_garbage: scenario.rules.stale_garbage,
        caveats: scenario.caveats.clone(),
        outside_files: scenario.outside_files.iter().map(|path| text(path.as_os_str())).collect(),
        opens_count: reading.opens,
        reads_count: reading.reads,
        read_bytes: reading.read_bytes,
    }
}

pub(super) fn restored(stored: format::Scenario, stdin: Bytes) -> Result<Scenario, String> {
    let word = |text: Text| OsString::from_vec(text.into_bytes());
    let command = |words: Words| Command(words.into_iter().map(word).collect());
    Ok(Scenario {
        workload: command(stored.workload),
        program_sha256: stored.program_sha256,
        stdin,
        env: stored.env.into_iter().map(|(name, value)| (word(name), word(value))).collect(),
        data: word(stored.data_dir).into(),
        port: stored.port,
        caveats: stored.caveats,
        outside_files: stored.outside_files.into_iter().map(|path| word(path).into()).collect(),
        reading: Reading {
            opens: stored.opens_count,
            reads: stored.reads_count,
            read_bytes: stored.read_bytes,
        },
        steps: Steps {
            recover: stored.recover.map(command),
            server: stored
                .server
                .map(|(serve, ready)| Server { serve: command(serve), ready: command(ready) }),
            check: stored.check.map(command),
            refusals: match stored.allow_refusals && stored.refusal_types.is_empty() {
                true => vec![ANY_REFUSAL.to_owned()],
                false => stored.refusal_types,
            },
        },
        roles: Roles {
            roles: (stored.roles.roles.into_iter())
                .map(|(role, glob)| Ok((one_of(&Role::ALL, Role::name, &role)?, glob)))
                .collect::<Result<_, String>>()?,
            generations: stored.roles.generations,
        },
        rules: Rules {
            model: one_of(&Model::ALL, Model::name, &stored.model)?,
            stale_garbage: stored.stale_garbage,
        },
    })
}
