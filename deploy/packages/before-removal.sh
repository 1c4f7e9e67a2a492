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
# During an upgrade, rpm runs this after the new version has compiled its own.
if [ "$1" != 1 ]; then
    find /usr/lib/ibexporter -name __pycache__ -prune -exec rm -r {} +
fi
