//! Seeds for runs that were not given one.

use brownout_base::Seed;

use crate::Error;

/// A new seed. It is below 2^53, so that every JSON reader keeps it exact.
pub fn fresh_seed() -> Result<Seed, Error> {
    getrandom::u64().map(|bits| Seed(bits >> 11)).map_err(Error::NoSeed)
}
