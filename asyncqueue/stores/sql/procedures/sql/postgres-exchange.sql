-- Admits the inbox, completes jobs and claims more. It has declined if `out_now` is null.
(
    in_key int8, in_floor int8, in_worker text, in_sequence int8, in_token text, in_count int8,
    in_lease int8,
    -- The outcomes, with an item for each, and how long their attempts waited in all.
    in_ids text[], in_tokens text[], in_results bytea[], in_keeps int8[], in_waited int8,
    -- The presence, or nulls.
    in_info bytea, in_ttl int8,
    -- The fields of `Summary`.
    INOUT out_now int8 DEFAULT NULL, INOUT out_more bool DEFAULT false,
    INOUT out_backlog bool DEFAULT false, INOUT out_wait int8 DEFAULT NULL,
    INOUT out_prunable bool DEFAULT false, INOUT out_peers int8 DEFAULT 0,
    INOUT out_freed bool DEFAULT false, INOUT out_changed bytea DEFAULT NULL,
    -- The claimed jobs, with an item for each.
    INOUT out_ids text[] DEFAULT NULL, INOUT out_tasks text[] DEFAULT NULL,
    INOUT out_payloads bytea[] DEFAULT NULL, INOUT out_metas bytea[] DEFAULT NULL,
    INOUT out_attempts int8[] DEFAULT NULL, INOUT out_tiers int8[] DEFAULT NULL,
    INOUT out_groups text[] DEFAULT NULL, INOUT out_enqueued int8[] DEFAULT NULL,
    INOUT out_ready int8[] DEFAULT NULL, INOUT out_notes bytea[] DEFAULT NULL
) LANGUAGE plpgsql AS $procedure$
DECLARE
    q {queues};  -- the queue's row, as it will be saved
    stored {queues};
    seen record;
    clock int8;
    queue_limit int8;
    group_limit int8;
    changed_ids text[];
    -- Rows are addressed by ctid, and an array's item is found by its position. The plan of a join
    -- would depend on statistics.
    tids tid[];
    done record;
    counts int8[];

    wanted int8 := in_count;
    claimed_seqs int8[];
    claimed_bytes int8 := 0;
    blocked int8 := 0;
    lane record;
    -- The lanes that are being served, in their turn. They have the same priority.
    ring_size int;
    ring_tier int8;
    ring_tids tid[];
    ring_groups text[];
    ring_heads int8[];
    ring_slots int8[];  -- how many more jobs the group's limit allows
    ring_rooms int8[];  -- how many jobs the lane can give
    ring_shares int8[];
    ring_places int8[];  -- for each job taken, its lane's place in the ring
    positions int8[];
    slots int8;
    unshared int8;
    is_only_lane bool;
    is_direct bool := false;  -- the inbox is claimed whole, without passing through a lane
    idle int8;
    told int8;
