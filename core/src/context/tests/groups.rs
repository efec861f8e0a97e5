//! Groups of threads, with an all-gather through memory.

use std::sync::{Arc, Barrier, Mutex};

use super::*;
use crate::{Group, Result, Status};

/// Runs `rank` on a thread for each config, and returns what each gave.
fn launch<T: Send>(configs: &[Config], rank: impl Fn(&Context, Result<Group>) -> T + Sync) -> Vec<T> {
    let (parts, step) = (Arc::new(Mutex::new(vec![Vec::new(); configs.len()])), Arc::new(Barrier::new(configs.len())));
    std::thread::scope(|scope| {
        let threads = configs.iter().enumerate().map(|(number, config)| {
            let (parts, step, rank) = (parts.clone(), step.clone(), &rank);
            let all_gather = move |mine: &[u8], all: &mut [u8]| {
                parts.lock().unwrap()[number] = mine.to_vec();
                step.wait();
                all.copy_from_slice(&parts.lock().unwrap().concat());
                step.wait();
                Ok(())
            };
            scope.spawn(move || {
                let context = Context::new(config).unwrap();
                rank(&context, Group::new(&context, number as u32, configs.len() as u32, all_gather))
            })
        });
        threads.collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_barrier_flushes_every_channel_and_holds_every_rank() {
    for path in PATHS {
        launch(&vec![config(path); 3], |context, group| {
            let (group, mine) = (group.unwrap(), context.alloc(24).unwrap());
            let theirs = group.import_all(&mine).unwrap();
            assert!(theirs.iter().all(|remote| remote.path() == path));
            for round in 1..=30 {
                for remote in &theirs {
                    remote.put_value(u64::from(group.rank()) * 8, round, 8, round as u32 % 2, Flags::DEFER).unwrap();
                }
                group.barrier(PATIENCE).unwrap();
                assert_eq!([0, 8, 16].map(|offset| mine.signal_read(offset).unwrap()), [round; 3]);
                // SAFETY: on a CPU rank a thread is a kernel, and the group outlives the call.
                unsafe { peal_device::barrier(peal_device::Thread, group.handle(), peal_device::FOREVER) }.unwrap();
            }
        });
    }
}

#[test]
fn a_barrier_that_timed_out_goes_on_at_the_next_call() {
    let late = Barrier::new(2);
    launch(&vec![config(Path::Tcp); 2], |_, group| {
        let group = group.unwrap();
        if group.rank() == 0 {
            assert_eq!(group.barrier(Duration::from_millis(20)).unwrap_err().status(), Status::TimedOut);
        }
        late.wait();
        group.barrier(PATIENCE).unwrap();
        if group.rank() == 0 {
            assert_eq!(group.barrier(Duration::from_millis(20)).unwrap_err().status(), Status::TimedOut);
        }
        late.wait();
    });
}

#[test]
fn a_barrier_ends_when_a_rank_leaves_although_another_is_slow() {
    let done = Barrier::new(2);
    let outcomes = launch(&vec![config(Path::Loopback); 3], |_, group| {
        let group = group.unwrap();
        let outcome = (group.rank() == 0).then(|| group.barrier(PATIENCE).unwrap_err().status());
        if group.rank() != 2 {
            done.wait();
        }
        outcome
    });
    assert_eq!(outcomes[0], Some(Status::PeerLost));
}

#[test]
fn one_ranks_failure_fails_them_all_and_says_whose() {
    let configs = [config(Path::Tcp), Config { regions: 1, ..config(Path::Tcp) }];
    let errors = launch(&configs, |_, group| group.unwrap_err());
    assert!(
        errors.iter().all(|error| error.status() == Status::LimitReached && error.to_string().contains("PEAL_REGIONS"))
    );
    assert!(errors[0].to_string().contains("rank 1 failed"), "{}", errors[0]);
}
