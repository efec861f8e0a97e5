//! Groups of threads, with an all-gather through memory.

use std::sync::{Arc, Barrier, Mutex};

use super::verbs::{REACHABLE, Rig};
use super::*;
use crate::control::tests::namespaces::{in_a_new_network, ip, move_to_another_host};
use crate::proto::wire::Address;
use crate::{Communicator, Result, Status};

/// Runs `rank` on a thread for each config, and returns what each gave.
fn launch<T: Send>(configs: &[Config], rank: impl Fn(&Context, Result<Communicator>) -> T + Sync) -> Vec<T> {
    launch_with(configs.len(), |number| Context::new(&configs[number]).unwrap(), rank)
}

/// The same, where each thread makes its context with `open`.
pub(super) fn launch_with<T: Send>(
    size: usize,
    open: impl Fn(usize) -> Context + Sync,
    rank: impl Fn(&Context, Result<Communicator>) -> T + Sync,
) -> Vec<T> {
    let (parts, step) = (Arc::new(Mutex::new(vec![Vec::new(); size])), Arc::new(Barrier::new(size)));
    std::thread::scope(|scope| {
        let threads = (0..size).map(|number| {
            let (parts, step, open, rank) = (parts.clone(), step.clone(), &open, &rank);
            let all_gather = move |mine: &[u8], all: &mut [u8]| {
                parts.lock().unwrap()[number] = mine.to_vec();
                step.wait();
                all.copy_from_slice(&parts.lock().unwrap().concat());
                step.wait();
                Ok(())
            };
            scope.spawn(move || {
                let context = open(number);
                rank(&context, Communicator::new(&context, number as u32, size as u32, all_gather))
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
fn a_barrier_that_timed_out_succeeds_after_the_late_rank_has_passed_and_left() {
    for path in PATHS {
        let late = Barrier::new(2);
        launch(&vec![config(path); 2], |_, group| {
            let group = group.unwrap();
            if group.rank() == 1 {
                late.wait();
                return group.barrier(PATIENCE).unwrap();
            }
            assert_eq!(group.barrier(Duration::from_millis(200)).unwrap_err().status(), Status::TimedOut);
            late.wait();
            eventually(|| group.connections()[1].flush(0, PATIENCE).is_err());
            assert_eq!(group.barrier(PATIENCE), Ok(()), "{path}");
            assert_eq!(group.barrier(PATIENCE).unwrap_err().status(), Status::PeerLost, "{path}");
        });
    }
}

#[test]
fn a_barrier_that_timed_out_fails_after_the_late_rank_has_left_without_it() {
    let late = Barrier::new(2);
    launch(&vec![config(Path::Tcp); 2], |_, group| {
        let group = group.unwrap();
        if group.rank() == 0 {
            assert_eq!(group.barrier(Duration::from_millis(200)).unwrap_err().status(), Status::TimedOut);
        }
        late.wait();
        if group.rank() == 0 {
            eventually(|| group.connections()[1].flush(0, PATIENCE).is_err());
            assert_eq!(group.barrier(PATIENCE).unwrap_err().status(), Status::PeerLost);
        }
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

#[test]
fn a_group_that_outnumbers_one_ranks_peers_is_refused_by_all() {
    let errors = launch(&[config(Path::Tcp), Config { peers: 1, ..config(Path::Tcp) }], |_, group| group.unwrap_err());
    for error in errors {
        let names_the_setting = error.to_string().contains("it has 2 ranks, and PEAL_PEERS is 1");
        assert!(error.status() == Status::LimitReached && names_the_setting, "{error}");
    }
}

#[test]
fn the_last_rank_to_arrive_may_end_as_soon_as_its_barrier_does() {
    launch(&vec![config(Path::Loopback); 2], |context, group| {
        let (group, waits) = (group.unwrap(), context.alloc(8).unwrap());
        let theirs = group.import_all(&waits).unwrap();
        if group.rank() == 0 {
            // The first call sends this rank's arrival.
            assert_eq!(group.barrier(Duration::from_millis(20)).unwrap_err().status(), Status::TimedOut);
            theirs[1].signal_add(0, 1, 0, PROMPT).unwrap();
            assert_eq!(group.barrier(PATIENCE), Ok(()));
        } else {
            let link = group.connections()[0].faults().unwrap();
            link.delay(Duration::from_millis(200));
            waits.wait_signal(0, crate::Compare::Eq, 1, PATIENCE).unwrap();
            group.barrier(PATIENCE).unwrap();
            link.cut();
        }
    });
}

/// Has every rank add to every rank's word, and gives the path of all those adds.
fn add_to_all(context: &Context, group: &Communicator) -> Path {
    let mine = context.alloc(8).unwrap();
    let theirs = group.import_all(&mine).unwrap();
    theirs.iter().for_each(|remote| remote.signal_add(0, 1, 1, PROMPT).unwrap());
    group.barrier(PATIENCE).unwrap();
    assert_eq!(mine.signal_read(0), Ok(theirs.len() as u64));
    assert!(theirs.iter().all(|remote| remote.path() == theirs[0].path()), "{theirs:?}");
    theirs[0].path()
}

#[test]
fn insisting_on_mapping_binds_the_users_imports_and_not_a_barriers_words() {
    let (_machine, process) = super::fake_gpu::process();
    let insists = Config { mapped: Mode::Yes, ..config(Path::Loopback) };
    // The CPU's rank cannot map the words in the other's GPU.
    let open = |number| match number {
        0 => Context::new(&insists).unwrap(),
        _ => super::fake_gpu::on_gpu(Path::Loopback, &process).unwrap(),
    };
    launch_with(2, open, |context, group| {
        let (group, mine) = (group.unwrap(), context.alloc(8).unwrap());
        let refusal = group.import_all(&mine).unwrap_err().to_string();
        assert!(refusal.contains("PEAL_MAPPED is yes, and it cannot be mapped"), "{refusal}");
        group.barrier(PATIENCE).unwrap();
    });
}

#[test]
fn a_rank_with_no_nic_takes_tcp_and_leaves_the_others_theirs() {
    for (modes, nic_paths) in [(["try"; 3], 3), (["try", "try", "no"], 2), (["try", "no", "no"], 0)] {
        // Every peer slot is taken, so the second connections need the slots of the first.
        let rig = Rig::new();
        let open = |number: usize| rig.context(&[REACHABLE, ("verbs", modes[number]), ("peers", "3")]);
        launch_with(3, open, |context, group| {
            let (group, mine) = (group.unwrap(), context.alloc(8).unwrap());
            let theirs = group.import_all(&mine).unwrap();
            theirs.iter().for_each(|remote| remote.signal_add(0, 1, 1, PROMPT).unwrap());
            group.barrier(PATIENCE).unwrap();
            assert_eq!(mine.signal_read(0), Ok(3));
            let path = |rank: u32| if rank.max(group.rank()) < nic_paths { Path::Verbs } else { Path::Tcp };
            assert_eq!(Vec::from_iter(theirs.iter().map(crate::Import::path)), [0, 1, 2].map(path));
            if (group.rank(), nic_paths) == (2, 2) {
                assert_eq!(group.connections()[0].why_not(Path::Verbs), Some("verbs is turned off here"));
            }
            group.barrier(PATIENCE).unwrap();
        });
    }
}

#[test]
fn a_group_that_spans_hosts_listens_for_them_even_with_only_ipv6_between() {
    in_a_new_network(|| {
        let wired = Barrier::new(2);
        let open = |number: usize| {
            if number == 1 {
                move_to_another_host();
            }
            wired.wait();
            let name = ["near", "far"][number];
            ip(&format!("address add fd00::{}/64 dev {name} nodad", number + 1));
            ["lo", name].iter().for_each(|name| ip(&format!("link set {name} up")));
            wired.wait();
            Context::new(&config(Path::Tcp)).unwrap()
        };
        launch_with(2, open, |context, group| {
            let (group, address) = (group.unwrap(), Address::from_bytes(&context.address()).unwrap());
            let ips: Vec<_> = address.endpoints().iter().map(|endpoint| endpoint.ip().to_string()).collect();
            assert_eq!(ips, ["127.0.0.1".into(), format!("fd00::{}", group.rank() + 1)]);
            assert_eq!(add_to_all(context, &group), Path::Tcp);
        });
    });
}

#[test]
fn a_barrier_learns_of_a_lost_rank_while_the_work_queue_is_blocked() {
    let done = Barrier::new(2);
    let outcomes = launch(&vec![config(Path::Loopback); 2], |context, group| {
        let (group, (hold, held)) = (group.unwrap(), std::sync::mpsc::channel::<()>());
        if group.rank() == 1 {
            done.wait();
            return None;
        }
        context.runtime().work_queue.run(move || held.recv().or(Ok(())));
        let outcome = std::thread::scope(|scope| {
            let waiting = scope.spawn(|| group.barrier(PATIENCE));
            std::thread::sleep(Duration::from_millis(50));
            group.connections()[1].faults().unwrap().cut();
            waiting.join().unwrap()
        });
        drop(hold);
        done.wait();
        Some(outcome.unwrap_err().status())
    });
    assert_eq!(outcomes[0], Some(Status::PeerLost));
}
