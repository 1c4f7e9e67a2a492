#!/bin/sh
# A Slurm Epilog: it runs as root on each node after a job ends there.
# If the job fell back to TCP, its first node adds the report to the job's output.
export PATH=/usr/local/bin:/usr/bin:/bin

rm -f "/run/ibexporter-exempt/$SLURM_JOB_ID"

report=$(timeout 20 ibexporter job "$SLURM_JOB_ID" 2>/dev/null)
[ $? = 1 ] || exit 0
printf '%s\n' "$report" | logger -t ibexporter-epilog

[ "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)" = "$SLURMD_NODENAME" ] || exit 0
# Slurm leaves patterns such as %j in the name, and older releases do not set it at all.
output=$(printf '%s' "${SLURM_JOB_STDOUT:-slurm-%j.out}" | sed "s/%j/$SLURM_JOB_ID/g")
# The user chose this path, so it is opened with the user's rights, never with root's.
# shellcheck disable=SC2016
printf '\n%s\n' "$report" | timeout 20 setpriv --reuid "$SLURM_JOB_UID" --regid "$SLURM_JOB_GID" --init-groups \
    sh -c 'cd "$1" && [ -f "$2" ] && cat >> "$2"' sh "${SLURM_JOB_WORK_DIR:-/}" "$output"
exit 0
