//! Lists the kernel modules, programs and files that a plan needs inside its guest.

use brownout_block::FsSpec;
use brownout_vm::GuestNeeds;

use crate::manifest::FixtureManifest;
use crate::tree::REFERENCE_FILESYSTEMS;
use crate::{FsMatrixOptions, FsPlan, FsTask, Result, RoundtripPeer, TreeFileSource};

pub(crate) fn guest_needs(plan: &FsPlan) -> Result<GuestNeeds> {
    let (description, mut needs) = (plan.filesystem.description()?, GuestNeeds::default());
    needs.add_description(&description);
    needs.helper_modules = match plan.task {
        FsTask::Fuzz(_) | FsTask::Matrix(_) | FsTask::Boot => vec!["virtio_blk"],
        FsTask::Crash(_) | FsTask::Log(_) | FsTask::Errors(_) => vec!["loop", "fuse"],
        _ => vec!["loop"],
    };
    match &plan.task {
        FsTask::Log(task) => {
            needs.files.extend(task.image.iter().chain([&task.log]).cloned());
            needs.commands.extend(task.check.clone());
        }
        FsTask::Fixtures(task) => {
            for path in &task.manifests {
                let image = task.image_path(path, &FixtureManifest::load(path)?);
                needs.files.extend([path.clone(), image]);
            }
            needs.files.extend(task.from.clone());
            // Copy in any output file that already exists, so the guest refuses to overwrite it.
            needs.files.extend(task.output_paths().into_iter().flatten());
        }
        FsTask::Roundtrip(Some(RoundtripPeer::Described(peer))) => {
            needs.add_description(&peer.description()?)
        }
        FsTask::Roundtrip(Some(RoundtripPeer::Commands { read, write })) => {
            needs.commands.extend(write.iter().chain([read]).cloned());
        }
        FsTask::Roundtrip(None) => {
            if let Some(name) = &description.peer {
                needs.add_filesystem(&FsSpec::find(name)?)?;
            }
        }
        FsTask::Tree(TreeFileSource::Copy(dir)) => {
            needs.files.push(dir.clone());
            for name in REFERENCE_FILESYSTEMS {
                needs.add_filesystem(&FsSpec::find(name)?)?;
            }
        }
        FsTask::Run(argv) => needs.commands.extend(argv.iter().flat_map(|arg| {
            // An argument may be a script, as after `sh -c`.
            [arg.clone(), brownout_report::command_line([arg.as_str()])]
        })),
        FsTask::Matrix(FsMatrixOptions { peer: Some(peer), .. }) => {
            needs.add_description(&peer.description()?)
        }
        FsTask::Boot => needs.commands.push("mount".to_owned()),
        FsTask::Full => needs.commands.push("sync".to_owned()),
        _ => {}
    }
    Ok(needs)
}
