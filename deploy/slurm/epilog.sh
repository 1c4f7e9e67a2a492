#!/bin/sh
# A Slurm Epilog: it runs as root on each node after a job ends there.
# If the job fell back to TCP, its report goes to the journal, and to the output of its batch script.
export PATH=/usr/local/bin:/usr/bin:/bin

rm -f "/run/ibexporter-exempt/$SLURM_JOB_ID"
timeout 30 ibexporter epilog 2>&1 | logger -t ibexporter-epilog
exit 0
