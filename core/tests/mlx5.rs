//! The firmware commands and libmlx5's structures, against figures and headers from elsewhere.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::process::Command;
use std::{env, fs};

use peal::internals::devx::command::{self, Global, PrimaryPath, QpParams, UmemOffset};
use peal::internals::devx::field;
use peal::internals::mlx5dv::abi;

/// The words that are not 0, as `offset=value`, in DOCA GPUNetIO 2.0's commands for the queue pair of these tests.
const GPUNETIO: [&str; 5] = [
    "0=04000000 10=02120000 14=00000004 1c=07000001 24=00000007 58=00000003 5c=80000000",
    "0=05000000 1c=00000017 20=00003800 24=00000001 94=00000108 c4=03000000 e8=10000000 fc=00000006 108=00000005 \
     10c=80000000",
    "0=05020000 8=00000109 18=00001800 54=00010000 a8=0001e000",
    "0=05030000 8=00000109 20=be000000 2c=00004321 38=00000040 48=0000ffff 4c=c0000202 54=00000211 58=22334455 \
     a8=00016000 ac=0c000000",
    "0=05040000 8=00000109 38=70000000 88=0007e000 a8=00016000",
];

const GLOBAL: Global = Global {
    gid: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 2],
    source_index: 0,
    hop_limit: 64,
    traffic_class: 0,
};
const MAC: [u8; 6] = [2, 0x11, 0x22, 0x33, 0x44, 0x55];
const CONNECTION: QpParams = QpParams {
    qp: 0x109,
    psn: 0,
    peer_qp: 0x4321,
    peer_psn: 0,
    port: 1,
    service_level: 0,
    primary_path: PrimaryPath::Roce { mac: MAC, udp_source_port: 0, global: GLOBAL },
    mtu: 5,
    ack_timeout: 14,
    initiator_depth: 1,
    responder_depth: 1,
    grants_access: true,
    pkey_index: 0,
    is_out_of_order: false,
    lag_port: 0,
};

type Words = BTreeMap<u32, u32>;

fn words(body: &[u8]) -> Words {
    let all = body.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word));
    (0..).step_by(4).zip(all).filter(|&(_, word)| word != 0).collect()
}

/// Later words replace earlier ones.
fn parse(texts: &[&str]) -> Words {
    let hex = |text| u32::from_str_radix(text, 16).unwrap();
    let pairs = texts.iter().flat_map(|text| text.split_whitespace()).map(|word| word.split_once('=').unwrap());
    let mut words: Words = pairs.map(|(offset, value)| (hex(offset), hex(value))).collect();
    words.retain(|_, word| *word != 0);
    words
}

fn at(umem: u32) -> UmemOffset {
    UmemOffset { umem, offset: 0 }
}

#[test]
fn commands_are_those_of_gpunetio_but_for_the_differences_given() {
    let [to_init, to_receive, to_send] = CONNECTION.commands().map(|(_, body)| body);
    let ours = [
        // One entry and not 128, as in UCX: a collapsed queue uses no other.
        (command::create_cq(at(3), at(4), 1, 7), "1c=00000001"),
        // The NIC's default time stamps, as Linux's driver asks of one that has real-time stamps: it may lack format 0.
        (command::create_qp(at(5), 128, at(6), 1, 0x17, 0x108, 1), "20=00003840"),
        (to_init, ""),
        // The path names its port, as Linux's driver has it. Reads are granted again, along with writes and atomics.
        (to_receive, "54=00010211 a8=0001e000"),
        // Reads are granted again.
        (to_send, "a8=0001e000"),
    ];
    for ((body, differences), theirs) in ours.into_iter().zip(GPUNETIO) {
        assert_eq!((body.len(), words(&body)), (272, parse(&[theirs, differences])), "{theirs}");
    }
}

