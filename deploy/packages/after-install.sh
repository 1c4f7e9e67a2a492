#!/bin/sh
set -e
systemd-sysusers /usr/lib/sysusers.d/ibexporter.conf
# The service and ordinary users cannot write bytecode, so importing once here saves them compiling at each start.
@PYTHON@ -IS -c '
import sys
sys.path.insert(0, "/usr/lib/ibexporter")
from ibexporter.cli import demo, doctor, epilog, inspector, job, jobs, report, run, top, umad
'
# On a first installation dpkg passes "configure" alone, and rpm passes 1.
if [ "$*" = "configure " ] || [ "$*" = configure ] || [ "$*" = 1 ]; then
    systemctl enable ibexporter.service
    action=restart
else
    action=try-restart
fi
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload
    systemctl try-restart ibexporter-umad.service
    systemctl "$action" ibexporter.service || echo "ibexporter did not start: see journalctl -u ibexporter" >&2
fi
