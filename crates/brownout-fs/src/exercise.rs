//! `fs run`: the user's own exerciser, on a fresh volume.

use std::path::Path;

use brownout_core::{Check, Status};
use brownout_sys::{Isolation, Job, Keeper};

use crate::Error;
use crate::engine::{Engine, check, doing, failure, say};

const USUAL_BYTES: u64 = 1 << 30;

pub(crate) fn exercise(engine: &Engine, words: &[String]) -> Result<(), Error> {
    let name = words.first().cloned().unwrap_or_default();
    let program = brownout_sys::find_program(name.as_ref(), &std::env::current_dir()?);
    let program = program.ok_or(Error::NoProgram(name.clone()))?;
    doing("trying the controls", None);
    let mut volume = engine.volume(engine.size(USUAL_BYTES), 1)?;
    engine.try_out(&mut volume)?;
    engine.trust();
    volume.mount()?;
    doing(format!("running {name}"), None);
    let variables: [(&str, &Path); 2] =
        [("BROWNOUT_DIR", &volume.dir), ("BROWNOUT_DEVICE", &volume.disks[0].device.path)];
    let seed = ("BROWNOUT_SEED".into(), engine.plan.seed.to_string().into());
    let job = Job {
        argv: [program.into()].into_iter().chain(words[1..].iter().map(Into::into)).collect(),
        cwd: volume.dir.clone().into(),
        env: variables
            .map(|(name, path)| (name.into(), path.into()))
            .into_iter()
            .chain([seed])
            .collect(),
        limit: engine.plan.filesystem.limit,
        spare_descendants: false,
    };
    let outcome = Keeper::start(&Isolation::default()).and_then(|mut keeper| keeper.run(&job));
    let outcome = outcome.map_err(brownout_volume::Error::from)?;
    let lines: Vec<&str> = outcome.output.lines().collect();
    check(match outcome.ending {
        brownout_sys::Ending::Exited(126 | 127) => {
            return Err(Error::NoProgram(format!("{name}: {}", lines.last().unwrap_or(&""))));
        }
        ending if ending.is_success() => {
            Check::new("program/ending", Status::Pass, format!("{name} {ending}"))
                .note("it ended with", lines[lines.len().saturating_sub(3)..].join("\n"))
        }
        ending => failure(
            "program/ending".to_owned(),
            &name,
            &format!("it {ending}\n{}", lines[lines.len().saturating_sub(20)..].join("\n")),
        ),
    });
    doing("unmounting", None);
    volume.unmount()?;
    volume.check()?;
    let checked = if volume.description.has_checker() { ", and checks clean" } else { "" };
    say("program/volume", Status::Pass, format!("the volume unmounts{checked}"));
    Ok(())
}
