// The network between the NICs of several processes: datagrams on local sockets that are named by process id.
//
// A NIC waits for the answer to each packet, and meanwhile answers others. So it stalls while its peer is stopped.
#include "model.h"

#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { MOST_PAYLOAD = 64 << 10, KNOCK_NS = 10000000 };

struct message {
    bool is_answer;
    uint8_t syndrome;
    struct packet packet;
    _Alignas(8) uint8_t payload[MOST_PAYLOAD];
};

static int port = -1;
static struct message outgoing, incoming;

static struct sockaddr_un address_of(uint32_t host) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "peal-model-nic-%u", host);
    return address;
}

void wire_open(void) {
    struct sockaddr_un address = address_of(getpid());
    port = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    REQUIRE(port >= 0 && !bind(port, (void *)&address, sizeof address), "cannot open the NIC's port");
}

// It fails if that process has ended.
static bool transmit(uint32_t host, const struct message *message, size_t length) {
    struct sockaddr_un address = address_of(host);
    return sendto(port, message, length, length ? 0 : MSG_DONTWAIT, (void *)&address, sizeof address) >= 0 ||
           errno != ECONNREFUSED;
}

bool wire_wait(uint64_t ns) {
    return ppoll(&(struct pollfd){.fd = port, .events = POLLIN}, 1, &(struct timespec){.tv_nsec = ns}, NULL) != 0;
}

static void answer(struct message *message) {
    struct packet *packet = &message->packet;
    struct range range;
    size_t length = offsetof(struct message, payload);
    message->is_answer = true;
    message->syndrome = responder_admit(packet, &range);
    if (!message->syndrome && packet->opcode == MLX5_OPCODE_RDMA_WRITE) {
        pcie_write(range, in_host(message->payload), packet->length);
    } else if (!message->syndrome) {
        if (packet->opcode == MLX5_OPCODE_RDMA_READ)
            pcie_move(in_host(message->payload), pcie_reach(range), packet->length);
        else
            *(uint64_t *)message->payload = responder_update(packet, range);
        length += packet->length;
    }
    transmit(packet->from_host, message, length);
}

bool wire_serve(void) {
    if (recv(port, &incoming, sizeof incoming, MSG_DONTWAIT) <= 0) return false;
    if (!incoming.is_answer) answer(&incoming), incoming.is_answer = false;
    return true;
}

static uint8_t exchange(uint32_t host, size_t payload) {
    bool is_there = transmit(host, &outgoing, offsetof(struct message, payload) + payload);
    while (is_there) {
        if (!wire_wait(KNOCK_NS))
            // An empty datagram shows whether the peer is still there. Its answer may have come just before its end.
            is_there = transmit(host, &outgoing, 0) || wire_wait(0);
        else if (wire_serve() && incoming.is_answer)
            return incoming.syndrome;
    }
    return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
}

uint8_t wire_carry(uint32_t host, struct packet packet, struct range local) {
    bool is_write = packet.opcode == MLX5_OPCODE_RDMA_WRITE;
    for (uint32_t left = packet.length; left; left -= packet.length) {
        packet.length = left < MOST_PAYLOAD ? left : MOST_PAYLOAD;
        outgoing.packet = packet;
        if (is_write) pcie_move(in_host(outgoing.payload), local.start, packet.length);
        uint8_t syndrome = exchange(host, is_write ? packet.length : 0);
        if (syndrome) return syndrome;
        if (!is_write) pcie_write(local, in_host(incoming.payload), packet.length);
        packet.address += packet.length, local.start.address += packet.length;
    }
    return 0;
}
