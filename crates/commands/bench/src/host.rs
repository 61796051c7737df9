//! What a reader of the figures must know of the machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;

use crate::records::Host;

/// Each makes a kernel much slower.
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

/// The rest of the first line of `text` that starts with `key`.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| line.strip_prefix(key))
        .map(|rest| rest.trim_matches([' ', '\t', ':', '"', '=']))
}

fn debug_options(config: &str) -> Vec<String> {
    let set = config.lines().filter_map(|line| line.strip_prefix("CONFIG_")?.strip_suffix("=y"));
    set.filter(|option| DEBUG_OPTIONS.contains(option)).map(str::to_owned).collect()
}

impl Host {
    pub(crate) fn read() -> Self {
        let kernel = brownout_sys::kernel_release();
        let packed = File::open("/proc/config.gz")
            .and_then(|file| io::read_to_string(flate2::read::GzDecoder::new(file)));
        let config = packed.or_else(|_| fs::read_to_string(format!("/boot/config-{kernel}"))).ok();
        let sources = [
            ("cpu", "/proc/cpuinfo", "model name"),
            ("memory", "/proc/meminfo", "MemTotal"),
            ("swap", "/proc/meminfo", "SwapTotal"),
            ("system", "/etc/os-release", "PRETTY_NAME"),
            ("load", "/proc/loadavg", ""),
            ("governor", "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", ""),
        ];
        let read = |(name, path, key): (&str, &str, &str)| {
            // brownout: allow(error-as-fact) a fact that is not known is left out
            Some((name.to_owned(), field(&fs::read_to_string(path).ok()?, key)?.to_owned()))
        };
        let mut facts: BTreeMap<String, String> = sources.into_iter().filter_map(read).collect();
        facts.extend(
            std::thread::available_parallelism()
                .ok()
                .map(|cores| ("cores".to_owned(), cores.to_string())),
        );
        Self { kernel, debug_options: config.as_deref().map(debug_options), facts }
    }

    pub(crate) fn is_debug(&self) -> bool {
        self.debug_options.as_ref().is_some_and(|options| !options.is_empty())
    }

    /// What goes beside the figures.
    pub(crate) fn kernel_line(&self) -> String {
        match &self.debug_options {
            None => format!(
                "{}, which may be a debug kernel: its configuration cannot be read",
                self.kernel
            ),
            Some(options) if options.is_empty() => {
                format!("{}, with no slow debug option", self.kernel)
            }
            Some(options) => format!("{}, a DEBUG KERNEL with {}", self.kernel, options.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debug_kernel_is_named_and_an_unknown_one_is_not_called_plain() {
        let config =
            "CONFIG_HAVE_ARCH_KASAN=y\n# CONFIG_KCSAN is not set\nCONFIG_PROVE_LOCKING=y\n";
        let host = Host {
            kernel: "7.3".to_owned(),
            debug_options: Some(debug_options(config)),
            facts: BTreeMap::new(),
        };
        assert_eq!(host.kernel_line(), "7.3, a DEBUG KERNEL with PROVE_LOCKING");
        assert!(
            Host { debug_options: None, ..host }.kernel_line().contains("may be a debug kernel")
        );
    }
}
