//! Sockets in the folder of `PEAL_SOCKET_DIR`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use super::namespaces::{in_a_new_network, move_to_another_host};
use super::*;

fn files(folder: &std::path::Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn descriptors_cross_namespaces_by_a_long_path_that_each_end_names_its_own_way() {
    in_a_new_network(|| {
        let root = tempfile::tempdir().unwrap();
        let (long, short) = (root.path().join("a long name ".repeat(20) + "ends"), root.path().join("link"));
        fs::create_dir(&long).and_then(|()| std::os::unix::fs::symlink(&long, &short)).unwrap();
        let in_folder = |path: &std::path::Path| Rank::new(&[("socket_dir", path.to_str().unwrap()), ("tcp", "no")]);
        let near = in_folder(&long);
        let far = || {
            move_to_another_host();
            in_folder(&short)
        };
        let far = thread::scope(|scope| scope.spawn(far).join().unwrap());
        let (outbound, _) = near.connect(&far.address());
        assert_eq!((outbound.why_no_fds(), outbound.import(3, SECRET).unwrap().fds.len()), (None, 3));

        let modes =
            files(&long).into_iter().map(|name| fs::metadata(long.join(name)).unwrap().permissions().mode() & 0o777);
        assert_eq!(modes.collect::<Vec<_>>(), [0o666; 2]);
        let elsewhere = in_folder(root.path());
        assert_fails(
            elsewhere.control.connect(&far.address(), hello(), false),
            Status::Unreachable,
            "in PEAL_SOCKET_DIR: No such",
        );
        drop((outbound, near, far));
        assert_eq!(files(&long), [""; 0]);
    });
}

#[test]
fn only_the_stale_sockets_of_this_host_are_removed() {
    // Alone, since another test's child could hold the dropped listeners open until it calls `exec`.
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let settings = [("socket_dir", folder.path().to_str().unwrap())];
        let live = Rank::new(&settings);
        let named = |nth: u64, host: u128| folder.path().join(format!("peal-{nth:016x}.{host:032x}"));
        let host = live.address().identity.host;
        fs::write(named(1, host), "not a socket").unwrap();
        [named(2, !host), folder.path().join("other")]
            .into_iter()
            .for_each(|path| drop(UnixListener::bind(path).unwrap()));
        let kept = files(folder.path());
        drop(UnixListener::bind(named(3, host)).unwrap());
        drop(Rank::new(&settings));
        assert_eq!((kept.len(), files(folder.path())), (4, kept));
    });
}

#[test]
fn a_missing_folder_is_named_and_a_peers_name_cannot_leave_the_folder() {
    let root = tempfile::tempdir().unwrap();
    let (inner, identity) = (root.path().join("inner"), Identity::new_context().unwrap());
    let settings = [("socket_dir", inner.to_str().unwrap())];
    assert_fails(Rank::start(identity, &settings), Status::BadSetting, "PEAL_SOCKET_DIR");

    fs::create_dir(&inner).unwrap();
    let (near, outside) = (Rank::new(&settings), Rank::new(&[("socket_dir", root.path().to_str().unwrap())]));
    let Address { identity, token, paths, .. } = outside.address();
    let climbing =
        Address::new(identity, token, paths, &[b"../", outside.address().socket_name()].concat(), &[]).unwrap();
    assert_fails(near.control.connect(&climbing, hello(), false), Status::Unreachable, "PEAL_SOCKET_DIR");
}
