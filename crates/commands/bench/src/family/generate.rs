//! Generates the TOML text of the families that have no file: the quick form and the built-in ones.

use toml::Value;

use crate::{AdHocComparisonOptions, BuiltInFamily};

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

pub(crate) fn quick_family(options: &AdHocComparisonOptions) -> String {
    let prepare =
        options.prepare.as_ref().map(|command| format!("steps.prepare = {}\n", quoted(command)));
    format!(
        "{}limits.measure = \"{}\"\n{}baseline.command = {}\ncandidate.command = {}\n",
        include_str!("../../families/quick.toml"),
        humantime::format_duration(options.timeout),
        prepare.unwrap_or_default(),
        quoted(&options.baseline),
        quoted(&options.candidate),
    )
}

/// The family text of a built-in benchmark. The last of `locations` is the candidate, and any
/// before it is the baseline.
pub(crate) fn builtin_family(builtin: BuiltInFamily, locations: &[String], size: u64) -> String {
    let name = builtin.name();
    let text = builtin.template().replace("SIZE_BYTES", &size.to_string());
    let arms = locations.iter().rev().zip(["candidate", "baseline"]).map(|(location, arm)| {
        let location = quoted(location);
        format!("\n[{arm}]\nname = {location}\non = {location}\ncommand = '\"$BROWNOUT_PROGRAM\" {} {name}'\n", crate::HARNESS_SUBCOMMAND)
    });
    text + &arms.collect::<String>()
}
