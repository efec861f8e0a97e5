//! What a control connection carries: a preamble if it is the initiator's side, and then messages and notifications.

use peal::internals::Identity;
use peal::internals::wire::Token;
use peal::internals::wire::control::{HEADER_LEN, Hello, Message, Preamble, VERSION, Welcome};
use peal::internals::wire::notification::Notice;
use peal::{Error, MAX_NOTIFICATION, Path, Status};

use crate::{accepted, assert_fit_for_a_log};

pub fn check(mut input: &[u8]) -> bool {
    if let Some((bytes, rest)) = input.split_at_checked(Preamble::LEN)
        && let Some(preamble) = Preamble::decode(bytes)
    {
        assert_eq!(preamble.encode(), bytes);
        input = rest;
    }
    while let Some((&header, rest)) = input.split_first_chunk() {
        let Some(len) = accepted(Message::body_len(header), &[Status::PeerLost]) else { return false };
        assert!((1..=65_855).contains(&len));
        // A body that is cut short must be safe to read too, and saves the fuzzer from getting each length right.
        let (body, rest) = rest.split_at(len.min(rest.len()));
        if !check_body(body) || body.len() < len {
            return false;
        }
        input = rest;
    }
    input.is_empty()
}

fn check_body(body: &[u8]) -> bool {
    if let Some(notice) = Notice::decode(body) {
        let (head, tail) = notice.encode();
        assert!(tail.len() <= MAX_NOTIFICATION && Message::decode(body).is_err());
        assert_eq!([&head, tail].concat(), [&(body.len() as u32).to_le_bytes(), body].concat());
        return true;
    }
    let Some(message) = accepted(Message::decode(body), &[Status::PeerLost]) else { return false };
    let bytes = message.encode();
    let (&header, written_back) = bytes.split_first_chunk::<HEADER_LEN>().unwrap();
    assert_eq!(Message::body_len(header), Ok(written_back.len()));
    match &message {
        Message::Refused { error, .. } => {
            assert_ne!(error.status(), Status::Ok);
            assert_fit_for_a_log(error);
        }
        Message::Hello { name, .. } | Message::Welcome { name, .. } => {
            assert!(!name.is_empty() && !name.contains(char::is_control) && written_back == body);
        }
        _ => assert_eq!(written_back, body),
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (token, from) = (Token([7; 16]), Identity { host: 1, process: 2, context: 3 });
    let initiators = [
        Message::Hello {
            from,
            name: "rank 0".into(),
            hello: Hello { path: Path::Tcp, channels: 8, extra: vec![0; 16] },
        },
        Message::Attach { nonce: token },
        Message::Import { request: 1, region: 2, secret: token },
        Message::Release { region: 2 },
        Message::RevokeAcknowledged { region: 2 },
        Message::Probe { number: 1 },
        Message::Deferred { number: 1, channel: 2, count: 3 },
    ];
    let responders = [
        Message::Refused { request: 1, error: Error::new(Status::Revoked, "it is gone") },
        Message::Welcome { nonce: token, name: "é".into(), welcome: Welcome { slot: 1, extra: vec![4; 9] } },
        Message::Imported { request: 1, region: 2, descriptors: 3, rkeys: vec![4, 5] },
        Message::Revoke { region: 2 },
        Message::Crowded,
        Message::Attached,
        Message::Descriptors,
        Message::Alive { number: 1 },
        Message::Evicted,
    ];
    let preamble = Preamble { version: VERSION, token }.encode();
    let initiators = initiators.map(|message| [&preamble[..], &message.encode(), &Message::HEARTBEAT].concat());
    let notices = [Notice::Notify(b""), Notice::Notify(b"request 7"), Notice::Receipt { received: 13, taken: 4 }];
    let notices = notices.map(Notice::encode).map(|(head, tail)| [&head, tail].concat());
    initiators.into_iter().chain(responders.iter().map(Message::encode)).chain(notices).collect()
}
