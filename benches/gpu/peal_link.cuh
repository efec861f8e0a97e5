// Two ranks in this process, through peal's public C API.
#pragma once

#include "payload.cuh"

#include <peal.h>

#include <memory>

#define PEAL(call)                                                                                                     \
    do {                                                                                                               \
        if ((call) != PEAL_OK) die(#call, peal_last_error());                                                          \
    } while (0)

template <class T> using Owned = std::unique_ptr<T, peal_status_t (*)(T *)>;

// What `create` makes, to be ended by `destroy`.
template <class T, class Create, class... Arguments>
Owned<T> own(peal_status_t (*destroy)(T *), Create create, Arguments... arguments) {
    T *object;
    PEAL(create(arguments..., &object));
    return {object, destroy};
}

// An address or a key.
template <class T, class Get> std::vector<char> bytes_of(Get get, const Owned<T> &object) {
    size_t size;
    PEAL(get(object.get(), nullptr, 0, &size));
    std::vector<char> bytes(size);
    PEAL(get(object.get(), bytes.data(), size, &size));
    return bytes;
}

class PealLink {
  public:
    // The `PEAL_` variables of the environment set whatever is not set here.
    struct Ranks {
        explicit Ranks(peal_path_t path, const char *setting = nullptr, const char *value = nullptr) : path(path) {
            auto config = own(peal_config_destroy, peal_config_create);
            PEAL(peal_config_set(config.get(), "device", "gpu:0"));
            if (setting) PEAL(peal_config_set(config.get(), setting, value));
            PEAL(peal_config_set(config.get(), "mapped", path == PEAL_PATH_MAPPED ? "yes" : "no"));
            PEAL(peal_config_set(config.get(), "timeout", (std::to_string(TIMEOUT_NS / 1'000'000) + "ms").c_str()));
            for (int rank = 0; rank < 2; rank++)
                contexts.push_back(own(peal_context_destroy, peal_context_create, config.get()));
        }

        peal_path_t path;
        std::vector<Owned<peal_context_t>> contexts;
    };

    struct Device {
        peal_local_t src, arrived;
        peal_remote_t dst, signal;

        __device__ int put_warp(uint64_t dst_offset, uint64_t src_offset, uint64_t bytes, unsigned channel) const {
            return peal_put_warp(dst, dst_offset, src, src_offset, bytes, channel, 0);
        }

        template <Level level> __device__ int put_signal(uint64_t offset) const {
            if constexpr (level == Level::THREAD)
                return peal_put_signal(dst, offset, src, offset, 8, signal, 0, PEAL_SIGNAL_OP_ADD, 1, 0, 0);
            else
                return peal_put_signal_warp(dst, offset, src, offset, 8, signal, 0, PEAL_SIGNAL_OP_ADD, 1, 0, 0);
        }

        template <Level level> __device__ int wait(uint64_t count) const {
            if constexpr (level == Level::THREAD)
                return peal_wait_signal(arrived, 0, PEAL_CMP_GE, count, TIMEOUT_NS, nullptr);
            else
                return peal_wait_signal_warp(arrived, 0, PEAL_CMP_GE, count, TIMEOUT_NS, nullptr);
        }
    };

    PealLink(Ranks &ranks, unsigned sender, size_t bytes)
        : src_(allocate(ranks.contexts[sender], bytes + Buffers::SOURCE_EXTRA)),
          dst_(allocate(ranks.contexts[1 - sender], bytes)),
          signal_(allocate(ranks.contexts[1 - sender], sizeof(uint64_t))),
          connection_(connect(ranks.contexts[sender], ranks.contexts[1 - sender])),
          imported_dst_(import_by(ranks.path, dst_)), imported_signal_(import_by(ranks.path, signal_)) {
        buffers = {words_of(src_), words_of(dst_), words_of(signal_), bytes};
        device = {peal_region_handle(src_.get()), peal_region_handle(signal_.get()),
                  peal_import_handle(imported_dst_.get()), peal_import_handle(imported_signal_.get())};
        landing = peal_region_handle(dst_.get());
        buffers.fill_source();
    }

    peal_peer_t peer() const { return peal_connection_handle(connection_.get()); }

    Buffers buffers;
    Device device;
    // The destination, as the receiver names it.
    peal_local_t landing;

  private:
    static Owned<peal_region_t> allocate(const Owned<peal_context_t> &context, size_t bytes) {
        return own(peal_region_destroy, peal_alloc, context.get(), bytes);
    }

    static uint64_t *words_of(const Owned<peal_region_t> &region) {
        return static_cast<uint64_t *>(peal_region_pointer(region.get()));
    }

    static Owned<peal_connection_t> connect(const Owned<peal_context_t> &from, const Owned<peal_context_t> &to) {
        std::vector<char> address = bytes_of(peal_context_address, to);
        return own(peal_connection_destroy, peal_connect, from.get(), address.data(), address.size());
    }

    Owned<peal_import_t> import_by(peal_path_t wanted, const Owned<peal_region_t> &region) const {
        std::vector<char> key = bytes_of(peal_region_key, region);
        auto imported = own(peal_import_destroy, peal_import, connection_.get(), key.data(), key.size());
        peal_path_t path;
        PEAL(peal_import_path(imported.get(), &path));
        if (path != wanted) die("the import took another path", peal_path_string(path));
        return imported;
    }

    Owned<peal_region_t> src_, dst_, signal_;
    Owned<peal_connection_t> connection_;
    Owned<peal_import_t> imported_dst_, imported_signal_;
};

struct Views {
    peal_local_view_t src, arrived;
    peal_remote_view_t dst, signal;
};

__global__ void make_views(PealLink::Device link, Views *views) {
    *views = {peal_view(link.src), peal_view(link.arrived), peal_view(link.dst), peal_view(link.signal)};
}

Views views_of(const PealLink::Device &link) {
    DeviceArray<Views> views(1);
    make_views<<<1, 1>>>(link, views.get());
    return views.front();
}
