//! Measures `brownout crash` against its peers, in one run: `cargo bench --bench crash [NAME]`.
//!
//! It needs sqlite3, PostgreSQL, strace and GNU time. `docs/performance.md` has the method and the figures.
#![allow(
    clippy::unwrap_used,
    clippy::print_stdout,
    reason = "a benchmark prints, and stops at any surprise"
)]

mod enumeration;
mod large;
mod library;
mod postgresql;
mod recording;
#[path = "../rounds/mod.rs"]
mod rounds;
mod states;
mod store;
mod support;

fn main() {
    if library::play_part() {
        return;
    }
    // Cargo's library path would slow the start of every process, on both sides.
    if std::env::var_os("LD_LIBRARY_PATH").is_some() {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        assert!(
            again
                .args(std::env::args_os().skip(1))
                .env_remove("LD_LIBRARY_PATH")
                .status()
                .unwrap()
                .success()
        );
        return;
    }
    let only = std::env::args().skip(1).find(|word| !word.starts_with('-'));
    let benchmarks: [(&str, fn()); 6] = [
        ("states", states::run),
        ("recording", recording::run),
        ("enumeration", enumeration::run),
        ("library", library::run),
        ("large", large::run),
        ("postgresql", postgresql::run),
    ];
    for (name, run) in
        benchmarks.into_iter().filter(|(name, _)| only.as_deref().is_none_or(|only| only == *name))
    {
        println!("\n{name}");
        run();
    }
}
