//! What a benchmark needs in a guest.

use std::path::Path;

use brownout_block::Filesystem;
use brownout_vm::Needs;

use crate::family::Family;
use crate::{BenchOptions, Error, Quick, Subject};

/// The programs, files and modules that `options` name.
///
/// # Errors
/// If a family cannot be read, or a place is no filesystem. A guest has none of this machine's directories.
pub fn needs(options: &BenchOptions) -> Result<Needs, Error> {
    let mut needs = Needs { helpers: vec!["loop"], ..Needs::default() };
    let places: Vec<String> = match &options.subject {
        Subject::Quick(Quick { baseline, candidate, prepare, .. }) => {
            needs.commands.extend([baseline, candidate].into_iter().chain(prepare).cloned());
            Vec::new()
        }
        Subject::Storage(_, places, _) => places.clone(),
        Subject::File(path) => {
            let (text, home) =
                (brownout_report::read_text(path)?, path.parent().unwrap_or(Path::new("")));
            let family = Family::parse(&text, path, None)?;
            let sources = family.sources.iter().map(|source| home.join(source.get_ref()));
            needs.files.extend(sources.chain([path.clone()]));
            needs.home = home.to_owned();
            needs.commands.push(text);
            let cases = family.cases();
            let named = cases.iter().flat_map(|case| {
                family.sides().iter().filter_map(|&side| family.place(case, side))
            });
            let beside = |on: &String| {
                if on.contains(['.', '/']) {
                    home.join(on).display().to_string()
                } else {
                    on.clone()
                }
            };
            named.map(beside).collect()
        }
    };
    for place in places {
        needs.described(&Filesystem::find(&place)?)?;
    }
    Ok(needs)
}
