// The network between the NICs of several processes: datagrams on local sockets that are named by process id.
//
// A NIC waits for the answer to each packet, and meanwhile answers others. So it stalls while its peer is stopped.
// Answers have a socket of their own, so that sending one never waits behind other NICs' requests.
#include "model.h"

#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { MOST_PAYLOAD = 64 << 10, KNOCK_NS = 10000000, CROWDED_NS = 200000 };
enum port { REQUESTS, ANSWERS, PORTS };

struct message {
    uint8_t syndrome;
    struct packet packet;
    _Alignas(8) uint8_t payload[MOST_PAYLOAD];
};

static struct pollfd ports[PORTS];
static struct message outgoing, incoming;

// An abstract name is known only in one network namespace, so processes in several need PEAL_TEST_MODEL_FOLDER.
static struct sockaddr_un address_of(uint32_t process, enum port port) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *folder = getenv("PEAL_TEST_MODEL_FOLDER");
    snprintf(address.sun_path + !folder, sizeof address.sun_path - 1, "%s/peal-model-nic-%u-%d", folder ?: "", process,
             port);
    return address;
}

void wire_open(void) {
    for (int port = 0; port < PORTS; port++) {
        struct sockaddr_un address = address_of(getpid(), port);
        ports[port] = (struct pollfd){socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), POLLIN, 0};
        REQUIRE(ports[port].fd >= 0 && !bind(ports[port].fd, (void *)&address, sizeof address),
                "cannot open the NIC's port");
    }
}

// Gives 0, EAGAIN if there is no room, or another error if that process has ended.
static int transmit(uint32_t host, enum port port, const struct message *message, size_t length) {
    struct sockaddr_un address = address_of(process_of(host), port);
    int flags = port == REQUESTS ? MSG_DONTWAIT : 0, error;
    do error = sendto(ports[port].fd, message, length, flags, (void *)&address, sizeof address) < 0 ? errno : 0;
    while (error == EINTR);
    return error;
}

static bool wait_on(int count, uint64_t ns) {
    return ppoll(ports, count, &(struct timespec){.tv_nsec = ns}, NULL) != 0;
}

bool wire_wait(uint64_t ns) { return wait_on(REQUESTS + 1, ns); }

static void answer(struct message *message) {
    struct packet *packet = &message->packet;
    struct range range;
    size_t length = offsetof(struct message, payload);
    if (model_options.delay_ns) usleep(model_options.delay_ns / 1000);
    message->syndrome =
        model_options.is_isolated ? MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR : responder_admit(packet, &range);
    if (!message->syndrome && packet->opcode == MLX5_OPCODE_RDMA_WRITE) {
        responder_write(packet, range, in_host(message->payload));
    } else if (!message->syndrome) {
        if (packet->opcode == MLX5_OPCODE_RDMA_READ)
            pcie_move(in_host(message->payload), pcie_reach(range), packet->length);
        else
            *(uint64_t *)message->payload = responder_update(packet, range);
        length += packet->length;
    }
    transmit(packet->from_host, ANSWERS, message, length);
}

bool wire_serve(void) {
    ssize_t length = recv(ports[REQUESTS].fd, &incoming, sizeof incoming, MSG_DONTWAIT);
    if (length > 0) answer(&incoming);
    return length >= 0;
}

static uint8_t exchange(uint32_t host, size_t payload) {
    int error;
    while ((error = transmit(host, REQUESTS, &outgoing, offsetof(struct message, payload) + payload)) == EAGAIN)
        if (wire_wait(CROWDED_NS)) wire_serve();
    for (uint64_t knock_at = now_ns() + KNOCK_NS;;) {
        // The peer's answer may have come just before its end.
        bool has_ended = error && error != EAGAIN;
        if (!has_ended) wait_on(PORTS, KNOCK_NS);
        if (recv(ports[ANSWERS].fd, &incoming, sizeof incoming, MSG_DONTWAIT) > 0) return incoming.syndrome;
        if (has_ended) return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
        wire_serve();
        // An empty datagram shows whether the peer is still there.
        if (now_ns() > knock_at) error = transmit(host, REQUESTS, &outgoing, 0), knock_at = now_ns() + KNOCK_NS;
    }
}

uint8_t wire_carry(struct packet packet, struct range local) {
    bool is_write = packet.opcode == MLX5_OPCODE_RDMA_WRITE;
    for (uint32_t left = packet.length; left; left -= packet.length) {
        packet.length = left < MOST_PAYLOAD ? left : MOST_PAYLOAD;
        outgoing.packet = packet;
        if (is_write) pcie_move(in_host(outgoing.payload), local.start, packet.length);
        uint8_t syndrome = exchange(packet.to_host, is_write ? packet.length : 0);
        if (syndrome) return syndrome;
        if (!is_write) pcie_write(local, in_host(incoming.payload), packet.length);
        packet.follows_pause = false, packet.address += packet.length, local.start.address += packet.length;
    }
    return 0;
}
