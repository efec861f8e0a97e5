//! The cases, and what peal is to reach in each.

use self::Target::{AtLeast, AtMost, Times, Within};

/// The implementations as the result lines and the manual name them, in the order shown.
pub const IMPLEMENTATIONS: &[(&str, &str)] = &[
    ("peal", "peal"),
    ("peal-all", "peal with all paths"),
    ("peal-handle", "peal by handles"),
    ("nvshmem", "NVSHMEM"),
    ("nvshmem-unbatched", "NVSHMEM unbatched"),
    ("ucx", "UCX"),
    ("doca", "DOCA"),
    ("doca-warp", "DOCA warp call"),
    ("doca-block", "DOCA per block"),
    ("doca-block-warp", "DOCA per block, warp call"),
    ("memcpy", "cudaMemcpy"),
    ("raw", "raw pointers"),
    ("torch", "PyTorch operations"),
    ("tcp", "peal over `tcp`"),
];

/// Whom a target is set against: the best of these.
pub struct Rivals {
    pub name: &'static str,
    /// The target says nothing unless all of these were measured.
    pub required: &'static [&'static str],
    /// These suit only some cases.
    pub optional: &'static [&'static str],
    /// The case in which they were measured, if they have no call for this one.
    pub case: Option<&'static str>,
}

/// DOCA's per-block modes do not let any thread post to any queue, so they set no target.
const BEST_PEER: Rivals = Rivals {
    name: "the best peer",
    required: &["ucx", "doca"],
    optional: &["doca-warp", "nvshmem", "nvshmem-unbatched"],
    case: None,
};
const UCX: Rivals = Rivals { name: "UCX", required: &["ucx"], optional: &[], case: None };
const UCX_8B: Rivals = Rivals { name: "UCX's `8B`", case: Some("8B"), ..UCX };
const MEMCPY: Rivals = Rivals { name: "cudaMemcpy", required: &["memcpy"], optional: &[], case: None };
const ONE_COPY: Rivals = Rivals { name: "one cudaMemcpy", case: Some("put"), ..MEMCPY };
const RAW: Rivals = Rivals { name: "raw pointers", required: &["raw"], optional: &[], case: None };

pub enum Target {
    /// This many times as fast.
    Times(f64, Rivals),
    /// At most this many times as long.
    Within(f64, Rivals),
    AtLeast(f64),
    AtMost(f64),
}

/// The cases of one table.
pub struct Group {
    pub title: &'static str,
    pub bench: &'static str,
    pub mode: Option<&'static str>,
    /// Its column in the chart, if it is drawn.
    pub column: Option<usize>,
    pub cases: &'static [(&'static str, Option<Target>)],
}

/// The operations that have no benchmark of their own, at one level.
const fn operations(title: &'static str, level: &'static str) -> Group {
    const TWICE: Option<Target> = Some(Within(2.0, RAW));
    let cases = &[
        ("put", TWICE),
        ("get", TWICE),
        ("put_value", TWICE),
        ("signal_add", TWICE),
        ("signal_set", TWICE),
        ("fetch_add", TWICE),
        ("compare_swap", TWICE),
        ("flush", TWICE),
        ("wait_signal", TWICE),
        ("wait_any", TWICE),
        ("put_list", TWICE),
    ];
    Group { title, bench: "ops", mode: Some(level), column: None, cases }
}

const HOST_LISTS: &[(&str, Option<Target>)] = &[
    ("put", Some(Within(2.0, ONE_COPY))),
    ("get", Some(Within(2.0, ONE_COPY))),
    ("prepared", Some(Within(1.25, ONE_COPY))),
    ("stream", Some(Within(1.25, ONE_COPY))),
];

