//! The control messages that carry notifications. They borrow their bytes, so that neither end allocates.
//!
//! Each notification costs its length and [`OVERHEAD`]. An initiator may have [`WINDOW`] of that cost sent and not yet
//! taken by the responder's application, so the responder never has to stop reading its socket.

use super::control::HEADER_LEN;
use super::cursor::Cursor;

/// The most bytes in a notification.
pub const MAX_NOTIFICATION: usize = 64 << 10;
/// What a mailbox keeps with each notification: its length.
pub const OVERHEAD: usize = 4;
/// The size of a mailbox.
pub const WINDOW: usize = 256 << 10;

const NOTIFY: u8 = 14;
const RECEIPT: u8 = 15;

/// One of those messages. Costs are counted from the session's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Notice<'a> {
    /// 14, initiator: a notification.
    Notify(&'a [u8]),
    /// 15, responder: the cost of those that have reached the mailbox, and of those that have left it.
    Receipt { received: u64, taken: u64 },
}

impl<'a> Notice<'a> {
    /// The message, after its length, as a head and the bytes that follow it.
    pub fn encode(self) -> (heapless::Vec<u8, 21>, &'a [u8]) {
        let (kind, fields, tail): (_, &[u64], &[u8]) = match self {
            Self::Notify(bytes) => (NOTIFY, &[], bytes),
            Self::Receipt { received, taken } => (RECEIPT, &[received, taken], &[]),
        };
        let len: [u8; HEADER_LEN] = ((1 + size_of_val(fields) + tail.len()) as u32).to_le_bytes();
        (len.into_iter().chain([kind]).chain(fields.iter().flat_map(|field| field.to_le_bytes())).collect(), tail)
    }

    /// The notice in the bytes that follow a header, if they are one.
    pub fn decode(body: &'a [u8]) -> Option<Self> {
        match body.split_first()? {
            (&NOTIFY, bytes) if bytes.len() <= MAX_NOTIFICATION => Some(Self::Notify(bytes)),
            (&RECEIPT, fields) => {
                Cursor(fields).whole(|it| Some(Self::Receipt { received: it.u64()?, taken: it.u64()? }))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notices_have_these_bytes() {
        let receipt = [17, 0, 0, 0, 15, 2, 1, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0];
        let table: [(_, &[u8]); 3] = [
            (Notice::Notify(b""), &[1, 0, 0, 0, 14]),
            (Notice::Notify(b"hi"), &[3, 0, 0, 0, 14, b'h', b'i']),
            (Notice::Receipt { received: 258, taken: 7 }, &receipt),
        ];
        for (notice, bytes) in table {
            let (head, tail) = notice.encode();
            assert_eq!(([&head, tail].concat(), Notice::decode(&bytes[4..])), (bytes.into(), Some(notice)));
        }
        let longest = [14; MAX_NOTIFICATION + 2];
        assert!(Notice::decode(&longest[1..]).is_some());
        assert_eq!([&longest[..], &receipt[4..20], &[]].map(Notice::decode), [None; 3]);
    }
}
