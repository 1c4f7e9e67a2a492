# A pod of an indexed Job. The first runs mpirun, and the second runs what mpirun would have sent it by SSH.
# They meet in the folder $RUN.
set -eu
await() { until [ -s "$RUN/$1" ]; do sleep 1; done; }

if [ $# -gt 0 ]; then  # as mpirun's launch agent
    shift
    echo "$*" > "$RUN/daemon.new"
    mv "$RUN/daemon.new" "$RUN/daemon"
elif [ "$JOB_COMPLETION_INDEX" = 0 ]; then
    await name
    mpirun --allow-run-as-root --prtemca plm_ssh_agent "/bin/sh $0" --bind-to none \
        --host "$(hostname),$(cat "$RUN/name")" python3 /lab/exchange.py --seconds 900 --until "$RUN/stop" \
        --pause 0.02
    echo yes > "$RUN/done"
else
    hostname > "$RUN/name"
    await daemon
    sh "$RUN/daemon"
    await "done"
fi
