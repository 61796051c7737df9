//! Generates a seed for a run that was not given `--seed`.

use brownout_base::Seed;

use crate::Error;

/// Returns a random seed below 2^53, which every JSON parser can represent exactly.
pub fn random_seed() -> Result<Seed, Error> {
    getrandom::u64().map(|bits| Seed(bits >> 11)).map_err(Error::NoSeed)
}
