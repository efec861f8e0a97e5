// One kernel puts tokens into another rank's memory and signals; a second waits for them and checks every byte.
// Both ranks are in this process, on GPU 0. It runs twice: by loads and stores, then through the send queue.
//
//   cargo build --release -p peal-ffi
//   nvcc examples/put_signal.cu -Iinclude -Ltarget/release -lpeal -o put_signal
//   LD_LIBRARY_PATH=target/release ./put_signal
#include <peal.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr unsigned TOKENS = 256, TOKEN_BYTES = 7168, BYTES = TOKENS * TOKEN_BYTES;
constexpr unsigned THREADS = 256, WARPS = THREADS / 32;
constexpr uint64_t TIMEOUT_NS = 10'000'000'000;

struct Outcome {
    unsigned sent, received; // The worst status of each kernel.
    unsigned right_bytes;
};

// Never 0, which is what the destination starts with.
__host__ __device__ unsigned char pattern(unsigned index) { return 1 + index % 251; }

// Each warp sends one token. The put is deferred, so that it shares a doorbell with the signal that follows it.
__global__ void send_tokens(peal_remote_t dst, peal_local_t src, peal_remote_t arrived, Outcome *outcome) {
    uint64_t offset = (blockIdx.x * WARPS + threadIdx.x / 32) * TOKEN_BYTES;
    peal_status_t status = peal_put_warp(dst, offset, src, offset, TOKEN_BYTES, /*channel*/ 0, PEAL_DEFER);
    if (status == PEAL_OK && threadIdx.x % 32 == 0) status = peal_signal_add(arrived, 0, 1, /*channel*/ 0, 0);
    if (status != PEAL_OK) atomicMax(&outcome->sent, status);
}

// The whole block waits, because waiting threads are the ones that copy queued arrivals into place.
__global__ void receive_tokens(peal_local_t arrived, const unsigned char *tokens, Outcome *outcome) {
    outcome->received = peal_wait_signal_block(arrived, 0, PEAL_CMP_GE, TOKENS, TIMEOUT_NS, nullptr);
    unsigned right = 0;
    for (unsigned i = threadIdx.x; i < BYTES; i += THREADS) right += tokens[i] == pattern(i);
    atomicAdd(&outcome->right_bytes, right);
}

[[noreturn]] void fail(const char *what, const char *why) {
    std::fprintf(stderr, "%s: %s\n", what, why);
    std::exit(1);
}

void check(peal_status_t status, const char *call) {
    if (status != PEAL_OK) fail(call, peal_last_error());
}

void check(cudaError_t error, const char *call) {
    if (error != cudaSuccess) fail(call, cudaGetErrorString(error));
}

#define CHECK(call) check(call, #call)

// An address or a key. Ranks in separate processes would send these bytes to each other, by MPI for instance.
template <class Object, class Getter> std::vector<char> bytes_of(Object *object, Getter get) {
    size_t size;
    CHECK(get(object, nullptr, 0, &size));
    std::vector<char> bytes(size);
    CHECK(get(object, bytes.data(), bytes.size(), &size));
    return bytes;
}

peal_import_t *import_region(peal_connection_t *connection, peal_region_t *region) {
    std::vector<char> key = bytes_of(region, peal_region_key);
    peal_import_t *imported;
    CHECK(peal_import(connection, key.data(), key.size(), &imported));
    return imported;
}

bool run(peal_path_t wanted) {
    peal_config_t *config;
    peal_context_t *sender, *receiver;
    CHECK(peal_config_create(&config));
    CHECK(peal_config_set(config, "device", "gpu:0"));
    CHECK(peal_config_set(config, "mapped", wanted == PEAL_PATH_MAPPED ? "yes" : "no"));
    CHECK(peal_context_create(config, &sender));
    CHECK(peal_context_create(config, &receiver));
    CHECK(peal_config_destroy(config));

    // Any memory can be registered; peal_alloc is a convenience, and returns zeros.
    std::vector<unsigned char> tokens(BYTES);
    for (unsigned i = 0; i < BYTES; i++) tokens[i] = pattern(i);
    void *source;
    peal_region_t *src, *dst, *arrived;
    CHECK(cudaMalloc(&source, BYTES));
    CHECK(cudaMemcpy(source, tokens.data(), BYTES, cudaMemcpyHostToDevice));
    CHECK(peal_register(sender, source, BYTES, &src));
    CHECK(peal_alloc(receiver, BYTES, &dst));
    CHECK(peal_alloc(receiver, sizeof(uint64_t), &arrived));

    std::vector<char> address = bytes_of(receiver, peal_context_address);
    peal_connection_t *connection;
    CHECK(peal_connect(sender, address.data(), address.size(), &connection));
    peal_import_t *remote_dst = import_region(connection, dst), *remote_arrived = import_region(connection, arrived);
    peal_path_t path;
    CHECK(peal_import_path(remote_dst, &path));

    Outcome outcome, *on_gpu;
    cudaStream_t sending, receiving;
    CHECK(cudaMalloc(&on_gpu, sizeof outcome));
    CHECK(cudaMemset(on_gpu, 0, sizeof outcome));
    CHECK(cudaStreamCreateWithFlags(&sending, cudaStreamNonBlocking));
    CHECK(cudaStreamCreateWithFlags(&receiving, cudaStreamNonBlocking));
    CHECK(cudaDeviceSynchronize());

    receive_tokens<<<1, THREADS, 0, receiving>>>(peal_region_handle(arrived),
                                                 static_cast<unsigned char *>(peal_region_pointer(dst)), on_gpu);
    send_tokens<<<TOKENS / WARPS, THREADS, 0, sending>>>(peal_import_handle(remote_dst), peal_region_handle(src),
                                                         peal_import_handle(remote_arrived), on_gpu);
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpy(&outcome, on_gpu, sizeof outcome, cudaMemcpyDeviceToHost));
    std::printf("%s: send %s, receive %s, %u of %u bytes right\n", peal_path_string(path),
                peal_status_string(peal_status_t(outcome.sent)), peal_status_string(peal_status_t(outcome.received)),
                outcome.right_bytes, BYTES);
    if (path != wanted) std::fprintf(stderr, "the path should have been %s\n", peal_path_string(wanted));

    CHECK(peal_import_destroy(remote_dst));
    CHECK(peal_import_destroy(remote_arrived));
    CHECK(peal_connection_destroy(connection));
    CHECK(peal_deregister(src));
    for (peal_region_t *region : {src, dst, arrived}) CHECK(peal_region_destroy(region));
    for (peal_context_t *context : {sender, receiver}) CHECK(peal_context_destroy(context));
    for (cudaStream_t stream : {sending, receiving}) CHECK(cudaStreamDestroy(stream));
    CHECK(cudaFree(source));
    CHECK(cudaFree(on_gpu));
    return path == wanted && outcome.sent == PEAL_OK && outcome.received == PEAL_OK && outcome.right_bytes == BYTES;
}

int main() {
    // CUDA loads a kernel at its first launch, and that waits for running kernels: the sender's launch would wait for
    // the receiver, which waits for the sender. Asking for a kernel's attributes loads it now.
    cudaFuncAttributes attributes;
    CHECK(cudaFuncGetAttributes(&attributes, send_tokens));
    CHECK(cudaFuncGetAttributes(&attributes, receive_tokens));

    bool mapped = run(PEAL_PATH_MAPPED), queued = run(PEAL_PATH_LOOPBACK);
    std::puts(mapped && queued ? "passed" : "FAILED");
    return mapped && queued ? 0 : 1;
}
