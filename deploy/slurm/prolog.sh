#!/bin/sh
# A Slurm Prolog: it runs as root on each node before a job starts there.
export PATH=/usr/local/bin:/usr/bin:/bin

# Jobs in these partitions may use TCP. Set `exempt.directory` in the configuration to the same directory.
exempt_partitions="debug ethernet"
exempt_directory=/run/ibexporter-exempt
for partition in $exempt_partitions; do
    if [ "$partition" = "${SLURM_JOB_PARTITION:-}" ]; then
        install -d -m 755 "$exempt_directory" && touch "$exempt_directory/$SLURM_JOB_ID"
        exit 0
    fi
done

if ! report=$(timeout 20 ibexporter doctor); then
    printf '%s\n' "$report" | logger -t ibexporter-prolog
    # To have Slurm drain the node and requeue the job, exit with 1 here.
fi
exit 0
