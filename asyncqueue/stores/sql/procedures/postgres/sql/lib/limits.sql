-- Limits and holds, as a claim meets them.

-- The limits are stored as [[concurrency, rate], [concurrency, rate]]: the queue's, then groups'.
CREATE FUNCTION @read_limits(q @queue) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    limits jsonb := convert_from(COALESCE(q.override_limits, q.declared_limits), 'UTF8');
    own int8[] := @read_rate(limits #>> '{0,1}');
    of_groups int8[] := @read_rate(limits #>> '{1,1}');
BEGIN
    q.max_active := limits #>> '{0,0}';
    q.rate_count := own[1];
    q.rate_period := own[2];
    q.group_max_active := limits #>> '{1,0}';
    q.group_rate_count := of_groups[1];
    q.group_rate_period := of_groups[2];
    RETURN q;
END $$;

-- The count and the period of a rate, which values/limits.py has checked.
CREATE FUNCTION @read_rate(rate text) RETURNS int8[] LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    parts text[] := regexp_match(
        lower(rate COLLATE "C"), '([0-9]+)[^0-9a-z]*(?:per)?[^0-9a-z]*([0-9.]+)?[^a-z]*([a-z]+)'
    );
    unit int8 := CASE WHEN parts[3] = 'ms' OR parts[3] LIKE 'milli%' THEN 1
        ELSE (ARRAY[1000, 60000, 3600000, 86400000])[strpos('smhd', left(parts[3], 1))] END;
BEGIN
    RETURN ARRAY[parts[1]::int8, round(COALESCE(parts[2]::float8, 1) * unit)::int8];
END $$;

CREATE FUNCTION @queue_room(q @queue) RETURNS @room LANGUAGE plpgsql AS $$
DECLARE
    running int8 := q.active - q.batch_items;
BEGIN
    IF q.max_active IS NOT NULL AND q.revoked_locks > 0 THEN
        running := running
            + (SELECT count(*) FROM {revoked} WHERE queue_key = q.queue_key AND in_batch IS NULL);
    END IF;
    RETURN @room_under(q.now, q.max_active - running, q.rate_count, q.rate_period, q.starts);
END $$;

CREATE FUNCTION @group_room(q @queue, in_group text) RETURNS @room LANGUAGE plpgsql AS $$
DECLARE
    recent bytea;
    hold int8;
    running int8;
    room @room;
BEGIN
    IF q.group_rate_count IS NOT NULL OR q.groups_held_until > q.now THEN
        SELECT starts, held_until INTO recent, hold
        FROM {groups} WHERE grp = in_group AND queue_key = q.queue_key;
    END IF;
    IF q.group_max_active IS NOT NULL AND in_group <> '' THEN
        SELECT count(*) INTO running FROM {jobs} WHERE grp = in_group AND queue_key = q.queue_key
            AND state = 'active' AND grp <> '' AND in_batch IS NULL;
        IF q.revoked_locks > 0 THEN
            running := running + (SELECT count(*) FROM {revoked}
                WHERE queue_key = q.queue_key AND grp = in_group AND in_batch IS NULL);
        END IF;
    END IF;
    room := @room_under(
        q.now, q.group_max_active - running,
        CASE WHEN in_group <> '' THEN q.group_rate_count END, q.group_rate_period, recent
    );
    RETURN CASE WHEN hold > q.now THEN ROW(0, room.slots, true, hold)::@room ELSE room END;
END $$;

CREATE FUNCTION @room_under(clock int8, slots int8, rate int8, period int8, starts bytea)
RETURNS @room LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    tokens int8 := rate;
    recent int8[];
    reopens_at int8 := {NEVER};
BEGIN
    slots := COALESCE(slots, {NEVER});
    IF rate IS NOT NULL THEN
        recent := @recent_starts(starts, period, clock);
        -- From the newest: the entry that uses up the rate has to lapse before another start.
        FOR n IN REVERSE COALESCE(array_length(recent, 1), 0) .. 1 LOOP
            tokens := tokens - recent[n][2];
            reopens_at := recent[n][1] + @span_of(period);
            EXIT WHEN tokens <= 0;
        END LOOP;
    END IF;
    RETURN ROW(
        LEAST(slots, tokens), slots, false, CASE WHEN slots > 0 THEN reopens_at ELSE {NEVER} END
    );
END $$;
