//! The fast path of the host's put.

use super::*;
use crate::Status;

#[test]
fn a_put_from_a_source_that_has_been_used_is_checked_as_the_first_was() {
    for (path, flags) in PATHS.into_iter().flat_map(|path| [(path, PROMPT), (path, Flags::DEFER)]) {
        let (a, b) = pair(path);
        let (peer, mut target) = (a.connect(&b.address()).unwrap(), b.alloc(64).unwrap());
        let (remote, mut used) = (peer.import(&target.key().unwrap()).unwrap(), a.alloc(32).unwrap());
        used.write(0, &pattern(32, 0)).unwrap();
        [0, 32].into_iter().try_for_each(|offset| remote.put(offset, &used, 0, 32, 1, flags)).unwrap();
        peer.flush(1, PATIENCE).unwrap();
        assert_eq!(contents(&target), pattern(32, 0).repeat(2), "{path}");

        let refusal = |source: &Region, (dst_offset, src_offset, channel)| {
            remote.put(dst_offset, source, src_offset, 8, channel, flags).unwrap_err()
        };
        for arguments in [(57, 0, 0), (0, 25, 0), (0, 0, 2)] {
            assert_eq!(refusal(&used, arguments), refusal(&a.alloc(32).unwrap(), arguments), "{path}");
        }
        let (back, foreign) = (b.connect(&a.address()).unwrap(), b.alloc(32).unwrap());
        let spare = a.alloc(8).unwrap();
        back.import(&spare.key().unwrap()).unwrap().put(0, &foreign, 0, 8, 0, PROMPT).unwrap();
        assert_eq!(refusal(&foreign, (0, 0, 0)).status(), Status::InvalidArgument, "{path}");

        assert_eq!(target.deregister().map_err(|error| error.status()), Err(Status::Busy));
        assert_eq!(refusal(&used, (0, 0, 0)).status(), Status::StaleHandle, "{path}");
        used.deregister().unwrap();
        assert!(refusal(&used, (0, 0, 0)).to_string().contains("deregistered"), "{path}");
    }
}
