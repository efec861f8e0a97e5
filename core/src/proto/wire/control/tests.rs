use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const TOKEN: Token = Token(*b"0123456789abcdef");

fn literals() -> Vec<(Message, &'static [u8])> {
    let from = Identity { host: 1, process: 2, context: 3 };
    vec![
        (
            Message::Refused { request: 7, error: Error::new(Status::Revoked, "gone") },
            b"\x11\0\0\0\x01\x07\0\0\0\0\0\0\0\x14\0\0\0gone",
        ),
        (Message::Crowded, b"\x01\0\0\0\x02"),
        (
            Message::Hello {
                from,
                name: "a".into(),
                hello: Hello { path: Path::Tcp, channels: 256, extra: b"hi".into() },
            },
            b"\x32\0\0\0\x03\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\
              \x01a\x02\0\x01\0\0hi",
        ),
        (
            Message::Welcome { nonce: TOKEN, name: "rank 1".into(), welcome: Welcome { slot: 9, extra: b"!".into() } },
            b"\x1d\0\0\0\x040123456789abcdef\x06rank 1\x09\0\0\0!",
        ),
        (Message::Attach { nonce: TOKEN }, b"\x11\0\0\0\x050123456789abcdef"),
        (Message::Attached, b"\x01\0\0\0\x06"),
        (
            Message::Import { request: 1, region: 2, secret: TOKEN },
            b"\x1d\0\0\0\x07\x01\0\0\0\0\0\0\0\x02\0\0\x000123456789abcdef",
        ),
        (Message::Descriptors, b"\x01\0\0\0\x08"),
        (
            Message::Imported { request: 1, region: 2, descriptors: 3, rkeys: vec![0x0504] },
            b"\x19\0\0\0\x09\x01\0\0\0\0\0\0\0\x02\0\0\0\x03\0\0\0\x04\x05\0\0\0\0\0\0",
        ),
        (Message::Release { region: 0x0102 }, b"\x05\0\0\0\x0a\x02\x01\0\0"),
        (Message::Revoke { region: 4 }, b"\x05\0\0\0\x0b\x04\0\0\0"),
        (Message::RevokeAcknowledged { region: 4 }, b"\x05\0\0\0\x0c\x04\0\0\0"),
        (Message::Heartbeat, b"\x01\0\0\0\x0d"),
        (Message::Probe { number: 5 }, b"\x09\0\0\0\x10\x05\0\0\0\0\0\0\0"),
        (Message::Alive { number: 5 }, b"\x09\0\0\0\x11\x05\0\0\0\0\0\0\0"),
        (
            Message::Deferred { number: 5, channel: 1, count: 2 },
            b"\x11\0\0\0\x12\x05\0\0\0\0\0\0\0\x01\0\0\0\x02\0\0\0",
        ),
        (Message::Evicted, b"\x01\0\0\0\x13"),
    ]
}

#[test]
fn every_message_matches_its_literal() {
    for (message, bytes) in literals() {
        assert_eq!(message.encode(), bytes, "{message:?}");
        assert_eq!(Message::decode(&bytes[HEADER_LEN..]), Ok(message));
    }
    let (preamble, bytes) = (Preamble { version: 1, token: TOKEN }, b"PLct\x01\x000123456789abcdef");
    assert_eq!((preamble.encode(), Preamble::decode(bytes)), (bytes.into(), Some(preamble)));
    assert_eq!(Preamble::decode(b"GET / HTTP/1.1\r\nHost: "), None);
}

#[test]
fn lengths_are_bounded() {
    assert_eq!(Message::body_len([0x3f, 1, 1, 0]), Ok(65855));
    for header in [[0; 4], [0x40, 1, 1, 0], [0xff; 4]] {
        assert!(Message::body_len(header).is_err());
    }
    let long = Message::Refused { request: 0, error: Error::new(Status::Busy, "x".repeat(1 << 20)) };
    assert_eq!(long.encode().len(), 17 + 1024);
}

#[test]
fn a_name_is_one_line_of_text() {
    let welcome =
        |name: &[u8]| Message::decode(&[&b"\x040123456789abcdef"[..], &[name.len() as u8], name, &[0; 4]].concat());
    assert!(welcome("décodeur 1".as_bytes()).is_ok());
    assert!([&b""[..], b"a\nb", b"\x1b[0m", b"a\0", b"\xff"].into_iter().all(|name| welcome(name).is_err()));
}

#[test]
fn a_refusal_is_escaped_and_never_a_success() {
    let decoded = Message::decode(b"\x01\0\0\0\0\0\0\0\0\xff\0\0\0a\n\x1b\xff");
    assert_eq!(decoded, Ok(Message::Refused { request: 0, error: Error::new(Status::Internal, r"a\n\x1b\xff") }));
    assert!(Message::decode(b"\x01\0\0\0\0\0\0\0\0\0\0\0\0ok").is_err());
}

proptest! {
    #![proptest_config(crate::seeded::config())]

    #[test]
    fn a_changed_message_is_refused_or_read_exactly(
        (_, bytes) in proptest::sample::select(literals()),
        (at, byte) in any::<(proptest::sample::Index, u8)>(),
        cut in 0..3usize,
        tail in vec(any::<u8>(), 0..3),
    ) {
        let mut body = bytes[HEADER_LEN..].to_vec();
        *at.get_mut(&mut body) = byte;
        body.truncate(body.len().saturating_sub(cut));
        body.extend(tail);
        match Message::decode(&body) {
            Ok(Message::Refused { error, .. }) | Err(error) => {
                prop_assert!(error.to_string().bytes().all(|byte| matches!(byte, b' '..=b'~')));
            }
            Ok(message) => prop_assert_eq!(&message.encode()[HEADER_LEN..], body),
        }
    }
}
