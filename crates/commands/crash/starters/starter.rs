//! A crash test for `brownout run`. Keep all data in the working directory.
//! To call your own crate, name it in the Cargo.toml beside this file.

use std::fs::{self, File};
use std::io::Write;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn save(count: u32) -> Result<()> {
    // YOUR CODE: save a version of the data that depends on `count`.
    let mut file = File::create("draft")?;
    file.write_all(format!("count {count}\n").as_bytes())?;
    file.sync_all()?;
    fs::rename("draft", "state")?;
    File::open(".")?.sync_all()?; // Remove this line to see a finding.
    Ok(())
}

fn load() -> Result<String> {
    // YOUR CODE: open the data as your program does after a restart, and return all of it.
    Ok(fs::read_to_string("state")?)
}

fn main() -> Result<()> {
    match std::env::args().nth(1).as_deref() {
        Some("setup") => save(0)?,
        Some("write") => {
            for count in 1..=2 {
                save(count)?;
                println!("saved {count}");
            }
        }
        _ => println!("{}", load()?),
    }
    Ok(())
}
