//! Crash-tests the redb database through its `StorageBackend` trait. Run it with `cargo run
//! --release --example redb`.
#![allow(clippy::print_stdout, reason = "it shows its reports")]

use brownout_sim::{CrashTest, File, Fs, OpenOptions, Outcome, SimFile, SimFs, StepResult};
use redb::{
    BackendError, Database, Durability, ReadableDatabase, ReadableTable, StorageBackend,
    TableDefinition,
};

const ORDERS: TableDefinition<'_, u64, &[u8]> = TableDefinition::new("orders");
const PLANNED: [u64; 4] = [1, 2, 3, 4];

#[derive(Debug)]
struct Backend(SimFile);

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.set_len(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.0.sync_data()?)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_all_at(data, offset)?)
    }
}

fn open(fs: &SimFs) -> StepResult<Database> {
    let file =
        fs.open_with("orders.redb", OpenOptions::new().read(true).write(true).create(true))?;
    Ok(Database::builder().create_with_backend(Backend(file))?)
}

fn value(order: u64) -> Vec<u8> {
    vec![order as u8; 700]
}

fn setup(fs: &SimFs) -> StepResult {
    let transaction = open(fs)?.begin_write()?;
    transaction.open_table(ORDERS)?;
    Ok(transaction.commit()?)
}

fn workload(fs: &SimFs, durability: Durability) -> StepResult {
    let database = open(fs)?;
    for order in PLANNED {
        let mut transaction = database.begin_write()?;
        transaction.set_durability(durability)?;
        transaction.open_table(ORDERS)?.insert(order, &*value(order))?;
        transaction.commit()?;
        fs.acknowledge(format_args!("committed {order}"));
    }
    Ok(())
}

fn check(database: Database, fs: &SimFs) -> StepResult<Outcome> {
    let mut found = Vec::new();
    for row in database.begin_read()?.open_table(ORDERS)?.iter()? {
        let (order, stored) = row?;
        assert_eq!(stored.value(), value(order.value()));
        found.push(order.value());
    }
    Outcome::of_prefix(&PLANNED, &found, fs.acknowledged().len())
}

fn test<'a>(durability: Durability) -> CrashTest<'a, Database> {
    CrashTest::new(move |fs| workload(fs, durability), open, check).setup(setup)
}

fn main() {
    for durability in [Durability::Immediate, Durability::None] {
        println!("== Durability::{durability:?}\n{}", test(durability).explore());
    }
}

#[test]
fn immediate_commits_survive_crashes_and_faults() {
    let report = test(Durability::Immediate).depth(1).max_states(300).min_coverage(0).run();
    assert!(report.faults() > 50 && report.committed() > 0 && report.rolled_back() > 0, "{report}");
}

#[test]
fn immediate_commits_survive_a_second_crash_and_a_kill() {
    test(Durability::Immediate).inject([]).max_states(150).min_coverage(0).run();
}

/// The repair trusts a commit whose pages it reads from the page cache, and discards the older one.
#[test]
fn a_restart_after_a_failed_sync_can_corrupt_the_database() {
    let test = test(Durability::Immediate).inject([brownout_sim::FaultKind::Eio]);
    let report = test.max_states(400).min_coverage(0).seed(1).explore();
    let id = "crash/recovery/after-a-failed-sync/lost-write/orders.redb";
    assert!(report.findings().iter().any(|finding| finding.id() == id), "{report}");
}

#[test]
fn commits_with_no_durability_are_lost_as_its_manual_says() {
    let report = test(Durability::None).inject([]).depth(1).max_states(50).explore();
    assert!(
        report.findings().iter().any(|finding| finding.id() == "crash/early-acknowledgement"),
        "{report}"
    );
}
