# One side of a perftest run: n2 serves, and n1 starts once the file `start` is there.
# Usage: perftest.sh TEST PORT SIZE MESSAGES MESSAGES_PER_SECOND START_FILE [CLIENT]
set -eu
client=${7:-n1}
run="ib_$1_bw -d rxe0 -x 1 -F -p $2 -s $3 -n $4 -t 4 -Q 1"
echo '{"ready": true}'
if [ "$(hostname)" = "$client" ]; then
    until [ -e "$6" ]; do sleep 0.2; done
    server=$([ "$client" = n1 ] && echo n2 || echo n1)
    $run --rate_limit_type=SW --rate_units=p --rate_limit="$5" --burst_size=$((1 + $5 / 50)) "$server"
else
    $run
fi
echo "{\"bytes\": $(($3 * $4))}"
