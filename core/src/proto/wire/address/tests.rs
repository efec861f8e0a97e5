use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

// The checksum and the text were worked out with Python's zlib and base64.
const BYTES: &[u8] = b"PLad\x02\0\x6a\0\0\0\
    \x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\
    0123456789abcdef\x05\0\0\0\x04sock\
    \x02\x04\x0a\0\0\x01\x58\x1b\x06\xfd\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\x59\x1b\
    \xa7\x70\xd5\x80";
const TEXT: &str = "peal:kbggczacabvaaaaaaeaaaaaaaaaaaaaaaaaaaaaaaabaaaaaaaaaaaaaaaaaaaaaaaaagaaaaaaaaaaa\
    gaytemzugu3doobzmfrggzdfmycqaaaaarzw6y3laicauaaaafmbwbx5aaaaaaaaaaaaaaaaaaaaaaaclen2o4gvqa";

fn sample() -> Address {
    let endpoints = ["10.0.0.1:7000".parse().unwrap(), "[fd00::2]:7001".parse().unwrap()];
    let (identity, token) = (Identity { host: 1, process: 2, context: 3 }, Token(*b"0123456789abcdef"));
    Address::new(identity, token, PathSet::from_iter([Path::Mapped, Path::Tcp]), b"sock", &endpoints).unwrap()
}

#[track_caller]
fn assert_refused(result: Result<Address>, status: Status, words: &str) {
    let error = result.unwrap_err();
    assert!(error.status() == status && error.to_string().contains(words), "{error:?}");
}

#[test]
fn both_forms_match_their_literals() {
    assert_eq!((sample().to_bytes(), sample().to_string()), (BYTES.into(), TEXT.into()));
    assert_eq!((Address::from_bytes(BYTES), TEXT.parse()), (Ok(sample()), Ok(sample())));
    assert!(sample().paths.contains(Path::Tcp) && !sample().paths.contains(Path::Loopback));
    assert!(format!("{:?}", sample()).contains("token: Token(..)"));
}

#[test]
fn every_cut_is_called_truncated() {
    for len in 0..BYTES.len() {
        assert_refused(Address::from_bytes(&BYTES[..len]), Status::BadAddress, "truncated");
    }
    for len in TEXT_PREFIX.len()..TEXT.len() {
        assert_refused(TEXT[..len].parse(), Status::BadAddress, "truncated");
    }
}

#[test]
fn every_flipped_bit_is_called_corrupt() {
    let mut slot = [BYTES, &[0; 1 << 16]].concat();
    assert_eq!(Address::from_bytes(&slot), Ok(sample()));
    for bit in 0..(BYTES.len() + 1) * 8 {
        slot[bit / 8] ^= 1 << (bit % 8);
        assert_refused(Address::from_bytes(&slot), Status::BadAddress, "corrupt");
        slot[bit / 8] ^= 1 << (bit % 8);
    }
}

#[test]
fn another_version_is_named() {
    let bytes = Envelope { version: 1, ..ENVELOPE }.seal(|out| out.push(0));
    assert_refused(Address::from_bytes(&bytes), Status::VersionMismatch, "format 1, not 2");
}

#[test]
fn pasted_text_is_forgiven() {
    let wrapped = format!("{}\r\n  {}", &TEXT[..80], &TEXT[80..]);
    for text in [TEXT.to_uppercase(), wrapped, format!("address: \"{TEXT}\",\r\n"), format!(" '{}'", &TEXT[5..])] {
        assert_eq!(Address::from_either(text.as_bytes()), Ok(sample()), "{text}");
    }
    for form in [BYTES, TEXT.as_bytes()] {
        assert_eq!(Address::from_either(&[form, &[0; 9]].concat()), Ok(sample()));
    }
    assert_refused(Address::from_either(&BYTES[..20]), Status::BadAddress, "it has 20 of its 106 bytes");
    assert_refused(TEXT.replace("aaa", "a\x1ba").parse(), Status::BadAddress, r"character '\u{1b}'");
}

#[test]
fn the_largest_address_fits_its_bound() {
    let Address { identity, token, paths, .. } = sample();
    let mut largest = Address::new(identity, token, paths, &[1; 107], &[]).unwrap();
    largest.add_endpoints([sample().endpoints[1]; 18]);
    largest.add_endpoints([sample().endpoints[0]; 2]);
    assert_eq!((largest.endpoints().len(), largest.to_bytes().len()), (17, 506));
    let mut longest = Address::new(identity, token, paths, &[1; 2], &[]).unwrap();
    longest.add_endpoints([sample().endpoints[0]; 100]);
    assert_eq!((longest.endpoints().len(), longest.to_bytes().len()), (Address::MAX_ENDPOINTS, 512));
    assert_eq!(Address::new(identity, token, paths, &[1; 3], longest.endpoints()), None);
    assert_eq!(Address::new(identity, token, paths, &[1; 108], &[]), None);
}

proptest! {
    #![proptest_config(crate::seeded::config())]

    #[test]
    fn any_address_survives_both_forms(
        (host, process, context, token, paths) in any::<(u128, u128, u64, [u8; 16], u32)>(),
        name in vec(any::<u8>(), 0..=107),
        endpoints in vec(any::<(IpAddr, u16)>().prop_map(SocketAddr::from), 0..=16),
    ) {
        let identity = Identity { host, process, context };
        let address = Address::new(identity, Token(token), PathSet(paths), &name, &endpoints).unwrap();
        prop_assert_eq!(&Address::from_bytes(&address.to_bytes())?, &address);
        prop_assert_eq!(address.to_string().parse(), Ok(address));
    }

    #[test]
    fn a_changed_body_under_a_good_checksum_is_refused_or_read_exactly(at in 0..BYTES.len() - 14, byte: u8) {
        let bytes = ENVELOPE.seal(|out| {
            out.extend(&BYTES[10..BYTES.len() - 4]);
            out[10 + at] = byte;
        });
        match Address::from_bytes(&bytes) {
            Ok(address) => prop_assert_eq!(address.to_bytes(), bytes),
            refused => assert_refused(refused, Status::BadAddress, "malformed"),
        }
    }

    #[test]
    fn other_text_is_refused(text in "(peal:)?(.{0,40}|[a-z2-7]{0,200})") {
        assert_refused(text.parse(), Status::BadAddress, "the address is");
    }
}
