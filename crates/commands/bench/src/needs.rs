//! Works out what must be copied into a guest VM to run a benchmark there.

use std::path::Path;

use brownout_block::FsSpec;
use brownout_vm::GuestNeeds;

use crate::family::BenchFamily;
use crate::{AdHocComparisonOptions, BenchOptions, BenchSubject, Error};

/// The programs, files and kernel modules that the benchmark in `options` needs in a guest.
///
/// # Errors
/// Fails if the family cannot be read, or if an `on` is not a described filesystem. A guest cannot
/// use the host's directories.
pub fn guest_needs(options: &BenchOptions) -> Result<GuestNeeds, Error> {
    let mut needs = GuestNeeds { helper_modules: vec!["loop"], ..GuestNeeds::default() };
    let locations: Vec<String> = match &options.subject {
        BenchSubject::Quick(AdHocComparisonOptions { baseline, candidate, prepare, .. }) => {
            needs.commands.extend([baseline, candidate].into_iter().chain(prepare).cloned());
            Vec::new()
        }
        BenchSubject::BuiltIn(_, locations, _) => locations.clone(),
        BenchSubject::File(path) => {
            let text = brownout_report::read_text(path)?;
            let family_dir = path.parent().unwrap_or(Path::new(""));
            let family = BenchFamily::parse(&text, path, None)?;
            let sources = family.sources.iter().map(|source| family_dir.join(source.get_ref()));
            needs.files.extend(sources.chain([path.clone()]));
            needs.extra_dir = family_dir.to_owned();
            needs.commands.push(text);
            let cases = family.cases();
            let named = cases.iter().flat_map(|case| {
                family.sides().iter().filter_map(|&side| family.location(case, side))
            });
            let resolve = |on: &String| {
                if on.contains(['.', '/']) {
                    family_dir.join(on).display().to_string()
                } else {
                    on.clone()
                }
            };
            named.map(resolve).collect()
        }
    };
    for location in locations {
        needs.add_filesystem(&FsSpec::find(&location)?)?;
    }
    Ok(needs)
}
