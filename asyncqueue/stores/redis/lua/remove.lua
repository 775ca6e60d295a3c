#!lua flags=allow-oom
-- Deletes every key of a queue that has no job, schedule, live worker or ending.
--
-- Out: whether the queue is gone

if redis.call('EXISTS', K.jobs, K.schedules, K.outbox) > 0
  or redis.call('ZCOUNT', K.workers, '(' .. NOW, '+inf') > 0
then
  return false
end
-- This script is given all of a queue's keys.
redis.call('UNLINK', unpack(KEYS))
return true
