//! Tests that need their own process, because they set the global allocator or the environment.

use std::process::Command;

use brownout_sim::work::{Counted, CountingAllocator, Work};
use brownout_sim::{Crash, CrashTest, Fs, SimFs};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

#[test]
fn allocations_in_the_backend_and_on_other_threads_are_not_counted() {
    let fs = Counted::new(SimFs::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (0..100_000).for_each(|n| drop(std::hint::black_box(Box::new(n)))));
        let (_, receipt) =
            fs.measure(|| fs.write("f", std::hint::black_box(vec![7; 100])).unwrap());
        assert_eq!(
            [Work::Allocations, Work::AllocatedBytes].map(|work| receipt.get(work)),
            [Some(1), Some(100)]
        );
    });
}

#[test]
fn copying_and_crashing_allocate_no_more_for_a_large_filesystem() {
    let cost = |files: usize| {
        let fs = SimFs::new();
        (0..files).for_each(|n| fs.write(n.to_string(), [1; 100]).unwrap());
        fs.sync_everything();
        drop(fs.crash(Crash::LoseAll));
        fs.write("0", "new").and(fs.rename("0", "1")).unwrap();
        let of = |work: &dyn Fn() -> SimFs| {
            Counted::new(()).measure(work).1.get(Work::AllocatedBytes).unwrap()
        };
        [of(&|| fs.fork()), of(&|| fs.crash(Crash::LoseAll))]
    };
    let ([small_fork, small_crash], [large_fork, large_crash]) = (cost(10), cost(20_000));
    assert_eq!(small_fork, large_fork);
    assert!(large_crash < 2 * small_crash, "{large_crash} against {small_crash}");
}

#[test]
fn brownout_seed_replays_a_test() {
    if std::env::var_os("AS_CHILD").is_some() {
        let workload = |fs: &SimFs| {
            Ok(fs
                .write(format!("f{}", fs.seed() % 1000), "new")
                .map(|()| fs.acknowledge("saved"))?)
        };
        let check = |files: usize, fs: &SimFs| {
            if files < fs.acknowledged().len() { panic!("lost") } else { Ok(()) }
        };
        CrashTest::new(workload, |fs| Ok(fs.read_dir(".")?.len()), check).run();
    }
    let run = |seed: &str| {
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child
            .args(["--test-threads=2", "--exact", "brownout_seed_replays_a_test"])
            .env("AS_CHILD", "1")
            .env("BROWNOUT_SEED", seed)
            .output()
            .unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert_eq!(
            (output.status.success(), text.matches("panicked at").count() <= 2),
            (false, true),
            "{text}"
        );
        text[text.find("brownout-sim, seed").unwrap()..text.find("brownout: RESULT").unwrap()]
            .to_owned()
    };
    let first = run("");
    let (seed, rest) = first.split_once("BROWNOUT_SEED=").unwrap().1.split_once(' ').unwrap();
    assert!(rest.starts_with("cargo test brownout_seed_replays_a_test\n"), "{first}");
    assert_eq!(run(seed), first);
    assert_ne!(run(""), first);
    assert!(run("seven").contains("COULD-NOT-RUN  BROWNOUT_SEED is \"seven\""));
}
