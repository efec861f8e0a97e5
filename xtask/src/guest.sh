#!/bin/busybox sh
# shellcheck shell=dash
# The first process of the guest: it makes the Soft-RoCE device rxe0, and runs /io/command in the host's file tree.

# It ends by turning the machine off.
if [ $$ != 1 ]; then
    echo "guest.sh runs only as the guest's first process: use \`cargo xtask guest\`" >&2
    exit 2
fi

/bin/busybox --install -s /bin
(
    set -e
    mount -t proc proc /proc
    mount -t devtmpfs dev /dev
    for module in /modules/*; do insmod "$module"; done

    options=trans=virtio,version=9p2000.L,msize=512000
    mount -t 9p -o "$options,ro,cache=loose" host /host
    mount -t 9p -o "$options" io /io
    mount -t proc proc /host/proc
    mount -t sysfs sys /host/sys
    mount -t devtmpfs dev /host/dev
    mkdir -p /dev/shm
    mount -t tmpfs shm /host/dev/shm
    mount -t tmpfs run /host/run
    cp /io/command /host/run/command
    # libibverbs finds its providers by the files in /etc/libibverbs.d.
    mkdir -p /etc/libibverbs.d
    echo driver rxe >/etc/libibverbs.d/rxe.driver
    mount -t overlay -o ro,lowerdir=/etc:/host/etc etc /host/etc

    ip link set lo up
    ip link set dummy0 mtu 4200 up
    ip address add 192.0.2.1/24 dev dummy0
    chroot /host /bin/sh /run/command rdma link add rxe0 type rxe netdev dummy0

    ulimit -l unlimited
    stty -F /dev/ttyS1 raw
    set +e
    { chroot /host /bin/sh /run/command </dev/null 2>&1; echo $? >/io/status; } | cat >/dev/ttyS1
)
sync
poweroff -f
