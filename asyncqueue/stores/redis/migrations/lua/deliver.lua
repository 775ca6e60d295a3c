#!lua flags=allow-oom
-- Adds the job of a half-done move. No job runs in a closed queue, so a repeat finds the job there.
--
-- In:  six arguments for the job; see encoding.py
-- Out: 'here', 'taken', or 'open' if the queue isn't closed any more

if queue.format ~= CLOSED then return 'open' end
return Copies.restore(ARGV, 1) and 'here' or 'taken'
