//! Collects the facts about the machine that are needed to interpret benchmark results.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;

use crate::records::HostInfo;

/// Kernel configuration options that make a kernel much slower.
const DEBUG_OPTIONS: [&str; 10] = [
    "PROVE_LOCKING",
    "LOCK_STAT",
    "DEBUG_LOCK_ALLOC",
    "KASAN",
    "KCSAN",
    "KMSAN",
    "KCOV",
    "DEBUG_KMEMLEAK",
    "DEBUG_OBJECTS",
    "DEBUG_PAGEALLOC_ENABLE_DEFAULT",
];

/// The value on the first line of `text` that starts with `key`, without separators or quotes.
pub(crate) fn value_of<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| line.strip_prefix(key))
        .map(|rest| rest.trim_matches([' ', '\t', ':', '"', '=']))
}

fn debug_options(config: &str) -> Vec<String> {
    let set = config.lines().filter_map(|line| line.strip_prefix("CONFIG_")?.strip_suffix("=y"));
    set.filter(|option| DEBUG_OPTIONS.contains(option)).map(str::to_owned).collect()
}

impl HostInfo {
    pub(crate) fn read() -> Self {
        let kernel = brownout_sys::kernel_release();
        let compressed = File::open("/proc/config.gz")
            .and_then(|file| io::read_to_string(flate2::read::GzDecoder::new(file)));
        let config =
            compressed.or_else(|_| fs::read_to_string(format!("/boot/config-{kernel}"))).ok();
        let sources = [
            ("cpu", "/proc/cpuinfo", "model name"),
            ("memory", "/proc/meminfo", "MemTotal"),
            ("swap", "/proc/meminfo", "SwapTotal"),
            ("system", "/etc/os-release", "PRETTY_NAME"),
            ("load", "/proc/loadavg", ""),
            ("governor", "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", ""),
        ];
        let read = |(name, path, key): (&str, &str, &str)| {
            // brownout: allow(error-as-fact) unknown host details are left out of the evidence
            Some((name.to_owned(), value_of(&fs::read_to_string(path).ok()?, key)?.to_owned()))
        };
        let mut facts: BTreeMap<String, String> = sources.into_iter().filter_map(read).collect();
        if let Ok(cores) = std::thread::available_parallelism() {
            facts.insert("cores".to_owned(), cores.to_string());
        }
        Self { kernel, debug_options: config.as_deref().map(debug_options), facts }
    }

    pub(crate) fn is_debug(&self) -> bool {
        self.debug_options.as_ref().is_some_and(|options| !options.is_empty())
    }

    /// The kernel's release and its slow debug options, for display beside the results.
    pub(crate) fn describe_kernel(&self) -> String {
        let kernel = &self.kernel;
        match self.debug_options.as_deref() {
            None => {
                format!("{kernel}, which may be a debug kernel: its configuration cannot be read")
            }
            Some([]) => format!("{kernel}, with no slow debug option"),
            Some(options) => format!("{kernel}, a DEBUG KERNEL with {}", options.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debug_kernel_is_flagged_and_so_is_an_unreadable_configuration() {
        let config =
            "CONFIG_HAVE_ARCH_KASAN=y\n# CONFIG_KCSAN is not set\nCONFIG_PROVE_LOCKING=y\n";
        let host = HostInfo {
            kernel: "7.3".to_owned(),
            debug_options: Some(debug_options(config)),
            facts: BTreeMap::new(),
        };
        assert_eq!(host.describe_kernel(), "7.3, a DEBUG KERNEL with PROVE_LOCKING");
        assert!(
            HostInfo { debug_options: None, ..host }
                .describe_kernel()
                .contains("may be a debug kernel")
        );
    }
}
