#!/usr/bin/env bash
# PID 1 of a test host, in fresh namespaces. Usage: boot.sh NAME DISK SHARED [FOLDER_TO_KEEP_IN_SIGHT...]
set -euo pipefail
name=$1 disk=$2 shared=$3
shift 3

hostname "$name"
mount -t tmpfs -o size=64m tmpfs /run
mount -t tmpfs -o size=1g tmpfs /dev/shm
mkdir -p /run/sshd "$disk/tmp/shared"
for file in passwd hosts nsswitch.conf; do mount --bind "$disk/$file" "/etc/$file"; done
# gRPC's resolver ignores nsswitch.conf.
[ ! -e /etc/resolv.conf ] || mount --bind "$disk/resolv.conf" /etc/resolv.conf
# A login shell must not pick up the real machine's proxies or Python.
mount --bind /dev/null /etc/profile
mount --bind "$shared" "$disk/tmp/shared"
for folder; do
    mkdir -p "$disk$folder"
    mount --bind "$folder" "$disk$folder"
done
mount --rbind "$disk/tmp" /tmp

ip link set lo up
/usr/sbin/sshd -f /tmp/home/.ssh/sshd_config -E /tmp/sshd.log
echo up
# Bash reaps orphans while it waits.
sleep infinity &
wait
