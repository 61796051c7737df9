//! Host name and user lookups that also work in a statically linked binary.
//!
//! glibc loads a shared module for each service in `/etc/nsswitch.conf`, such as `mdns4` or `sss`.
//! In a static binary, a module brings in the machine's own C library as a second copy, which can
//! crash the process. Only the services `files` and `dns` need no module, since glibc 2.34.

use std::ffi::{c_char, c_int};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::process::Command;
use std::time::Duration;

use crate::{if_present, output_with_timeout};

const IS_STATIC_GLIBC: bool = cfg!(all(target_env = "gnu", target_feature = "crt-static"));
const GETENT_TIMEOUT: Duration = Duration::from_secs(20);

/// In a static binary, restricts lookups to the services that are built into glibc. Call this
/// before the first lookup, and before starting any thread.
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        /// Declared in glibc's `<nss.h>`. It overrides one line of `/etc/nsswitch.conf`.
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    if IS_STATIC_GLIBC {
        // The standard library reads `passwd` for the home directory if $HOME is not set.
        for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
            // SAFETY: both arguments are NUL-terminated strings that live for ever. The call fails
            // only for an unknown name, or if memory is exhausted.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}

/// Returns the addresses of `host`. If a static binary does not find the name in `/etc/hosts` or in
/// DNS, it asks the machine's `getent`, which can use the other services.
pub fn resolve_host(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    match (host, port).to_socket_addrs() {
        Ok(addresses) => Ok(addresses.collect()),
        Err(error) if IS_STATIC_GLIBC && !host.starts_with('-') => {
            let addresses = resolve_with_getent(host, port)?;
            if addresses.is_empty() { Err(error) } else { Ok(addresses) }
        }
        Err(error) => Err(error),
    }
}

/// Returns no address if the name is unknown, or if `getent` is not installed.
fn resolve_with_getent(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut command = Command::new("getent");
    command.args(["ahosts", host]);
    let output = if_present(output_with_timeout(command, GETENT_TIMEOUT, 1 << 20))?;
    let mut addresses = Vec::new();
    for line in String::from_utf8_lossy(&output.map_or(Vec::new(), |it| it.stdout)).lines() {
        // Each address is listed once for each type of socket.
        if let [address, "STREAM", ..] = line.split_whitespace().collect::<Vec<_>>()[..] {
            addresses.extend((address, port).to_socket_addrs()?);
        }
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn getent_and_the_c_library_agree_on_the_loopback_address() {
        let loopback = SocketAddr::from(([127, 0, 0, 1], 80));
        assert!(resolve_host("localhost", 80).unwrap().contains(&loopback));
        assert_eq!(resolve_with_getent("127.0.0.1", 80).unwrap(), [loopback]);
    }
}
