#!/bin/sh
set -e
# On removal, as opposed to an upgrade, dpkg passes "remove" and rpm passes 0.
if [ "$1" = remove ] || [ "$1" = 0 ]; then
    if [ -d /run/systemd/system ]; then
        systemctl stop ibexporter.service ibexporter-inspector.socket ibexporter-inspector.service \
            ibexporter-umad.socket ibexporter-umad.service
    fi
    systemctl disable ibexporter.service
fi
