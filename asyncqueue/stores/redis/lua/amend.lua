#!lua flags=allow-oom
-- Sets the note and the count of attempts of locked jobs.
--
-- In:  id, token, note, attempts, id...
-- Out: for each, 1 if its token holds the lock

--#include record

local applied = {}
for at = 1, #ARGV, 4 do
  local id, token, note, attempts = unpack(ARGV, at, at + 3)
  local job = parse(id, redis.call('HGET', K.jobs, id))
  local held = job and job.state == ACTIVE and job.holder == token
  if held then
    job.note, job.attempts = note, attempts
    save({job})
  end
  applied[#applied + 1] = held and 1 or 0
end
return applied
