-- A job's errors. Each is a line of JSON: [attempt, time, type, message, traceback].

-- `failure` is the last three of those, as a JSON array.
CREATE FUNCTION @add_error(j @job, clock int8, failure text) RETURNS @job LANGUAGE plpgsql AS $$
BEGIN
    j.new_errors := COALESCE(j.new_errors || E'\n'::bytea, '')
        || convert_to(format('[%s,%s,%s', j.attempts, clock, substr(failure, 2)), 'UTF8');
    RETURN j;
END $$;

-- The escape format makes text of any bytes, so garbled errors stop nothing.
CREATE FUNCTION @error_lines(errors bytea) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT string_to_array(encode(errors, 'escape'), E'\n')
$$;

CREATE FUNCTION @append_errors(stored bytea, added bytea) RETURNS bytea
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    lines text[] := @error_lines(stored) || @error_lines(added);
BEGIN
    RETURN decode(array_to_string(lines[cardinality(lines) - {MAX_ERRORS} + 1 :], E'\n'), 'escape');
END $$;

-- The last error as a `failure`, or null.
CREATE FUNCTION @last_failure(errors bytea) RETURNS bytea LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    lines text[] := @error_lines(errors);
    line text := lines[cardinality(lines)];
    attempt_and_time text := substring(line FROM '^\[[0-9]+,[0-9]+,');
BEGIN
    RETURN decode('[' || substr(line, length(attempt_and_time) + 1), 'escape');
END $$;
