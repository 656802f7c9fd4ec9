#!/bin/sh
# Run evals in a container that is thrown away afterwards, and lose no result with it.
#
#   ci.sh run COMMAND...    run the evals, then send whatever is still in the outbox
#   ci.sh resend ARCHIVE    in a later job, send what an earlier one had to save
#
# What still cannot be sent is saved to $UNDELIVERED, and the job fails. Keep that file as an artifact.
set -u
UNDELIVERED=${UNDELIVERED:-undelivered.tar.gz}
DRAIN_SECONDS=${DRAIN_SECONDS:-120}

case "${1:-}:$#" in
    run:1) usage=1 ;;
    run:*) : "${EVALSINKS_TO:?name a sink that outlives this container, such as s3://bucket/evals}" ;;
    resend:2) ;;
    *) usage=1 ;;
esac
if [ -n "${usage:-}" ]; then
    echo "usage: $0 run COMMAND... | resend ARCHIVE" >&2
    exit 2
fi

# Outside the workspace, so that no cache or artifact picks up the redaction key.
EVALSINKS_STATE_DIR=$(mktemp -d) || exit 2
export EVALSINKS_STATE_DIR

trap : INT TERM  # A cancelled job still drains, for as long as the runner lets it.
if [ "$1" = run ]; then
    shift
    "$@"
else
    tar -xzf "$2" -C "$EVALSINKS_STATE_DIR"
fi
status=$?

if evalsinks outbox drain --wait "$DRAIN_SECONDS"; then
    rm -rf "$EVALSINKS_STATE_DIR"
    exit "$status"
fi

# Only outbox/ is saved. It holds redacted results and no credential; redaction.key lies beside it.
if tar -czf "$UNDELIVERED" -C "$EVALSINKS_STATE_DIR" outbox; then
    echo "Some results were not delivered. They are in $UNDELIVERED; send them with: $0 resend $UNDELIVERED" >&2
else
    echo "Some results were neither delivered nor saved. They are in $EVALSINKS_STATE_DIR/outbox." >&2
fi
[ "$status" -ne 0 ] && exit "$status"
exit 3