pub const GROUPS: &[Group] = &[
    Group {
        title: "Prompt posts against a model NIC",
        bench: "post",
        mode: Some("prompt"),
        column: Some(0),
        cases: &[
            ("1t-1q", Some(Times(1.0, BEST_PEER))),
            ("32t-1q", Some(Times(1.0, BEST_PEER))),
            ("1024t-1q", Some(Times(1.0, BEST_PEER))),
            ("256w-1q", Some(Times(1.0, BEST_PEER))),
            ("1024w-8q", Some(Times(1.0, BEST_PEER))),
            ("1024w-128q", Some(Times(1.0, BEST_PEER))),
            ("32768t-128q", Some(Times(1.0, BEST_PEER))),
        ],
    },
    Group {
        title: "Deferred posts against a model NIC",
        bench: "post",
        mode: Some("deferred"),
        column: Some(1),
        cases: &[
            ("1t-1q", Some(Times(1.0, UCX))),
            ("32t-1q", Some(Times(1.0, UCX))),
            ("1024t-1q", Some(Times(1.0, UCX))),
            ("256w-1q", Some(Times(1.0, UCX))),
            ("1024w-8q", Some(Times(1.0, UCX))),
            ("1024w-128q", Some(Times(1.0, UCX))),
            ("32768t-128q", Some(Times(1.0, UCX))),
        ],
    },
    Group {
        title: "Mapped puts",
        bench: "copy",
        mode: None,
        column: Some(1),
        cases: &[
            ("1b-aligned", None),
            ("1b-off1", None),
            ("8b-aligned", Some(Times(1.3, UCX))),
            ("8b-off1", Some(Times(10.0, UCX))),
            ("132b-aligned", Some(Times(0.955, MEMCPY))),
            ("132b-off1", None),
            ("1b-block-32KiB", Some(AtLeast(30.0))),
            ("8b-shared", Some(AtLeast(480.0))),
        ],
    },
    Group {
        title: "Mapped round trips",
        bench: "pingpong",
        mode: None,
        column: Some(0),
        cases: &[
            ("8B", Some(Within(1.25, UCX))),
            ("value", Some(Within(1.0, UCX_8B))),
            ("packet", Some(Within(0.55, UCX_8B))),
            ("packet-1KiB", Some(AtMost(1.0))),
        ],
    },
    Group {
        title: "The same with fences of system scope",
        bench: "pingpong",
        mode: Some("system"),
        column: None,
        cases: &[("8B", None), ("value", None), ("packet", None), ("packet-1KiB", None)],
    },
    Group {
        title: "A kernel of one barrier, mapped",
        bench: "barrier",
        mode: None,
        column: None,
        cases: &[("4r", Some(Within(1.5, RAW))), ("8r", Some(Within(1.5, RAW)))],
    },
    Group {
        title: "The same with fences of system scope",
        bench: "barrier",
        mode: Some("system"),
        column: None,
        cases: &[("4r", Some(Within(1.5, RAW))), ("8r", Some(Within(1.5, RAW)))],
    },
    Group {
        title: "A one-shot all-reduce of four ranks, mapped",
        bench: "allreduce",
        mode: None,
        column: None,
        cases: &[("32KiB", Some(Within(1.0, RAW)))],
    },
    Group {
        title: "A GEMM that sends its tiles by strided puts, mapped",
        bench: "strided",
        mode: None,
        column: None,
        cases: &[("gemm", Some(Within(1.15, RAW)))],
    },
    Group {
        title: "Through a proxy thread and the in-process link",
        bench: "proxy",
        mode: None,
        column: None,
        cases: &[
            ("8B", Some(AtLeast(40.0))),
            ("7168B", Some(AtLeast(8.0))),
            ("7168B-4threads", Some(AtLeast(20.0))),
            ("rtt", Some(AtMost(10.0))),
        ],
    },
    Group {
        title: "Expert dispatch and combine",
        bench: "ep",
        mode: None,
        column: None,
        cases: &[("2r", Some(Within(2.0, MEMCPY))), ("8r", Some(Within(2.0, MEMCPY)))],
    },
    Group {
        title: "Kernels that put tokens and write results in place, mapped",
        bench: "moe",
        mode: None,
        column: None,
        cases: &[("real", Some(Within(1.05, RAW)))],
    },
    Group {
        title: "KV-cache transfer, mapped",
        bench: "kv",
        mode: None,
        column: None,
        cases: &[("256MiB", Some(Within(1.1, MEMCPY)))],
    },
    Group {
        title: "8,192 scattered pages from the host, mapped",
        bench: "hostlist",
        mode: None,
        column: None,
        cases: HOST_LISTS,
    },
    Group { title: "Ten times the pages", bench: "hostlist", mode: Some("10x"), column: None, cases: HOST_LISTS },
    Group {
        title: "A kernel of one call",
        bench: "registers",
        mode: None,
        column: None,
        cases: &[
            ("put-view", Some(AtMost(32.0))),
            ("wait-mapped", Some(AtMost(24.0))),
            ("put-nic", Some(AtMost(48.0))),
            ("wait-nic", Some(AtMost(24.0))),
        ],
    },
    operations("One call by a thread, mapped", "thread"),
    operations("One call by a warp, mapped", "warp"),
    operations("One call by a warpgroup, mapped", "warpgroup"),
    operations("One call by a block, mapped", "block"),
];
