//! What the errors of the host's waits say, and the counters. The conformance suite has what kernels leave.

use super::groups::launch_with;
use super::lists::Ends;
use super::*;
use crate::{Compare, ListOptions, WaitKind};

const BRIEF: Duration = Duration::from_millis(5);

#[test]
fn a_timeout_says_what_was_wanted_and_seen_and_what_was_never_rung() {
    let (_, process) = super::lists::fake_process();
    for ends in [Ends::on_cpu(Path::Tcp, 64), Ends::on_gpu(Path::Tcp, &process, (true, true), 64)] {
        let (context, region) = (&ends.contexts.0, &ends.source);
        region.write(16, &3_u64.to_ne_bytes()).unwrap();
        assert_eq!(region.wait_signal(16, Compare::Gt, 4, Duration::ZERO).unwrap_err().to_string(), "timed out");
        let wait = || region.wait_signal(16, Compare::Gt, 4, BRIEF).unwrap_err().to_string();
        let (start, peer) = (region.as_ptr(), ends.contexts.1.name());
        let plain =
            format!("timed out: a wait for a signal, at offset 16 of the region at {start:p}, wanted > 4 and saw 3");
        assert_eq!(wait(), plain);
        let [record] = &context.failed_waits().unwrap()[..] else { panic!("a poll leaves no record, and a wait one") };
        assert_eq!((record.operation, record.word, record.block), (WaitKind::Signal, Some((start as u64, 16)), None));

        (0..2).for_each(|_| ends.flag.signal_add(0, 1, 1, Flags::DEFER).unwrap());
        assert_eq!(
            wait(),
            format!("{plain}; this rank has 2 deferred posts to peer {peer:?} on channel 1 that were never rung")
        );
    }
}

#[test]
fn a_barrier_that_times_out_names_the_missing_rank() {
    let left = std::sync::Barrier::new(3);
    let open = |rank| Context::new(&Config { name: Some(format!("worker {rank}")), ..config(Path::Tcp) }).unwrap();
    launch_with(3, open, |_, group| {
        let group = group.unwrap();
        if group.rank() == 0 {
            let error = group.barrier(100 * BRIEF).unwrap_err().to_string();
            assert!(error.contains("waiting for rank 1 (\"worker 1\")"), "{error}");
        }
        left.wait();
    });
}

#[test]
fn counters_follow_each_channel_across_the_wrap_of_its_queue() {
    let mut config = config(Path::Tcp);
    config.name = Some("a \"quoted\" name\\".into());
    let open = || crate::internals::context_with_first_index(&config, u32::MAX - 2).unwrap();
    let ends = Ends::new((open(), open()), (false, false), 4096);
    let counts =
        |channel| ends.peer.counters(channel).map(|it| [it.posted, it.completed, it.deferred, it.bytes]).unwrap();
    (0..4).for_each(|_| ends.to.put(0, &ends.source, 0, 1000, 1, Flags::DEFER).unwrap());
    ends.to.put_value(0, 1, 4, 1, Flags::DEFER).unwrap();
    assert_eq!([counts(0), counts(1)], [[0; 4], [5, 0, 5, 0]]);
    ends.source.get(0, &ends.to, 0, 96, 1, PROMPT).and_then(|()| ends.peer.flush(1, PATIENCE)).unwrap();
    assert_eq!([counts(0), counts(1)], [[0; 4], [6, 6, 0, 4100]]);
    assert_eq!(ends.peer.counters(2).unwrap_err().status(), crate::Status::BadChannel);

    let json: serde_json::Value = serde_json::from_str(&ends.contexts.0.counters_json().unwrap()).unwrap();
    let peer = &json["peers"][0];
    assert_eq!((peer["name"].as_str(), peer["path"].as_str()), (config.name.as_deref(), Some("tcp")));
    assert_eq!([0, 1].map(|channel| peer["channels"][channel]["bytes"].as_u64()), [Some(0), Some(4100)]);

    let mapped = Ends::on_cpu(Path::Mapped, 4096);
    mapped.peer.put_list(&mapped.list(&[100, 200]), ListOptions::default()).unwrap();
    assert_eq!(mapped.peer.counters(0).map(|it| (it.posted, it.bytes)), Ok((0, 300)));
}
