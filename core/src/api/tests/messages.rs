//! A host operation that fails says which argument is wrong, and names its own path.

use super::lists::Ends;
use super::*;
use crate::{ListOptions, Result, SignalOp, Status, Strides};

#[test]
fn a_bad_range_is_named_with_its_side_offset_length_and_size() {
    for path in PATHS {
        let ends = Ends::on_cpu(path, 100);
        let Ends { to, flag, source, .. } = &ends;
        let rows: [(Result<()>, &str); _] = [
            (
                to.put(96, source, 0, 5, 0, PROMPT),
                "put: the destination: 5 bytes at offset 96 leave the peer's region of 100 bytes",
            ),
            (
                to.put(0, source, 99, 2, 0, PROMPT),
                "put: the source: 2 bytes at offset 99 leave the local region of 100 bytes",
            ),
            (
                source.get(0, to, 1, 100, 0, PROMPT),
                "get: the source: 100 bytes at offset 1 leave the peer's region of 100 bytes",
            ),
            (
                source.get(1, to, 0, 100, 0, PROMPT),
                "get: the destination: 100 bytes at offset 1 leave the local region of 100 bytes",
            ),
            (to.put_value(98, 0, 4, 0, PROMPT), "put_value: 4 bytes at offset 98 leave the peer's region of 100 bytes"),
            (flag.fetch_add(16, 1, 0).map(drop), "fetch_add: 8 bytes at offset 16 leave the peer's region of 16 bytes"),
            (flag.signal_set(4, 1, 0, PROMPT), "signal_set: the word at offset 4 is not on an 8-byte boundary"),
            (
                to.put_signal(0, source, 0, 8, flag, 24, SignalOp::Add, 1, 0, PROMPT),
                "put_signal: the signal: 8 bytes at offset 24 leave the peer's region of 16 bytes",
            ),
        ];
        rows.into_iter().for_each(|(outcome, message)| assert_eq!(outcome.unwrap_err().to_string(), message));
    }
}

#[test]
fn a_failed_put_names_its_own_path_and_an_import_its_signals() {
    for path in PATHS {
        let ends = Ends::on_cpu(path, 8);
        assert_eq!((ends.to.path(), ends.to.signal_path()), (path, path));
        ends.peer.session.lose(Status::PeerLost.into()).unwrap();
        let list = ends.peer.put_list(&[ends.element(0, 0, 8)], ListOptions::default());
        for error in [ends.to.put(0, &ends.source, 0, 8, 0, PROMPT).unwrap_err(), list.unwrap_err()] {
            assert!(
                error.to_string().contains(&format!("to peer {:?} over {path}: ", ends.peer.peer_name())),
                "{error}"
            );
        }
    }
}

#[test]
fn an_overlap_is_named_in_every_call_that_copies() {
    for path in PATHS {
        let context = Context::new(&config(path)).unwrap();
        let (region, own) = (context.alloc(64).unwrap(), context.connect(&context.address()).unwrap());
        let to = own.import(&region.key().unwrap()).unwrap();
        let element = crate::HostElement { dst: &to, dst_offset: 4, src: &region, src_offset: 0, bytes: 8 };
        let strides = Strides { dst_stride: 16, src_stride: 16, bytes: 4, count: 2 };
        let errors = [
            to.put(4, &region, 0, 8, 0, PROMPT).unwrap_err(),
            region.get(4, &to, 0, 8, 0, PROMPT).unwrap_err(),
            own.put_list(&[element], ListOptions::default()).unwrap_err(),
            to.put_strided(16, &region, 0, strides, ListOptions::default()).unwrap_err(),
        ];
        for error in errors {
            assert!(error.status() == Status::InvalidArgument && error.to_string().ends_with("and overlap"), "{error}");
        }
    }
}