#[test]
fn what_that_capture_leaves_at_zero_lands_in_its_place() {
    let (entry, record) = (UmemOffset { umem: 3, offset: 0x1_0000_2000 }, UmemOffset { umem: 4, offset: 0x2080 });
    let cq = words(&command::create_cq(entry, record, 1, 7));
    assert_eq!(cq, parse(&[GPUNETIO[0], "1c=00000001 4c=00002080 50=00000001 54=00002000"]));
    let qp = words(&command::create_qp(
        UmemOffset { umem: 5, ..entry },
        128,
        UmemOffset { umem: 6, ..record },
        1,
        0x17,
        0x108,
        0,
    ));
    assert_eq!(qp, parse(&[GPUNETIO[1], "bc=00002080 100=00000001 104=00002000"]));
    assert_eq!(words(&command::reset(0x109)), parse(&["0=050a0000 8=00000109"]));
    assert_eq!(words(&command::fail(0x109)), parse(&["0=05070000 8=00000109"]));

    let global = Global { source_index: 3, traffic_class: 106, ..GLOBAL };
    let roce = QpParams {
        psn: 0xabcdef,
        peer_psn: 0x123456,
        service_level: 5,
        ack_timeout: 18,
        primary_path: PrimaryPath::Roce { mac: MAC, udp_source_port: 0xc123, global },
        initiator_depth: 16,
        responder_depth: 8,
        grants_access: false,
        pkey_index: 3,
        is_out_of_order: true,
        lag_port: 2,
        ..CONNECTION
    };
    let [to_init, to_receive, to_send] = roce.commands().map(|(_, body)| words(&body));
    assert_eq!(to_init, parse(&[GPUNETIO[2], "30=00000003 a8=00010000"]));
    // In UCX's header the bit for reads and writes out of order is the last but one before `pd`.
    let either = "10=00008000 18=02000000 1c=02000000 38=00030040 a8=00610000 ac=0c123456";
    assert_eq!(to_receive, parse(&[GPUNETIO[3], either, "50=001ac123 54=50010211"]));
    assert_eq!(to_send, parse(&[GPUNETIO[4], "38=90000000 88=0087e000 90=00abcdef a8=00010000"]));

    let infiniband = |global| {
        words(&QpParams { primary_path: PrimaryPath::InfiniBand { lid: 0x2a, global }, ..roce }.commands()[1].1)
    };
    let routed = "34=0080002a 3c=06a00000 54=05010000 58=0";
    assert_eq!(infiniband(Some(global)), parse(&[GPUNETIO[3], either, routed]));
    assert_eq!(infiniband(None), parse(&[GPUNETIO[3], either, routed, "34=0000002a 38=0 3c=0 48=0 4c=0"]));
}

/// Compiles `source`, if the variable names a folder of headers.
fn compile(variable: &str, source: &str) {
    let Ok(include) = env::var(variable) else {
        return println!("SKIP {variable}: run `cargo xtask test tests`, which fetches the headers");
    };
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&file, format!("#include <stddef.h>\n{source}")).unwrap();
    let output = Command::new("cc").args(["-fsyntax-only", "-I", &include]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn fields_are_where_the_header_of_linux_has_them() {
    let mut source =
        String::from("typedef char u8;\n#define BIT(n) (1ull << (n))\n#define BIT_ULL BIT\n#include <mlx5_ifc.h>\n");
    for field in field::ALL {
        let Some((structure, member)) = field.name else { continue };
        let (bits, offset, width) = (format!("struct mlx5_ifc_{structure}_bits"), field.offset, field.width);
        let claim = format!("offsetof({bits}, {member}) == {offset} && sizeof((({bits} *)0)->{member}) == {width}");
        writeln!(source, "_Static_assert({claim}, \"peal differs\");").unwrap();
    }
    // Linux 6.1 has no names for the ids and offsets of umems, or for the bits of ordering. Other tests hold those.
    assert_eq!(field::ALL.iter().filter(|field| field.name.is_none()).count(), 10);
    compile("PEAL_TEST_MLX5_INCLUDE", &source);
}

#[test]
fn structures_and_numbers_are_those_of_libmlx5() {
    let claim = |(expression, value)| format!("_Static_assert(({expression}) == {value}, \"peal differs\");\n");
    let claims: String = abi::CLAIMS.iter().copied().map(claim).collect();
    compile("PEAL_TEST_VERBS_INCLUDE", &format!("#include <infiniband/mlx5dv.h>\n{claims}"));
}
