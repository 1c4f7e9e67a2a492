#!/bin/sh
set -e
systemd-sysusers /usr/lib/sysusers.d/ibexporter.conf
# Version 0.1 compiled on the node, and rpm leaves those files behind.
find /usr/lib/ibexporter -path /usr/lib/ibexporter/lib -prune -o -name __pycache__ -prune -exec rm -r {} +
# An upgrade keeps the operator's choice.
action=try-restart
if [ -e /var/lib/ibexporter.new ]; then
    systemctl enable ibexporter.service || echo "ibexporter was not enabled" >&2
    rm /var/lib/ibexporter.new
    action=restart
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart ibexporter-umad.service || echo "ibexporter-umad did not start" >&2
    systemctl "$action" ibexporter.service || echo "ibexporter did not start: see journalctl -u ibexporter" >&2
fi
