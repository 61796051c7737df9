//! The families that brownout writes: that of the quick form, and the built-in ones.

use toml::Value;

use crate::{Quick, Storage};

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

pub(crate) fn quick(quick: &Quick) -> String {
    let prepare =
        quick.prepare.as_ref().map(|command| format!("steps.prepare = {}\n", quoted(command)));
    format!(
        "{}limits.measure = \"{}\"\n{}baseline.command = {}\ncandidate.command = {}\n",
        include_str!("../../families/quick.toml"),
        humantime::format_duration(quick.timeout),
        prepare.unwrap_or_default(),
        quoted(&quick.baseline),
        quoted(&quick.candidate),
    )
}

/// The last of `places` is the candidate.
pub(crate) fn storage(storage: Storage, places: &[String], size: u64) -> String {
    let (name, text) = (storage.name(), storage.family().replace("SIZE_BYTES", &size.to_string()));
    let arms = places.iter().rev().zip(["candidate", "baseline"]).map(|(place, arm)| {
        let place = quoted(place);
        format!("\n[{arm}]\nname = {place}\non = {place}\ncommand = '\"$BROWNOUT_PROGRAM\" {} {name}'\n", crate::STORAGE)
    });
    text + &arms.collect::<String>()
}
