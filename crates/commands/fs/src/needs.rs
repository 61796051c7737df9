//! What a plan needs in its guest.

use brownout_block::Filesystem;
use brownout_vm::Needs;

use crate::manifest::Manifest;
use crate::tree::REFERENCES;
use crate::{Error, Peer, Plan, Task, TreeTask};

pub(crate) fn needs(plan: &Plan) -> Result<Needs, Error> {
    let (description, mut needs) = (plan.filesystem.describe()?, Needs::default());
    needs.describe(&description);
    needs.helpers = match plan.task {
        Task::Fuzz(_) | Task::Matrix(_) | Task::Boot => vec!["virtio_blk"],
        Task::Crash(_) | Task::Log(_) | Task::Errors(_) => vec!["loop", "fuse"],
        _ => vec!["loop"],
    };
    match &plan.task {
        Task::Log(task) => {
            needs.files.extend(task.image.iter().chain([&task.log]).cloned());
            needs.commands.extend(task.check.clone());
        }
        Task::Fixtures(task) => {
            for path in &task.manifests {
                needs.files.extend([path.clone(), task.image_of(path, &Manifest::load(path)?)]);
            }
            // Those that exist must be seen, to be refused.
            needs
                .files
                .extend(task.from.iter().cloned().chain(task.outputs().into_iter().flatten()));
        }
        Task::Roundtrip(Some(Peer::Described(peer))) => needs.describe(&peer.describe()?),
        Task::Roundtrip(Some(Peer::Commands { read, write })) => {
            needs.commands.extend(write.iter().chain([read]).cloned());
        }
        Task::Roundtrip(None) => {
            if let Some(name) = &description.peer {
                needs.described(&Filesystem::find(name)?)?;
            }
        }
        Task::Tree(TreeTask::Copy(dir)) => {
            needs.files.push(dir.clone());
            for name in REFERENCES {
                needs.described(&Filesystem::find(name)?)?;
            }
        }
        Task::Run(words) => needs.commands.extend(words.iter().flat_map(|word| {
            // An argument may be a script, as after `sh -c`.
            [word.clone(), brownout_report::command_line([word.as_str()])]
        })),
        Task::Matrix(task) => {
            task.peer
                .iter()
                .try_for_each(|peer| peer.describe().map(|peer| needs.describe(&peer)))?;
        }
        Task::Boot => needs.commands.push("mount".to_owned()),
        Task::Full => needs.commands.push("sync".to_owned()),
        Task::Crash(_) | Task::Errors(_) | Task::Tree(_) | Task::Fuzz(_) => {}
    }
    Ok(needs)
}
