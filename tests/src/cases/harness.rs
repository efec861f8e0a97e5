//! The suite's own checks can fail.

use peal::Status;

use super::{DATA, LEVELS, mapped};
use crate::fixture::Fixture;
use crate::program::Program;

cases! {
    a_wrong_byte_result_or_status_is_reported: mapped,
}

fn a_wrong_byte_result_or_status_is_reported(f: &Fixture) {
    let rank = f.rank();
    let region = rank.pattern(8192, DATA);
    region.set_word(8000, 5);
    for level in LEVELS {
        let reports = |words: &str, write: &dyn Fn(&mut Program)| {
            let fault = rank.start(level, write).join().unwrap_err();
            assert!(fault.contains(words) && fault.contains(file!()), "{fault}");
        };
        rank.run(level, |p| _ = p.verify(region.at(3), 7997, DATA, 3));
        reports("found 0x5, not", &|p| _ = p.verify(region.at(3), 7998, DATA, 3));
        reports("found 0x5, not 0x6", &|p| _ = p.read(region.at(8000)).returns(6));
        reports("gave Ok, not [Busy]", &|p| _ = p.read(region.at(8000)).gives(Status::Busy));
    }
}
