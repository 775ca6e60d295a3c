-- The recent starts under a rate, as a JSON array of [time of the last, how many]. Starts within a
-- fiftieth of the period share an entry, so a window has about fifty whatever the rate.

-- How long a start counts.
CREATE FUNCTION @span_of(period int8) RETURNS int8 LANGUAGE sql IMMUTABLE AS $$
    SELECT period + LEAST(50, (period + 49) / 50)
$$;

CREATE FUNCTION @recent_starts(starts bytea, period int8, clock int8) RETURNS int8[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    entries int8[] := translate(encode(starts, 'escape'), '[]', '{}');
    oldest int := 1;
BEGIN
    WHILE entries[oldest][1] + @span_of(period) <= clock LOOP
        oldest := oldest + 1;
    END LOOP;
    RETURN entries[oldest:];
END $$;

CREATE FUNCTION @add_starts(starts bytea, period int8, clock int8, added int8) RETURNS bytea
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    entries int8[] := @recent_starts(starts, period, clock);
    newest int := array_length(entries, 1);
    grain int8 := GREATEST(1, period / 50);
BEGIN
    IF entries[newest][1] / grain >= clock / grain THEN
        entries[newest][1] := GREATEST(entries[newest][1], clock);
        entries[newest][2] := entries[newest][2] + added;
    ELSE
        entries := entries || ARRAY[ARRAY[clock, added]];
    END IF;
    RETURN decode(translate(entries::text, '{}', '[]'), 'escape');
END $$;

-- A group in which a job starts has no hold to keep its row for.
CREATE FUNCTION @count_group_starts(q @queue, in_group text, added int8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {groups} AS stored (grp, queue_key, keep_until, starts)
    SELECT in_group, q.queue_key, q.now + @span_of(q.group_rate_period),
        @add_starts(NULL, q.group_rate_period, q.now, added)
    WHERE in_group <> '' AND added > 0
    ON CONFLICT (grp, queue_key) DO UPDATE SET keep_until = excluded.keep_until, held_until = NULL,
        starts = @add_starts(stored.starts, q.group_rate_period, q.now, added);
END $$;
