#!/bin/sh
set -e
# Only this script can tell a reinstallation from an upgrade: dpkg passes "install", and rpm passes 1.
if [ "$1" = install ] || [ "$1" = 1 ]; then
    touch /var/lib/ibexporter.new
fi
