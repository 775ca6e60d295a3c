-- Workers' rows: their heartbeats, the receipts of their last exchanges, and whether they are idle.

-- With no `number` there is nothing to repeat, and with no `ttl` no heartbeat.
CREATE FUNCTION @record_worker(
    q @queue, number int8, in_receipt jsonb, idle int8, in_info bytea, ttl int8, joined int8,
    leaving bool
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {workers} AS stored (
        queue_key, id, keep_until, idle_since, last_exchange, receipt, seen_at, live_until, info,
        joined_in
    )
    VALUES (
        q.queue_key, q.worker, q.now + {RECEIPT_TIME}, idle, number,
        CASE WHEN number IS NOT NULL THEN convert_to(in_receipt::text, 'UTF8') END,
        CASE WHEN ttl IS NOT NULL THEN q.now END, CASE WHEN leaving THEN 0 ELSE q.now + ttl END,
        in_info, joined
    )
    ON CONFLICT (queue_key, id) DO UPDATE SET keep_until = excluded.keep_until, idle_since = idle,
        last_exchange = COALESCE(number, stored.last_exchange),
        receipt = COALESCE(excluded.receipt, stored.receipt),
        seen_at = COALESCE(excluded.seen_at, stored.seen_at),
        live_until = COALESCE(excluded.live_until, stored.live_until),
        info = COALESCE(in_info, stored.info), joined_in = COALESCE(joined, stored.joined_in);
END $$;

CREATE FUNCTION @forget_workers(q @queue) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM {workers} WHERE queue_key = q.queue_key AND id IS DISTINCT FROM q.worker
        AND keep_until <= q.now AND COALESCE(live_until, 0) <= q.now;
END $$;
