//! What a bundle holds, and what it runs.
//!
//! Besides the entries here, each `examples/NAME.cu` is built on the node and run as the test `example/NAME`, or as
//! [its rows in `workloads`](super::workloads). Each `benches/gpu/NAME.cu` is built beforehand and run as the benchmark
//! `NAME`.

/// Release builds: the package, and the file's place in the bundle. Cargo gives the file the same name.
pub const BINARIES: &[(&str, &str)] =
    &[("peal-ffi", "lib/libpeal.so"), ("peal-cli", "bin/peal"), ("peal-tests", "bin/peal-gpu-tests")];

/// Integration tests that need a GPU: the package, and the test, which becomes `bin/NAME`.
pub const TEST_PROGRAMS: &[(&str, &str)] = &[("peal", "memory_gpu")];

/// C programs that need a GPU. Each becomes `bin/NAME`.
pub const C_PROGRAMS: &[&str] = &["examples/kv_pull.c", "ffi/tests/c/per_thread_stream.c"];

/// The folders whose C, CUDA and Python sources are copied.
pub const FOLDERS: &[&str] = &["include", "examples", "benches/python", "bindings/python"];

/// A command to run. Its programs are looked up in the bundle's `bin/`, then on `PATH`.
pub struct Entry {
    /// What its line is called.
    pub name: &'static str,
    /// A program and its arguments, in which `{bundle}` stands for the bundle's folder.
    pub command: &'static str,
    /// Makes the program a suite: each case that `--list` gives and that contains this text runs in a process of its
    /// own, with `--exact CASE --nocapture`, as `NAME/CASE`. Cases share the GPU; other entries have it to themselves.
    pub cases: Option<&'static str>,
    /// A tool to run the command under.
    pub under: &'static str,
    /// How long it, or each of its cases, may take.
    pub seconds: u32,
}

impl Entry {
    /// What a row leaves unsaid.
    pub const PLAIN: Self = Self { name: "", command: "", cases: None, under: "", seconds: 60 };
}

const MLX5_BETWEEN_PROCESSES: &str =
    "peal-gpu-tests gpu::processes_mlx5:: --skip _during_ --skip ::load:: --skip ::allocation:: --skip ::soak::";