BEGIN
    {BEGIN};
    <<common>>
    BEGIN
        -- Each commit wakes every session that waits for the row. An advisory lock wakes only one.
        PERFORM pg_advisory_xact_lock({LINE}, (in_key >> 32)::int4);
        SELECT * INTO q FROM {queues} WHERE queue_key = in_key FOR UPDATE;
        stored := q;
        SELECT {now} AS clock, (SELECT MAX(version) FROM {format}) AS oldest,
            (SELECT due_at FROM {schedules} WHERE queue_key = in_key AND due_at IS NOT NULL
                ORDER BY due_at LIMIT 1) AS next_schedule,
            ARRAY(SELECT ctid FROM {jobs} WHERE state = 'new' AND queue_key = in_key
                AND {INBOX_KEY} >= in_floor ORDER BY {INBOX_KEY}, seq LIMIT {ADMIT}) AS inbox,
            convert_from(COALESCE(q.override_limits, q.declared_limits), 'UTF8')::jsonb AS limits,
            last_exchange, live_until, idle_since
        INTO seen
        FROM (SELECT) AS one LEFT JOIN {workers} ON queue_key = in_key AND id = in_worker;
        clock := seen.clock;
        EXIT common WHEN q.queue_key IS NULL OR seen.oldest > {FORMAT}
            OR seen.last_exchange >= in_sequence
            OR (in_ttl IS NOT NULL AND COALESCE(seen.live_until, 0) <= clock)
            OR q.paused <> 0 OR q.riders <> 0 OR q.outbox <> 0
            OR GREATEST(q.paused_until, q.held_until, q.groups_held_until) > clock
            OR LEAST(q.next_due, q.next_expiry, q.next_reopening, seen.next_schedule) <= clock
            OR cardinality(seen.inbox) = {ADMIT};
        IF seen.limits IS NOT NULL THEN
            -- The limits are [[concurrency, rate], [concurrency, rate]]: the queue's, then groups'.
            EXIT common WHEN COALESCE(seen.limits #>> '{0,1}', seen.limits #>> '{1,1}') IS NOT NULL;
            queue_limit := seen.limits #>> '{0,0}';
            group_limit := seen.limits #>> '{1,0}';
        END IF;

        -- Admit: each new job goes to the back of its lane, and a new lane to the back of the ring.
        tids := seen.inbox;
        IF q.waiting = 0 AND seen.limits IS NULL AND cardinality(tids) BETWEEN 1 AND in_count THEN
            SELECT MIN(tier) = MAX(tier) AND MIN(grp) = MAX(grp) AND bool_and(ready_at <= enqueued_at)
                AND sum(octet_length(payload)) < {CLAIM_BYTES}
            INTO is_direct FROM {jobs} WHERE ctid = ANY(tids);
        END IF;
        IF is_direct THEN
            q.waiting := cardinality(tids);
        ELSIF cardinality(tids) > 0 THEN
            WITH admitted AS (
                UPDATE {jobs} SET state = 'waiting',
                    pos = q.tick + array_position(tids, ctid) * {STRIDE}
                WHERE ctid = ANY(tids) AND extras IS NULL AND ready_at <= enqueued_at
                RETURNING tier, grp, pos
            ), joined AS (
                INSERT INTO {lanes} AS old (grp, queue_key, tier, size, head, turn)
                SELECT grp, in_key, tier, count(*), MIN(pos), MIN(pos) FROM admitted
                GROUP BY tier, grp
                ON CONFLICT (grp, queue_key, tier) DO UPDATE SET size = old.size + excluded.size
            )
            SELECT count(*) AS jobs INTO done FROM admitted;
            EXIT common WHEN done.jobs < cardinality(tids);
            q.tick := q.tick + done.jobs * {STRIDE};
            q.waiting := q.waiting + done.jobs;
            q.added := q.added + 1;
        END IF;

        -- Settle.
        IF cardinality(in_ids) > 0 THEN
            -- The tally is [minute, completed, failed, retried, waited].
            counts := COALESCE(
                translate(convert_from(q.tally, 'UTF8'), '[]', '{}')::int8[],
                ARRAY[clock / 60000, 0, 0, 0, 0]
            );
            EXIT common WHEN counts[1] < clock / 60000;
            WITH completed AS (
                UPDATE {jobs} SET state = 'completed', state_at = clock, token = NULL,
                    locked_until = NULL, note = '',
                    pos = q.tick + array_position(in_ids, id) * {STRIDE},
                    result = in_results[array_position(in_ids, id)],
                    expires_at = clock + in_keeps[array_position(in_ids, id)]
                WHERE id = ANY(in_ids) AND queue_key = in_key
                    AND token = in_tokens[array_position(in_ids, id)] AND extras IS NULL
                RETURNING id, grp, pos, watched
            )
            SELECT count(*) AS jobs, array_agg(grp) FILTER (WHERE grp <> '') AS groups,
                array_agg(id ORDER BY pos)
                    FILTER (WHERE watched IS NOT NULL OR seen.oldest < {FORMAT}) AS watched
            INTO done FROM completed;
            EXIT common WHEN done.jobs < cardinality(in_ids);
            IF done.watched IS NOT NULL THEN
                UPDATE {jobs} SET watched = NULL
                WHERE id = ANY(done.watched) AND queue_key = in_key AND watched IS NOT NULL;
            END IF;
            changed_ids := done.watched;
            q.tick := q.tick + done.jobs * {STRIDE};
            q.active := GREATEST(0, q.active - done.jobs);
            q.completed := q.completed + done.jobs;
            q.tally := convert_to(to_json(
                ARRAY[counts[1], counts[2] + done.jobs, counts[3], counts[4], counts[5] + in_waited]
            )::text, 'UTF8');
            out_freed := COALESCE(queue_limit, group_limit) IS NOT NULL;
            IF group_limit IS NOT NULL AND q.waiting > 0 THEN
                -- COALESCE keeps the planner off the index of all blocked lanes.
                UPDATE {lanes} SET blocked_until = NULL
                WHERE grp = ANY(done.groups) AND queue_key = in_key
                    AND COALESCE(blocked_until, 0) = {NEVER};
            END IF;
        END IF;

        -- The deadlines only ever err on the early side, so the searches start from them.
        IF LEAST(q.next_expiry, q.next_due) < {NEVER} THEN
            SELECT COALESCE((SELECT locked_until FROM {jobs} WHERE queue_key = in_key
                    AND locked_until >= q.next_expiry ORDER BY locked_until LIMIT 1), {NEVER}),
                COALESCE((SELECT state_at FROM {jobs} WHERE queue_key = in_key AND state = 'scheduled'
                    AND state_at >= q.next_due AND state_at < {FAR_FUTURE} ORDER BY state_at LIMIT 1),
                    {NEVER})
            INTO q.next_expiry, q.next_due;
        END IF;
        EXIT common WHEN q.next_expiry = {NEVER} AND q.active > 0;  -- somebody deleted a job's row

        -- Claim, a priority at a time. The last pass wants nothing, and finds whether there is more.
        WHILE q.waiting > 0 AND (queue_limit IS NULL OR q.active < queue_limit) LOOP
            wanted := LEAST(wanted, queue_limit - q.active);
            ring_size := 0;
            IF is_direct THEN
                tids := seen.inbox;
            ELSE
                FOR lane IN
                    SELECT ctid, tier, grp, size, head FROM {lanes}
                    WHERE queue_key = in_key AND blocked_until IS NULL ORDER BY tier, turn
                LOOP
                    EXIT WHEN ring_size > 0 AND lane.tier <> ring_tier;
                    slots := {NEVER};
                    IF group_limit IS NOT NULL AND lane.grp <> '' THEN
                        SELECT group_limit - count(*) INTO slots FROM {jobs}
                        WHERE grp = lane.grp AND queue_key = in_key AND state = 'active' AND grp <> '';
                        IF slots <= 0 THEN
                            UPDATE {lanes} SET blocked_until = {NEVER} WHERE ctid = lane.ctid;
                            blocked := blocked + 1;
                            EXIT common WHEN blocked > {MOST_BLOCKED};
                            CONTINUE;
                        END IF;
                    END IF;
                    out_more := wanted <= 0;
                    EXIT WHEN out_more;
                    ring_size := ring_size + 1;
                    ring_tier := lane.tier;
                    ring_tids[ring_size] := lane.ctid;
                    ring_groups[ring_size] := lane.grp;
                    ring_heads[ring_size] := lane.head;
                    ring_slots[ring_size] := slots;
                    ring_rooms[ring_size] := LEAST(slots, lane.size);
                    is_only_lane := lane.size = q.waiting;
                    EXIT WHEN ring_size = wanted OR is_only_lane;
                END LOOP;
                EXIT WHEN ring_size = 0;

                -- Go round the ring, a job from each lane, until enough are wanted of them.
                IF ring_size = 1 THEN
                    ring_shares := ARRAY[LEAST(wanted, ring_rooms[1])];
                ELSE
                    ring_shares := array_fill(0, ARRAY[ring_size]);
                    unshared := wanted;
                    FOR round IN 1 .. wanted LOOP
                        slots := unshared;
                        FOR place IN 1 .. ring_size LOOP
                            CONTINUE WHEN unshared = 0 OR ring_rooms[place] < round;
                            ring_shares[place] := round;
                            unshared := unshared - 1;
                        END LOOP;
                        EXIT WHEN unshared IN (0, slots);
                    END LOOP;
                END IF;

                SELECT array_agg(tid) FILTER (WHERE fits) AS tids,
                    array_agg(place) FILTER (WHERE fits) AS places,
                    array_agg(pos) FILTER (WHERE fits) AS positions,
                    sum(bytes) AS bytes,
                    count(*) = (SELECT sum(share) FROM unnest(ring_shares) AS share) AS all_there
                INTO done
                FROM (
                    SELECT job.*, place, claimed_bytes - job.bytes
                        + sum(job.bytes) OVER (ORDER BY job.round, place) < {CLAIM_BYTES} AS fits
                    FROM generate_series(1, ring_size) AS place, LATERAL (
                        SELECT ctid AS tid, pos, COALESCE(octet_length(payload), 0) AS bytes,
                            row_number() OVER (ORDER BY pos ROWS UNBOUNDED PRECEDING) AS round
                        FROM {jobs} WHERE queue_key = in_key AND state = 'waiting' AND tier = ring_tier
                            AND grp = ring_groups[place] AND pos >= ring_heads[place]
                        ORDER BY pos LIMIT ring_shares[place]
                    ) AS job
                    ORDER BY job.round, place
                ) AS fronts;
                EXIT common WHEN NOT done.all_there OR done.tids IS NULL;
                tids := done.tids;
                ring_places := done.places;
                positions := done.positions;
                claimed_bytes := claimed_bytes + done.bytes;
            END IF;

            WITH taken AS (
                UPDATE {jobs} SET state = 'active', state_at = clock, started_at = clock,
                    attempts = attempts + 1, token = in_token, locked_until = clock + in_lease,
                    pos = q.tick + array_position(tids, ctid) * {STRIDE}
                WHERE ctid = ANY(ARRAY(
                    SELECT ctid FROM {jobs} WHERE ctid = ANY(tids) AND extras IS NULL
                        AND requeued_by IS NULL
                    FOR UPDATE SKIP LOCKED
                ))
                RETURNING *
            ), served AS (
                SELECT ring_tids[place] AS tid, count(*) AS jobs, MAX(pos) + 1 AS head,
                    q.tick + MAX(number) * {STRIDE} AS turn, ring_slots[place] <= count(*) AS at_limit
                FROM unnest(ring_places, positions) WITH ORDINALITY AS job (place, pos, number)
                GROUP BY place
            ), emptied AS (
                DELETE FROM {lanes} AS old WHERE ctid = ANY(ring_tids[1 : ring_size])
                    AND size <= (SELECT jobs FROM served WHERE tid = old.ctid)
            ), advanced AS (
                -- A lane with no other to take turns with keeps its turn, and so its index entry.
                UPDATE {lanes} AS old SET (size, head, turn, blocked_until) = (
                    SELECT old.size - jobs, served.head,
                        CASE WHEN is_only_lane THEN old.turn ELSE served.turn END,
                        CASE WHEN at_limit THEN {NEVER} END
                    FROM served WHERE tid = old.ctid
                )
                WHERE ctid = ANY(ring_tids[1 : ring_size])
                    AND size > (SELECT jobs FROM served WHERE tid = old.ctid)
            )
            SELECT count(*), claimed_seqs || array_agg(seq), out_ids || array_agg(id),
                out_tasks || array_agg(task), out_payloads || array_agg(payload),
                out_metas || array_agg(meta), out_attempts || array_agg(attempts),
                out_tiers || array_agg(tier), out_groups || array_agg(grp),
                out_enqueued || array_agg(enqueued_at), out_ready || array_agg(ready_at),
                out_notes || array_agg(note),
                changed_ids || array_agg(id) FILTER (WHERE watched = 2 OR seen.oldest < {FORMAT})
            INTO slots, claimed_seqs, out_ids, out_tasks, out_payloads, out_metas, out_attempts,
                out_tiers, out_groups, out_enqueued, out_ready, out_notes, changed_ids
            FROM (SELECT * FROM taken ORDER BY pos) AS in_order;
            EXIT common WHEN slots < cardinality(tids);
            q.tick := q.tick + slots * {STRIDE};
            q.waiting := q.waiting - slots;
            q.active := q.active + slots;
            q.next_expiry := LEAST(q.next_expiry, clock + in_lease);
            wanted := CASE WHEN claimed_bytes < {CLAIM_BYTES} THEN wanted - slots ELSE 0 END;
        END LOOP;

        IF in_ttl IS NOT NULL THEN
            SELECT count(*), {PRUNABLE} INTO out_peers, out_prunable
            FROM {workers} WHERE queue_key = in_key AND live_until > clock;
        END IF;
        idle := CASE WHEN out_more THEN {BUSY}
            WHEN COALESCE(cardinality(out_ids), 0) < in_count THEN clock ELSE {FULL} END;
        IF out_ids IS NOT NULL OR cardinality(in_ids) > 0 OR in_ttl IS NOT NULL THEN
            INSERT INTO {workers} AS old (queue_key, id, keep_until, last_exchange, receipt, idle_since)
            VALUES (in_key, in_worker, clock + {RECEIPT_TIME}, in_sequence,
                convert_to('[[],' || COALESCE(to_json(claimed_seqs)::text, '[]') || ']', 'UTF8'), idle)
            ON CONFLICT (queue_key, id) DO UPDATE SET keep_until = excluded.keep_until,
                last_exchange = in_sequence, receipt = excluded.receipt, idle_since = idle,
                seen_at = CASE WHEN in_ttl IS NULL THEN old.seen_at ELSE clock END,
                live_until = COALESCE(clock + in_ttl, old.live_until),
                info = COALESCE(in_info, old.info);
        ELSIF LEAST(seen.idle_since, 2) <> LEAST(idle, 2) THEN
            UPDATE {workers} SET idle_since = idle WHERE queue_key = in_key AND id = in_worker;
        END IF;

        IF changed_ids IS NOT NULL THEN
            out_changed := convert_to(array_to_string(changed_ids, E'\n'), 'UTF8');
            IF seen.oldest < {FORMAT} THEN
                q.changed := q.changed + 1;
            ELSE
                INSERT INTO {changes} (queue_key, noted_at, names) VALUES (in_key, clock, out_changed);
            END IF;
        END IF;
        out_freed := out_freed AND out_more;
        IF q IS DISTINCT FROM stored THEN
            UPDATE {queues} SET tick = q.tick, next_due = q.next_due, next_expiry = q.next_expiry,
                waiting = q.waiting, active = q.active, completed = q.completed, tally = q.tally,
                added = q.added + out_freed::int, changed = q.changed
            WHERE queue_key = in_key;
        END IF;
        out_backlog := q.waiting > 0;
        out_wait := NULLIF(LEAST(seen.next_schedule, q.next_due, q.next_expiry,
            CASE WHEN out_backlog THEN q.next_reopening END), {NEVER}) - clock;
        out_now := clock;
    END;
    IF out_now IS NULL THEN
        ROLLBACK;
        out_payloads := NULL;
        RETURN;
    END IF;

    -- The queue is free for the next worker while this one waits for the disk.
    COMMIT;
    IF out_ids IS NOT NULL OR cardinality(in_ids) > 0 THEN
        {FLUSH};
    END IF;

    -- Commits that notify take turns on one lock for the whole server, so this comes last.
    IF out_more OR changed_ids IS NOT NULL THEN
        {BEGIN};
        IF out_more THEN
            {PASS_ON} INTO told;
        END IF;
        IF changed_ids IS NOT NULL THEN
            -- A part may run over by one id, which has up to 1,020 bytes.
            PERFORM pg_notify('{WATCHERS}' || to_hex(in_key), 'changed '
                || translate(encode(convert_to(string_agg(id, E'\n'), 'UTF8'), 'base64'), E'\n', ''))
            FROM (
                SELECT id, sum(octet_length(convert_to(id, 'UTF8')) + 1) OVER (ROWS UNBOUNDED PRECEDING)
                    / ({MAX_NAMES} - 1024) AS part
                FROM unnest(changed_ids) AS id
            ) AS parts
            GROUP BY part ORDER BY part;
        END IF;
        COMMIT;
    END IF;
END
$procedure$
