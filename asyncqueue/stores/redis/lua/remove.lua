#!lua flags=allow-oom
-- Deletes the keys of a queue that has no job, schedule, live worker, ending or damaged record.
--
-- Out: whether the queue is gone

if redis.call('EXISTS', K.jobs, K.schedules, K.outbox, K.damaged) > 0
  or redis.call('ZCOUNT', K.workers, '(' .. NOW, '+inf') > 0
then
  return false
end
-- This script is given all of a queue's keys. One stays, to refuse late deliveries of old moves.
for _, key in ipairs({unpack(KEYS)}) do
  if key ~= K.arrivals then redis.call('UNLINK', key) end
end
return true