/// What `run test` runs.
pub const TESTS: &[Entry] = &[
    Entry { name: "info", command: "peal info", ..Entry::PLAIN },
    Entry { name: "demo", command: "peal demo --device gpu --path mapped --path loopback --path tcp", ..Entry::PLAIN },
    Entry { name: "per-thread-stream", command: "per_thread_stream", ..Entry::PLAIN },
    Entry { name: "frozen/0.1", command: "frozen-0.1", ..Entry::PLAIN },
    Entry { name: "example/kv-pull/mapped", command: "kv_pull", under: "env PEAL_MAPPED=yes", ..Entry::PLAIN },
    Entry { name: "example/kv-pull/tcp", command: "kv_pull", under: "env PEAL_MAPPED=no", ..Entry::PLAIN },
    Entry { name: "example/rust", command: "rust-example", ..Entry::PLAIN },
    Entry {
        name: "example/rust-cuda",
        command: "rust-example --ptx {bundle}/ptx/rust-cuda.ptx mapped loopback tcp mlx5",
        under: "over-model-nic PEAL_GPU_DOORBELL=yes",
        ..Entry::PLAIN
    },
    Entry { name: "python/ring/default", command: "python.sh ring cudaMalloc mapped", seconds: 120, ..Entry::PLAIN },
    Entry {
        name: "python/ring/expandable",
        command: "python.sh ring VMM mapped expandable_segments:True",
        ..Entry::PLAIN
    },
    Entry { name: "python/ring/async", command: "python.sh ring pool tcp backend:cudaMallocAsync", ..Entry::PLAIN },
    Entry { name: "python/tensors", command: "python.sh run bindings/python/tests/on_gpu.py", ..Entry::PLAIN },
    Entry { name: "python/triton/mapped", command: "python.sh gemm mapped", ..Entry::PLAIN },
    Entry {
        name: "python/triton/tcp",
        command: "python.sh gemm tcp",
        under: "env PEAL_MAPPED=no PEAL_LOOPBACK=no",
        ..Entry::PLAIN
    },
    Entry { name: "example/experts", command: "python.sh torchrun 2 examples/python/experts.py", ..Entry::PLAIN },
    Entry {
        name: "ep/threads/mapped",
        command: "python.sh run bindings/python/tests/ep_cases.py mapped 2,3,8 exact",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry {
        name: "ep/threads/tcp",
        command: "python.sh run bindings/python/tests/ep_cases.py tcp 2,3,8 exact",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry {
        name: "ep/threads/mlx5",
        command: "python.sh run bindings/python/tests/ep_cases.py mlx5 2,3,8 exact",
        under: "over-model-nic PEAL_GPU_DOORBELL=yes",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry {
        name: "ep/faults/mapped",
        command: "python.sh run bindings/python/tests/ep_cases.py mapped 3 faults random",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry {
        name: "ep/faults/tcp",
        command: "python.sh run bindings/python/tests/ep_cases.py tcp 3 faults random",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry {
        name: "ep/processes/mapped",
        command: "python.sh torchrun 3 bindings/python/tests/ep_cases.py mapped 0 exact",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry {
        name: "ep/processes/tcp",
        command: "python.sh torchrun 3 bindings/python/tests/ep_cases.py tcp 0 exact",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry {
        name: "ep/processes/mlx5",
        command: "python.sh torchrun 2 bindings/python/tests/ep_cases.py mlx5 0 exact",
        under: "over-model-nic PEAL_GPU_DOORBELL=yes",
        seconds: 120,
        ..Entry::PLAIN
    },
    Entry { name: "check/mapped", command: "python.sh check 3 mapped", ..Entry::PLAIN },
    Entry {
        name: "check/tcp",
        command: "python.sh check 3 tcp",
        under: "env PEAL_MAPPED=no PEAL_LOOPBACK=no",
        ..Entry::PLAIN
    },
    Entry {
        name: "check/mlx5",
        command: "python.sh check 2 mlx5",
        under: "over-model-nic PEAL_TEST_MODEL=routes_adaptively,relaxes PEAL_MLX5=yes PEAL_MAPPED=no PEAL_NIC=mlx5_0,mlx5_1",
        ..Entry::PLAIN
    },
    Entry { name: "memory", command: "memory_gpu --nocapture", ..Entry::PLAIN },
    Entry {
        name: "conformance/one-process",
        command: "peal-gpu-tests --skip ::processes_",
        seconds: 180,
        ..Entry::PLAIN
    },
    Entry { name: "conformance/processes", command: "peal-gpu-tests ::processes_", seconds: 180, ..Entry::PLAIN },
    Entry {
        name: "mlx5/self-test/gpu-rings",
        command: "peal info --self-test",
        under: "over-model-nic PEAL_DEVICE=0 PEAL_GPU_DOORBELL=yes PEAL_DMA_BUF=yes",
        seconds: 30,
        ..Entry::PLAIN
    },
    Entry {
        name: "mlx5/self-test/cpu-rings",
        command: "peal info --self-test",
        under: "over-model-nic PEAL_DEVICE=0 PEAL_TEST_DOORBELL=cpu PEAL_TEST_PEER_MEMORY=1",
        seconds: 30,
        ..Entry::PLAIN
    },
    // The model reaches GPU memory by the driver's copies, so the cases that block the driver are left out.
    Entry {
        name: "mlx5/gpu-rings",
        command: "peal-gpu-tests gpu::mlx5:: --skip _during_",
        under: "over-model-nic PEAL_TEST_DOORBELL=gpu PEAL_TEST_MODEL=routes_adaptively,relaxes",
        ..Entry::PLAIN
    },
    Entry {
        name: "mlx5/two-rails",
        command: "peal-gpu-tests gpu::mlx5:: --skip _during_",
        under: "over-model-nic PEAL_TEST_DOORBELL=gpu PEAL_TEST_MODEL=routes_adaptively,relaxes,has_rails_apart PEAL_TEST_MLX5=mlx5_0,mlx5_1",
        ..Entry::PLAIN
    },
    Entry {
        name: "mlx5/cpu-rings",
        command: "peal-gpu-tests gpu::mlx5:: --skip _during_",
        under: "over-model-nic PEAL_TEST_DOORBELL=cpu PEAL_TEST_PEER_MEMORY=1",
        ..Entry::PLAIN
    },
    Entry {
        name: "mlx5/beside-mapped",
        command: "peal-gpu-tests gpu::mlx5_mapped:: --skip _during_",
        under: "over-model-nic PEAL_TEST_DOORBELL=gpu",
        ..Entry::PLAIN
    },
    // Each of those copies waits out the time slice of the other process's kernel, hence the patience.
    Entry {
        name: "mlx5/processes/gpu-rings",
        command: MLX5_BETWEEN_PROCESSES,
        under: "over-model-nic PEAL_TEST_DOORBELL=gpu PEAL_TEST_PATIENCE=60",
        seconds: 180,
        ..Entry::PLAIN
    },
    Entry {
        name: "mlx5/processes/cpu-rings",
        command: MLX5_BETWEEN_PROCESSES,
        under: "over-model-nic PEAL_TEST_DOORBELL=cpu PEAL_TEST_PEER_MEMORY=1 PEAL_TEST_PATIENCE=60",
        seconds: 180,
        ..Entry::PLAIN
    },
    Entry {
        name: "sanitizer",
        // The sanitizer holds the host's copies until running kernels end, so the cases in which the host acts on a
        // running kernel are left out, with the long ones.
        command: "peal-gpu-tests gpu::mapped:: --skip ::load:: --skip ::allocation:: --skip _32_bits --skip _during_ --skip is_held_up --skip a_running_kernel --skip aborting_ --skip ::peers:: --skip ::stream:: --skip ::eviction:: --skip ::soak:: --skip rounds_of --skip a_second_caller",
        under: "env PEAL_TEST_PATIENCE=10 compute-sanitizer --target-processes all --report-api-errors no --error-exitcode 1",
        seconds: 240,
        ..Entry::PLAIN
    },
];

/// What `run bench` runs.
pub const BENCHMARKS: &[Entry] = &[
    Entry { name: "triton", command: "python.sh run benches/python/triton_gemm_bench.py", ..Entry::PLAIN },
    Entry { name: "ep", command: "python.sh run benches/python/ep_bench.py", seconds: 120, ..Entry::PLAIN },
];
